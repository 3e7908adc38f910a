import __future__

import linecache
import runpy

import pytest

from trainstack.archives.function import function_source
from trainstack.common.errors import TrainstackError

PROGRAM = '''
from __future__ import annotations
import functools, math, pulumi
from os import path as p, sep

UNUSED = pulumi.__name__
TABLE = {"a": 1}; OTHER = UNUSED
TABLE["b"] = 2
TABLE.update(c=3)

class Model:
    def size(self) -> Missing:
        return sum(TABLE.values())

@functools.cache
def train(x):
    # $HOME and `id` stay as they are.
    return math.sqrt(x) + Model().size(), p.basename("a/b")

def outer(captured=1):
    def nested():
        return """two
        lines"""
    def closure():
        return captured
    return nested, closure

def uses_the_program():
    return UNUSED
'''


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return runpy.run_path(str(tmp_path / "program.py"))


def load(source):
    exec(source, namespace := {})
    return namespace


def test_a_function_brings_what_it_uses_and_no_more(program):
    source = function_source(program["train"])
    assert load(source)["train"](4) == (8.0, "b")
    assert "# $HOME and `id`" in source and "pulumi" not in source and "sep" not in source


def test_a_nested_function_keeps_its_strings(program):
    nested = program["outer"]()[0]
    assert load(function_source(nested))["nested"]() == nested()


def test_what_cannot_travel_is_refused(program):
    for function, message in [
        (program["outer"]()[1], "uses captured"),
        (program["uses_the_program"], "import pulumi"),
        (lambda: 1, "written with `def`"),
    ]:
        with pytest.raises(TrainstackError, match=message):
            function_source(function)


@pytest.fixture
def notebook(monkeypatch):
    """Runs cells as IPython does: in one namespace, each under a made-up file name that only `linecache` knows."""

    def run(*cells):
        session, flags = {"__name__": "__main__"}, 0
        for number, cell in enumerate(cells):
            name = f"<ipython-input-{number}-0123456789ab>"
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
            code = compile(cell, name, "exec", flags)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            exec(code, session)
        return session

    return run


def test_a_notebook_function_brings_what_it_uses_from_other_cells(notebook):
    session = notebook(
        "import functools, math, pulumi, xml.dom.minidom\nimport json as j\nfrom os.path import basename as base\n",
        "SCALE = 1\nTABLE = {'a': [1, 2.5]}\n",
        "SCALE = 2\n",
        "@functools.cache\ndef double(x):\n    return SCALE * x\n",
        "class Model:\n    def size(self):\n        return double(sum(TABLE['a']))\n",
        "math.sqrt(1)\ndef train(x):\n    xml.dom.minidom.Document()\n"
        "    return math.sqrt(x), Model().size(), j.dumps(base('a/b'))\n",
    )
    source = function_source(session["train"])
    assert load(source)["train"](4) == (2.0, 7.0, '"b"')
    assert "import xml.dom.minidom" in source and "pulumi" not in source


def test_a_notebook_keeps_its_lazy_annotations(notebook):
    cells = "from __future__ import annotations\nimport math\n", "def train(x: Missing):\n    return math.sqrt(x)\n"
    assert load(function_source(notebook(*cells)["train"]))["train"](4) == 2.0


@pytest.mark.parametrize("imports", ["from math import sqrt", "from math import *"])
def test_a_cell_that_is_complete_travels_as_it_is(notebook, imports):
    cell = f"{imports}\ndef train(x):\n    return [sqrt(each) for each in range(x)]\n"
    assert function_source(notebook("import os\n", cell)["train"]) == cell


@pytest.mark.parametrize(
    ("before", "cell", "message"),
    [
        ("model = object()", "def train(): return model, unset", "uses `model`, `unset`, which its cell"),
        ("model = object()\ndef helper(): return model", "def train(): return helper()", "uses `model`"),
        ("class Empty: pass", "def train(): return Empty()", "uses `Empty`"),
        ("seen = []", "seen.append(1)\ndef train(): return seen", "uses `seen`"),
        ("count = 0", "count += 1\ndef train(): return count", "uses `count`"),
        ("import pulumi", "def train(): return pulumi.get_stack()", "import pulumi"),
    ],
)
def test_what_cannot_travel_from_another_cell_is_named(notebook, before, cell, message):
    with pytest.raises(TrainstackError, match=message):
        function_source(notebook(before + "\n", cell + "\n")["train"])

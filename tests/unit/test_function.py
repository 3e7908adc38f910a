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

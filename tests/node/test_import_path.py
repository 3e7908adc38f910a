import subprocess
import sys

import pytest

from tests.node.test_code import snapshot

SCRIPT = {"kind": "script", "path": "scripts/train.py"}


@pytest.fixture
def site(run):
    """The site-packages of a bare environment, in which the run trains."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", run.folder / "env"], check=True)
    run.set(python=str(run.folder / "env/bin/python"))
    return next(run.folder.glob("env/lib/*/site-packages"))


def train(run, source, files, **keys):
    code = snapshot(run.folder, {name: text.encode() for name, text in {"scripts/train.py": source, **files}.items()})
    assert run.set(code=code, entry=SCRIPT, **keys).finish() == 0, run.log()
    return run.lines()


@pytest.mark.parametrize("package", ["src/lab", "lab"])
@pytest.mark.parametrize("through", ["a path file", "a link", "PYTHONPATH"])
def test_the_snapshot_comes_before_the_checkout(run, site, package, through):
    live = run.folder / "checkout" / package
    live.mkdir(parents=True)
    (live / "__init__.py").write_text("print('edited')")
    if through == "a path file":
        (site / "lab.pth").write_text(str(live.parent))
    elif through == "a link":
        (site / "lab").symlink_to(live)
    else:
        run.set(env={"PYTHONPATH": str(live.parent)})
    files = {"pyproject.toml": "", f"{package}/__init__.py": "print('submitted')"}
    assert train(run, "import lab", files) == ["submitted"]


def test_src_hides_no_installed_package(run, site):
    (site / "datasets").mkdir()
    (site / "datasets/__init__.py").write_text("print('installed')")
    files = {"pyproject.toml": "", "src/datasets.py": "print('own')"}
    assert train(run, "import datasets, src.datasets", files) == ["installed", "own"]


def test_the_code_is_importable_and_hides_nothing_of_python_s(run):
    files = dict.fromkeys(["tokenize.py", "types.py", "json/__init__.py"], "exit(9)") | {"model.py": "print('model')"}
    source = "import json.decoder, model, tokenize, types; print(tokenize.NAME, types.SimpleNamespace())"
    assert train(run, source, files) == ["model", "1 namespace()"]


def test_the_code_wins_over_a_module_of_python_s_that_libraries_do_not_import(run):
    assert train(run, "import trace", {"trace.py": "print('own')"}) == ["own"]


@pytest.mark.parametrize(("name", "printed"), [("lab.job:fit", "1 own"), ("tokenize:main", "own tokenize")])
def test_a_function_in_a_module_beside_files_with_names_of_python_s(run, name, printed):
    files = {
        "types.py": b"exit(9)",
        "tokenize.py": b"import dataclasses\ndef main(): print('own tokenize')",
        "secrets.py": b"KEY = 'own'",
        "lab/job.py": b"import secrets, tokenize\ndef fit(): print(tokenize.NAME, secrets.KEY)",
    }
    assert run.set(code=snapshot(run.folder, files), entry={"kind": "function", "name": name}).finish() == 0, run.log()
    assert run.lines() == [printed]


def test_a_user_s_own_pythonpath_still_hides_python_s_modules(run):
    assert train(run, "import statistics", {"statistics.py": "print('own')"}, env={"PYTHONPATH": "."}) == ["own"]


def test_a_colon_in_the_output_folder(run):
    run.output = run.folder / "12:30"
    files = {"pyproject.toml": "", "model.py": "print('model')", "src/lab.py": "print('lab')"}
    assert train(run, "import model, lab", files, output=str(run.output)) == ["model", "lab"]


@pytest.mark.parametrize(
    "keys",
    [
        {"launcher": "torchrun"},
        {"launcher": "accelerate"},
        {"entry": {"kind": "function", "name": "fit", "path": "scripts/train.py"}},
        {"entry": {"kind": "function", "name": "fit", "source": "import tokenize\ndef fit(): print(tokenize.NAME)"}},
    ],
)
def test_the_code_hides_nothing_of_python_s_from_an_agent_or_a_function(run, keys):
    source = b"import tokenize\ndef fit(): print(tokenize.NAME)\nif __name__ == '__main__': fit()"
    code = snapshot(run.folder, {"scripts/train.py": source, "tokenize.py": b"exit(9)", "types.py": b"exit(9)"})
    assert run.set(**{"code": code, "entry": SCRIPT, **keys}).finish() == 0, run.log()
    assert run.lines()[-1] == "1"


def test_a_function_s_module_may_have_the_name_of_one_of_python_s(run):
    code = snapshot(run.folder, {"trace.py": b"def fit(): print('own')"})
    assert run.set(code=code, entry={"kind": "function", "name": "trace:fit"}).finish() == 0, run.log()
    assert run.lines() == ["own"]

import importlib.util
import os
import sys
import zipfile

import pytest


@pytest.mark.parametrize("ending", ["cd /", "exit 0", "trap 'true' EXIT"])
def test_exports_reach_the_workers(run, ending):
    setup = ['export BOTH="$GIVEN\n$TRAINSTACK_NODE_RANK"', "unset GIVEN", ending]
    run.script("print(repr(os.environ['BOTH']), 'GIVEN' in os.environ, os.getcwd())")
    assert run.set(env={"GIVEN": "a=$$"}, setup=setup).finish() == 0
    assert run.lines() == [f"'a=$$\\n0' False {run.output}"]


def test_a_failed_line_fails_the_node(run):
    assert run.shell("echo trained", setup=["echo no such module", "(exit 4) | cat", "echo unreached"]).finish() == 4
    assert (run.record().error, run.record().last_lines) == ("setup failed with code 4", ("no such module",))


def test_the_interpreter_is_looked_up_after_setup(run):
    setup = [f'export PATH="{os.path.dirname(sys.executable)}:$PATH"']
    assert run.script("print(sys.prefix)", python=None, setup=setup).finish() == 0
    assert run.lines() == [sys.prefix]


def test_packages_go_on_top_of_the_user_s_environment(run):
    wheel = run.folder / "node_demo-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        info = "node_demo-1.0.dist-info"
        archive.writestr("node_demo.py", "import psutil\ndef main(): print('installed')")
        archive.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: node-demo\nVersion: 1.0\nRequires-Dist: psutil"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr(f"{info}/entry_points.txt", "[console_scripts]\nnode-demo = node_demo:main")
        archive.writestr(f"{info}/RECORD", "")
    run.shell(f"node-demo && '{sys.executable}' -c 'import node_demo'", packages=["--no-index", str(wheel)])
    assert run.finish(env={"TMPDIR": str(run.folder)}) == 0, run.log()
    assert run.lines()[-1] == "installed"
    assert importlib.util.find_spec("node_demo") is None


def test_a_failed_list_fails_the_node_and_a_false_condition_does_not(run):
    setup = ["[ -f .env ] && . .env", "cd tools && echo made", "echo unreached"]
    assert run.shell("echo trained", setup=setup).finish() == 1
    (line,) = run.lines()
    assert "line 2: cd: tools" in line


def test_limits_reach_the_workers_and_spare_the_launcher(run):
    setup = ["ulimit -Sn 77", "ulimit -f 0", "umask 027"]
    assert run.shell('ulimit -n; ulimit -f; umask; echo "[$TRAINSTACK_SETUP_LIMITS]"', setup=setup).finish() == 0
    assert run.lines() == ["77", "0", "0027", "[]"]

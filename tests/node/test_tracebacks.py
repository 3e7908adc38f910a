"""A failure's reason names the exception and its line. The tracebacks are those that the real programs print."""

import json
import subprocess
import sys
import textwrap

import pytest

from trainstack_trainer.node.agent import module_command
from trainstack_trainer.node.tracebacks import exception_in

LR = "KeyError: 'lr'"
CASES = {
    "plain": ("def f():\n    {}['lr']\nf()", f"{LR} (train.py, line 2)"),
    "no message": ("assert False", "AssertionError (train.py, line 1)"),
    "in a library": (
        "import json\njson.loads('')",
        "JSONDecodeError: Expecting value: line 1 column 1 (char 0) (train.py, line 2)",
    ),
    "in a module": ("import lab.data", f"{LR} (lab/data.py, line 1)"),
    "chained": ("try:\n    1 / 0\nexcept Exception:\n    {}['lr']", f"{LR} (train.py, line 4)"),
    "syntax": ("x = 1\n  y = 2", "IndentationError: unexpected indent (train.py, line 2)"),
    "long message": (
        "raise OSError('Cannot load:\\n\\tbad key\\n' + 'Detail: more\\n' * 200)",
        "OSError: Cannot load: bad key (train.py, line 1)",
    ),
    "warnings follow": (
        "import atexit\natexit.register(print, 'Warning: leaked\\n' * 50)\n{}['lr']",
        f"{LR} (train.py, line 3)",
    ),
    "ignored at exit": (
        "class A:\n    def __del__(self): 1 / 0\na = A()\n{}['lr']",
        f"{LR} (train.py, line 4)",
    ),
    "pool": (
        "import multiprocessing as m\ndef f(x):\n    {}[x]\nm.get_context('fork').Pool(1).map(f, ['lr'])",
        f"{LR} (train.py, line 3)",
    ),
    "group": (
        "try:\n    {}['lr']\nexcept Exception as e:\n    kept = e\nraise ExceptionGroup('all', [kept])",
        f"{LR} (train.py, line 2)",
    ),
    "rich": (
        "from rich.traceback import install\ninstall(show_locals=True)\ndef f():\n    {}['lr']\nf()",
        f"{LR} (train.py, line 4)",
    ),
    "hydra": (
        "import hydra\n@hydra.main(version_base=None)\ndef f(config):\n    config.lr\nf()",
        "ConfigAttributeError: Key 'lr' is not in struct (train.py, line 4)",
    ),
    "hydra's own": (
        "import hydra\n@hydra.main(version_base=None)\ndef f(_):\n"
        "    hydra.utils.instantiate({'_target_': 'no.No'})\nf()",
        "Error locating target 'no.No', set env var HYDRA_FULL_ERROR=1 to see chained exception.",
    ),
    "logged, then gave up": (
        "import traceback\ntry:\n    {}['lr']\nexcept Exception:\n    traceback.print_exc()\n    exit(3)",
        f"{LR} (train.py, line 3)",
    ),
    "logged long before": (
        "import traceback\ndef f():\n    try: 1 / 0\n    except Exception: traceback.print_exc()\n"
        "f()\nprint('step\\n' * 30)\nexit(1)",
        None,
    ),
    "argparse": ("import argparse\nargparse.ArgumentParser().parse_args(['--lr'])", "unrecognized arguments: --lr"),
    "a last line": ("exit('error: the data is empty')", "the data is empty"),
    "an earlier line": ("print('error: trying again', flush=True)\nexit('gave up')", None),
    "no exception": ("print('ValueError: only text')\nexit(1)", None),
}


def printed_by(source, folder):
    (folder / "lab").mkdir(parents=True)
    (folder / "lab" / "data.py").write_text("{}['lr']")
    (folder / "train.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-u", "train.py"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.stdout.splitlines(), done.returncode, str(folder)


@pytest.mark.parametrize("case", CASES)
def test_the_exception_and_its_line(tmp_path, case):
    source, expected = CASES[case]
    assert exception_in(*printed_by(source, tmp_path / ("long" * 30))) == expected


def test_a_loader_s_worker_under_torch_s_prefix(tmp_path):
    source = """\
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        def collate(rows):
            return {}["lr"]
        list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=collate, multiprocessing_context="fork"))
        """
    lines, code, folder = printed_by(source, tmp_path)
    assert "[rank0]: Original Traceback (most recent call last):" in lines
    assert exception_in(lines, code, folder) == f"{LR} (train.py, line 4)"


def test_a_wrapper_s_own_traceback_and_a_kill_are_passed_over(tmp_path):
    lines, _, folder = printed_by("{}['lr']", tmp_path)
    wrapper = [lines[0], '  File "/env/bin/torchrun", line 8, in <module>', "torch.errors.ChildFailedError: "]
    assert exception_in(lines + wrapper, 1, folder) == f"{LR} (train.py, line 1)"
    assert exception_in(lines, 137, folder) is None


def test_the_reason_is_recorded_without_secrets(run):
    run.script("raise ValueError('x' * 180 + os.environ['TOKEN'])", secrets=["TOKEN"], launcher="direct")
    ending = run.folder / "termination"
    assert run.finish(env={"TOKEN": "hunter2" * 9, "TRAINSTACK_TERMINATION_LOG": str(ending)}) == 1
    expected = f"rank 0 exited with code 1: ValueError: {'x' * 180}[secret] (train.py, line 2)"
    assert run.record().error == json.loads(ending.read_text())["error"] == expected


def test_the_script_that_starts_an_agent_is_not_the_users_code(tmp_path):
    command = module_command(sys.executable, "no_such_agent", tmp_path)
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    assert exception_in(lines, 1, str(tmp_path)) == "ImportError: No module named no_such_agent"

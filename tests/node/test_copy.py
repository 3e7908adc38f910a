"""The node's copy of a real checkout, planned and packed as `up` would."""

import json
import stat
import sys

import pytest

from tests.harness.repository import commit, git, write_files
from trainstack import RunSpec
from trainstack.archives.location import archive
from trainstack.archives.run_files import RunFileReader
from trainstack_trainer.node.accelerate import accelerate_command
from trainstack_trainer.node.manifest import Manifest


@pytest.fixture
def repo(run):
    return run.folder / "repo"


def ship(run, repo, **keys):
    """Returns the folder of the copy."""
    run_files, problems = RunFileReader(repo).read(RunSpec(**{"code": ".", "script": "train.py"} | keys))
    assert all(problem.warning for problem in problems)
    code, path = run_files.code, run.folder / "code.tar.gz"
    path.write_bytes(archive(code))
    run.set(code={"archive": str(path), "digest": code.digest}, checkout=code.checkout)
    run.set(entry={"kind": "script", "path": run_files.script})
    return run.output / f"code-{code.digest[:12]}"


def test_links_modes_and_empty_folders_are_as_in_the_checkout(run, repo):
    script = "open('results/model', 'w').write(open('data/shard').read()); open('plots/loss', 'w')"
    write_files(repo, {"train.py": script, "key": "", ".gitignore": "data\nelsewhere"})
    write_files(run.folder, {"data/shard": "tokens", "results/old": ""})
    for name in ("data", "results", "elsewhere"):
        (repo / name).symlink_to(f"../{name}")
    (repo / "plots").mkdir()
    (repo / "key").chmod(0o600)
    copy = ship(run, repo, links="results")
    assert run.finish() == 0, run.log()
    assert (run.folder / "results" / "model").read_text() == "tokens"
    assert stat.S_IMODE((copy / "key").stat().st_mode) == 0o600
    assert [(copy / name).stat().st_mode for name in (".", "train.py")] == [
        (repo / name).stat().st_mode for name in (".", "train.py")
    ]
    assert not (copy / "elsewhere").is_symlink() and "the link elsewhere is left out" in run.log()


def test_the_commit_is_recorded_and_git_answers_for_no_other_repository(run, repo):
    commit(run.folder, {"outer.txt": ""})
    script = """import os, subprocess
codes = [subprocess.run(["git", "rev-parse", "HEAD"], cwd=each, capture_output=True).returncode for each in (".", "..")]
print(os.environ["TRAINSTACK_COMMIT"], os.environ["TRAINSTACK_DIRTY"], codes)"""
    head = commit(repo, {"train.py": script, "pyproject.toml": "[tool.setuptools_scm]"})
    git(repo, "tag", "v1.2")
    copy = ship(run, repo)
    assert run.finish() == 0, run.log()
    assert run.lines() == [f"{head} 0 [128, 128]"] and f"code from commit {head}\n" in run.log()
    assert run.read("source.json").items() >= {"commit": head, "dirty": False}.items()
    assert f"describe-name: v1.2-0-g{head[:7]}\n" in (copy / ".git_archival.txt").read_text()


@pytest.mark.parametrize(
    ("script", "keys", "advice"),
    [
        ("open('sets/tiny/train.bin')", {}, "add the line `!/train.bin` to sets/tiny/.trainstackignore"),
        ("import os; open(os.path.abspath('my cache/a b'))", {}, "add the line `!/my cache` to .trainstackignore"),
        ("import sys; sys.path.append('src'); import lab.made", {}, "src/lab/made.py is in your checkout"),
        ("import sys; sys.path.append('src'); from lab import made", {}, "src/lab/made.py is in your checkout"),
        ("open('notes.md')", {}, "since .trainstackignore names it"),
        ("import tools", {"code": None}, "Set `code` to its folder"),
        ("open('other.bin')", {}, None),
        ("raise ValueError('the cache is missing a key')", {}, None),
        ("open('notes.md', 'w'); raise ValueError('notes.md is empty')", {}, None),
    ],
)
def test_a_failure_on_a_file_that_was_left_out_says_how_to_bring_it(run, repo, script, keys, advice):
    names = ["sets/tiny/train.bin", "my cache/a b", "cache/x", "src/lab/__init__.py", "src/lab/made.py", "notes.md"]
    write_files(repo, dict.fromkeys([*names, "tools.py"], "") | {"train.py": script})
    write_files(repo, {".gitignore": "*.bin\n*cache/\nmade.py", ".trainstackignore": "*.md"})
    ship(run, repo, **keys)
    assert run.finish() == 1
    error = run.record().error
    assert advice in error if advice else "left out" not in error


def test_the_advice_names_what_else_the_folder_lacks(run, repo):
    write_files(repo, dict.fromkeys(["sets/train.bin", "sets/val.bin", "sets/meta.pkl", "other/a.bin"], ""))
    write_files(repo, {"train.py": "open('sets/train.bin')", ".gitignore": "*.bin\n*.pkl"})
    ship(run, repo)
    assert run.finish() == 1
    assert run.record().error.endswith("Also left out of sets: meta.pkl, val.bin")


@pytest.mark.parametrize(("call", "is_advised"), [("check_call", True), ("call", False)])
def test_a_failure_of_git_points_to_the_commit(run, repo, call, is_advised):
    commit(repo, {"train.py": f"import subprocess; subprocess.{call}(['git', 'log']); 1 / 0"})
    ship(run, repo)
    assert run.finish() == 1
    assert ("TRAINSTACK_COMMIT" in run.record().error) == is_advised


def test_following_the_advice_ships_the_file(run, repo):
    script = "open('sets/train.bin'); open('cache/deep/x'); open('logs/vocab')"
    commit(repo, {"train.py": script, ".gitignore": "*.bin\ncache/\nlogs/", "logs/README": ""})
    write_files(repo, dict.fromkeys(["sets/train.bin", "cache/deep/x", "logs/vocab"], ""))
    advised = {"sets/": "!/train.bin", "": "!/cache", "logs/": "!/vocab"}
    write_files(repo, {f"{folder}.trainstackignore": line for folder, line in advised.items()})
    ship(run, repo)
    assert run.finish() == 0, run.log()


def test_a_deepspeed_config_from_the_manifest_is_given_to_accelerate(tmp_path):
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "configs/zero.json"}}
    given = {"config": config, "deepspeed_config": {"zero_optimization": {"stage": 2}}}
    values = dict.fromkeys(["num_nodes", "node_rank", "master_addr", "master_port"], "1")
    manifest = Manifest("a", "f", entry={}, output="", variables={}, launcher="accelerate", accelerate=given)
    words = accelerate_command(manifest, sys.executable, values, tmp_path)
    told = json.loads((tmp_path / words[words.index("--config_file") + 1]).read_text())
    assert (
        json.loads((tmp_path / told["deepspeed_config"]["deepspeed_config_file"]).read_text())
        == given["deepspeed_config"]
    )

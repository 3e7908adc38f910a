"""Nodes that share a folder take turns at `setup` and pip."""

import json
import sys
from pathlib import Path

import pytest

from trainstack_trainer.node.interpreter import builds_in_place

# `mkdir` fails if another node is between these lines.
ALONE = ["mkdir busy", "echo $TRAINSTACK_NODE_RANK >>order", "sleep 0.1", "rmdir busy"]
HELD = ["touch began-$TRAINSTACK_NODE_RANK", "until [ -e go ]; do sleep 0.02; done"]


def marker(run, node):
    return run.output / "records" / "abc123" / f"setup-{node}.json"


def test_node_0_goes_first_on_every_try_and_workers_wait_for_all(run):
    run.shell("cat order; exit 1", nodes=3, setup=ALONE)
    for _ in range(2):
        before = marker(run, 1).exists() and marker(run, 1).read_text()
        nodes = [run.start(2), run.start(1)]
        run.until(lambda before=before: marker(run, 1).exists() and marker(run, 1).read_text() != before)
        assert [node.wait() for node in [run.start(0), *nodes]] == [1, 1, 1]
        assert run.lines(0)[-3:] == ["0", "1", "2"]
        (run.output / "order").unlink()


def test_the_others_go_together_if_node_0_wrote_nothing_into_the_runs_folders(run):
    (seen := run.folder / "seen").mkdir()
    (run.output / "slurm").mkdir(parents=True)
    meet = 'until [ -e "$SEEN/1" ] && [ -e "$SEEN/2" ]; do sleep 0.02; done'
    setup = [
        'ls "$SEEN"',
        "echo as Slurm copies the log >>slurm/slurm-1.log",
        'touch "$SEEN/$TRAINSTACK_NODE_RANK"',
        f'if [ "$TRAINSTACK_NODE_RANK" != 0 ]; then {meet}; fi',
    ]
    run.shell("true", nodes=3, setup=setup, env={"SEEN": str(seen)})
    nodes = [run.start(node) for node in (2, 1, 0)]
    run.until(lambda: all(node.poll() == 0 for node in nodes))
    assert (run.lines(0), run.lines(1)[0], run.lines(2)[0]) == ([], "0", "0")


def test_a_node_with_a_folder_of_its_own_goes_on(run):
    assert run.shell("cat order", nodes=2, setup=ALONE, peer_timeout_seconds=0.2).finish(1) == 0
    assert run.lines(1) == ["1"]


@pytest.mark.parametrize("stale", [{"stage": 1}, {"stage": 1, "error": "setup failed"}, {"stage": 2}])
def test_a_marker_of_an_earlier_try_is_not_believed(run, stale):
    marker(run, 0).parent.mkdir(parents=True)
    usual = {"restart": 0, "time": 1, "error": None, "exit_code": 1, "wrote": True, "format": 1}
    marker(run, 0).write_text(json.dumps(usual | stale))
    assert run.shell("true", nodes=2, setup=ALONE, peer_timeout_seconds=0.2).finish(1) == 0


def test_a_late_node_0_waits_for_the_node_that_has_begun(run):
    run.shell("true", nodes=2, setup=["mkdir busy", *HELD, "rmdir busy"], peer_timeout_seconds=0.2)
    early = run.start(1)
    run.until((run.output / "began-1").exists)
    late = run.set(peer_timeout_seconds=60).start(0)
    run.until(marker(run, 0).exists)
    (run.output / "go").touch()
    assert (early.wait(), late.wait()) == (0, 0)


def test_the_others_fail_with_node_0_and_run_nothing(run):
    run.shell("true", nodes=2, setup=[*HELD, "exit 4"])
    nodes = [run.start(0), run.start(1)]
    run.until(marker(run, 1).exists)
    (run.output / "go").touch()
    assert [node.wait() for node in nodes] == [4, 4]
    first, second = run.records()
    assert second.error == "node 0 failed first: setup failed with code 4" and second.failed_at > first.failed_at
    assert not (run.output / "began-1").exists()


def test_the_others_notice_a_node_0_that_was_killed(run):
    run.shell("true", nodes=2, setup=HELD, peer_timeout_seconds=5)
    second = run.start(1)
    run.until(marker(run, 1).exists)
    first = run.start(0)
    run.until((run.output / "began-0").exists)
    first.kill()
    assert second.wait() == 1
    assert "node 0 has given no sign of life" in run.records()[1].error


def test_a_waiting_node_can_be_stopped(run):
    waiting = run.shell("true", nodes=2, setup=ALONE).start(1)
    run.until(marker(run, 1).exists)
    waiting.terminate()
    assert waiting.wait() == 143


def test_which_packages_are_installed_one_node_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local.txt").write_text("numpy\n-e .\n")
    (tmp_path / "remote.txt").write_text("numpy>=1\nlab @ git+https://example.org/lab\n")
    (tmp_path / "a.whl").touch()
    assert all(map(builds_in_place, [["."], [".[train]"], ["-e", "git+https://example.org/a"], ["-r", "local.txt"]]))
    assert not any(map(builds_in_place, [["numpy"], ["a.whl"], ["-r", "remote.txt"]]))


def test_nodes_make_one_environment_with_uv(run):
    uv = Path(sys.executable).with_name("uv")
    setup = [f"{uv} venv -q --offline --python {sys.executable} .venv", "touch .venv/$TRAINSTACK_NODE_RANK"]
    run.shell("ls .venv/0 .venv/1", nodes=2, setup=setup)
    assert [node.wait() for node in [run.start(0), run.start(1)]] == [0, 0], run.log(1)

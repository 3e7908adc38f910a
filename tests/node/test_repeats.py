"""Tries that keep failing alike: the verdicts, and how the launcher gives up."""

import dataclasses

import pytest

from tests.unit.stacks import SETTINGS, plan, plan_run
from trainstack.runs.repeats import Flags
from trainstack.runs.status import status_from_folder
from trainstack_trainer.node import giving_up, records, stored_metrics
from trainstack_trainer.node.errors import Failure
from trainstack_trainer.node.limits import FINAL_EXIT_CODE
from trainstack_trainer.node.manifest import Manifest
from trainstack_trainer.node.repeats import Outcome, by_try, failing_alike, outcome_of

ERROR = "rank 0 exited with code 1: KeyError: 'lr' (train.py, line 12)"


def failed(step=None, error=ERROR, wrote=False, **more):
    return Outcome(error, step=step, wrote=wrote, **more)


@pytest.mark.parametrize(
    ("count", "outcomes"),
    [
        (3, [failed(), failed(), failed()]),
        (3, [failed(50), failed(50), failed(40)]),
        (1, [failed(50), failed(50), failed(51)]),
        (3, [failed(10), failed(50), failed(), failed(50)]),
        (2, [failed(50, wrote=True), failed(50, wrote=True)]),
        (1, [failed(wrote=True), failed(wrote=True)]),
        (2, [failed(), failed(error="rank 7 exited with code 1: KeyError: 'wd' (train.py, line 12)")]),
        (1, [failed(), failed(error=ERROR.replace("12", "13"))]),
        (2, [failed(error="rank 1 was killed by SIGSEGV"), failed(error="rank 12 was killed by SIGSEGV")]),
        (1, [failed(error="rank 1 exited with code 2"), failed(error="rank 1 exited with code 3")]),
        (1, [failed(), Outcome(), failed()]),
        (0, [failed(wrote=None), failed(wrote=None)]),
        (2, [failed(), failed(), failed(error="gave up", cause=records.GAVE_UP)]),
        (2, [failed(cause="stall", culprit=f"rank {rank} on h is in `load`") for rank in (1, 2)]),
        (1, [failed(cause="stall", culprit=f"rank 1 on h is in `{name}`") for name in ("load", "save")]),
    ],
)
def test_tries_count_if_they_fail_alike_and_get_no_further(count, outcomes):
    assert failing_alike(outcomes) == count


def node(host, state="failed", **more):
    return {"host": host, "state": state, "error": ERROR, **more}


@pytest.mark.parametrize(
    ("suspect", "nodes"),
    [
        ("b", [node("a", cause="peer"), node("b")]),
        ("b", [node("a", cause="peer"), node("b", "running")]),
        ("b", [node(host, cause="stall", culprit="rank 1 on b is in `load` (a.py:1)") for host in "ab"]),
        (None, [node("a"), node("b")]),
        (None, [node("a"), node("a", "stopped")]),
        (None, [node("a", cause="loss_not_finite"), node("b", "stopped")]),
    ],
)
def test_a_host_is_suspected_only_if_others_did_not_fail_alike(suspect, nodes):
    assert outcome_of(dict(enumerate(nodes))).suspect == suspect


def test_a_host_with_most_of_the_failures_is_named_with_the_key_that_excludes_it():
    outcomes = [failed(step, suspect=host) for step, host in enumerate("babb")]
    assert Flags.of(outcomes[:3]) == Flags()
    assert Flags.of(outcomes).sentences("slurm") == [
        "tries keep failing first on host b: exclude it with `slurm.exclude: [b]`"
    ]


def test_tries_are_paired_although_a_clock_is_far_off():
    def tries(*starts):
        return [{"started": start, "restart": 0, "state": "failed"} for start in starts]

    grouped = by_try({0: tries(0, 100), 1: tries(90, 191)})
    assert [(each[0]["started"], each[1]["started"]) for each in grouped] == [(0, 90), (100, 191)]


def history(folder, restarts, job=None, node=0, steps=None):
    """Records these tries as failed, and the last as just begun."""
    record = None
    for index, restart in enumerate(restarts):
        begun = records.Record("a", "f", node, 2, "host", restart, "running", 100.0 * index, job=job and job[index])
        begun, timeline = begun.after(record), {"seen_at": 1, **({"last_step": steps[index]} if steps else {})}
        record = dataclasses.replace(begun, state="failed", error=ERROR, timeline=timeline, last_lines=("boom",))
    records.write_record(str(folder), begun)
    return begun


def gives_up(folder, record, nodes=1):
    try:
        giving_up.check(Manifest("a", "f", {}, str(folder), {}, "none", nodes=nodes, give_up_after=2), record)
    except Failure as failure:
        assert (failure.cause, tuple(failure.last_lines)) == (records.GAVE_UP, ("boom",))
        return True
    return False


@pytest.mark.parametrize(
    ("restarts", "job", "expected"),
    [
        ([0, 1], None, False),
        ([0, 1, 2], None, True),
        ([0, 1, 2, 0], None, False),
        ([0, 1, 2, 0, 1], None, False),
        ([0, 1, 2, 0, 1, 2], None, True),
        ([0, 0, 0], "xxx", True),
        ([0, 0, 0], "xxy", False),
    ],
)
def test_only_the_tries_of_this_job_count(tmp_path, restarts, job, expected):
    assert gives_up(tmp_path, history(tmp_path, restarts, job)) is expected


def test_a_node_does_not_give_up_on_progress_that_another_saw_or_may_have_seen(tmp_path):
    record = history(tmp_path, [0, 1, 2])
    assert not gives_up(tmp_path, record, nodes=2)
    history(tmp_path, [0, 1, 2], node=1, steps=[5, 9, 9])
    assert not gives_up(tmp_path, record, nodes=2)
    history(tmp_path, [0, 1, 2], node=1, steps=[5, 5, 5])
    assert gives_up(tmp_path, record, nodes=2)


def test_a_live_try_is_flagged_and_an_ended_one_leaves_no_marker(tmp_path):
    record = history(tmp_path, [0, 1, 2])
    giving_up.check(Manifest("a", "f", {}, str(tmp_path), {}, "none"), record)
    assert Flags.of_markers(stored_metrics.latest_metrics(str(tmp_path), "f")) == Flags(alike=2)
    records.write_record(
        str(tmp_path), dataclasses.replace(record, state="failed", error=ERROR, timeline={"seen_at": 1})
    )
    status = status_from_folder(str(tmp_path), "f")
    assert not status.metrics and "3 tries in a row failed alike" in status.reason


def test_the_launcher_gives_up_without_starting_workers(run):
    run.shell(f"echo start >> '{run.folder}/starts'; echo boom; exit 125", give_up_after=2)
    codes = [run.finish(env={"T_TRY": str(restart)}) for restart in range(4)]
    assert codes == [1, 1, FINAL_EXIT_CODE, FINAL_EXIT_CODE]
    assert (run.folder / "starts").read_text() == "start\n" * 2
    assert "gave up after 2 tries" in run.record().error and run.record().last_lines == ("boom",)


@pytest.mark.parametrize(
    ("kind", "keys", "warning"),
    [
        ("local", {"give_up_after": 3, "retries": 2}, "ends the run by then"),
        ("kubeflow", {"give_up_after": 3, "retries": 9}, "ends with its container"),
        ("kubeflow", {"stall_timeout": "5m", "nodes": 2}, "see the others' progress"),
        ("slurm", {"give_up_after": 3, "retries": 3, "stall_timeout": "5m", "nodes": 2}, ""),
    ],
)
def test_preview_warns_where_a_key_has_no_effect(tmp_path, kind, keys, warning):
    config = {"target": {"kind": kind, **SETTINGS[kind]}, "runs": {"a": {"module": "a", "image": "a:1", **keys}}}
    found = [text for text in map(str, plan(tmp_path, config).problems) if "no effect" in text]
    assert [warning in text for text in found] == ([True] if warning else [])


@pytest.mark.parametrize(("kind", "key"), [("slurm", "slurm"), ("kubeflow", "kubernetes"), ("volcano", "kubernetes")])
def test_excluding_a_host_reaches_the_job_and_keeps_the_folder(tmp_path, kind, key):
    target, before = plan_run(tmp_path, kind, {"module": "a"})
    after = plan_run(tmp_path, kind, {"module": "a", key: {"exclude": ["gpu-7"]}})[1]
    assert (after.fingerprint, after.output) == (before.fingerprint, before.output)
    assert "gpu-7" in target.render([], [], [after])


@pytest.mark.parametrize(
    "progress",
    [
        """for i in 1 2; do echo "{\\"step\\": $T_TRY$i, \\"loss\\": 1}" >> metrics.jsonl; done""",
        'for i in 1 2 3; do echo "iter 1$T_TRY$i: loss 2.$i, time 120.00ms, mfu 30.00%"; done',
        "echo weights > checkpoint-$T_TRY",
    ],
)
def test_tries_that_get_further_are_not_given_up_however_short_they_are(run, progress):
    run.shell(f"{progress}; exit 3", give_up_after=2)
    assert [run.finish(env={"T_TRY": str(restart)}) for restart in (1, 2, 3)] == [3, 3, 3]

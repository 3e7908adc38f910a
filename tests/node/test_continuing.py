"""`continue_from` on the nodes."""

import json
import os
import shutil

import pytest

from tests.node.test_code import snapshot
from trainstack_trainer.node import records, stored_metrics

TRAIN = b"""
import json, os, pathlib, sys
checkpoint = pathlib.Path("ckpt/last")
checkpoint.parent.mkdir(exist_ok=True)
done = int(checkpoint.read_text()) if checkpoint.exists() else 0
for step in range(done + 1, int(sys.argv[1]) + 1):
    with open(os.environ["TRAINSTACK_METRICS"], "a") as curve:
        print(json.dumps({"step": step, "loss": 1 / step}), file=curve)
    checkpoint.write_text(str(step))
print("trained from", done, sys.argv[2:])
"""


def with_code(run, files):
    code = snapshot(run.folder, files)
    run.set(code=code)
    return run.output / f"code-{code['digest'][:12]}"


def train(run, steps, **files):
    run.set(entry={"kind": "script", "path": "train.py"}, args=[str(steps)])
    return with_code(run, {"train.py": TRAIN, **files})


def go_on(run):
    """Makes the run another, which goes on from what it was. Returns the source's folder."""
    source, fingerprint = run.output, run.manifest["fingerprint"]
    run.output = source.with_name(f"{source.name}+")
    described = {"run": "earlier", "fingerprint": fingerprint, "output": str(source), "code": ""}
    run.set(output=str(run.output), fingerprint=f"{fingerprint}0", continue_from=described)
    return source


def contents(folder):
    return {path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def steps_in(path):
    return [point["step"] for point in map(json.loads, path.read_text().splitlines()) if "step" in point]


def test_new_code_finds_what_the_old_wrote_and_the_curve_goes_on(run):
    old = train(run, 5, dropped=b"old", changed=b"old")
    assert run.finish() == 0
    (old / "both").write_text("written")
    (old / ".venv").mkdir()
    (old / ".venv/pyvenv.cfg").touch()
    source = go_on(run)
    before, new = contents(source), train(run, 10, changed=b"new", both=b"shipped")
    assert run.finish() == 0
    assert run.lines() == ["trained from 5 []"] and "the new code has both" in run.log()
    assert steps_in(run.output / "metrics.jsonl") == list(range(1, 11))
    assert run.metrics() == {"step": 10, "loss": 0.1}
    assert {path.name for path in new.iterdir()} == {"train.py", "changed", "both", "ckpt"}
    assert [(new / name).read_text() for name in ("changed", "both")] == ["new", "shipped"]
    ours = {"logs", "records", "trainstack-run.json"}
    assert {path.name for path in run.output.iterdir()} == {new.name, "metrics.jsonl", *ours}
    assert run.read("trainstack-run.json")["fingerprint"] == "abc1230"
    assert not (run.output / "records/abc123").exists() and contents(source) == before


def test_a_curve_that_was_collected_from_the_log_goes_on(run):
    run.shell(
        "for i in 1 2; do echo step $i loss 0.5; done", metric_patterns=[r"step (?P<step>\d+) loss (?P<loss>\S+)"]
    )
    assert run.finish() == 0
    go_on(run)
    assert run.shell("echo step 3 loss 0.25").finish() == 0
    assert steps_in(records.collected_path(str(run.output), "abc1230", 0)) == [1, 2, 3]
    assert run.metrics()["loss"] == 0.25


def test_a_script_that_ignores_the_copy_is_said_to_have_started_over(run):
    line = """for i in 1 2 3 4; do echo "{\\"step\\": $i, \\"loss\\": 1}" >>"$TRAINSTACK_METRICS"; done"""
    assert run.shell(line).finish() == 0
    go_on(run)
    assert run.finish() == 0
    assert stored_metrics.read_summary(records.summary_path(str(run.output), "abc1230", None)).started_over_after == 4


def test_resume_is_given_the_copied_checkpoint(run):
    train(run, 5)
    assert run.finish() == 0
    go_on(run)
    new = train(run, 6, note=b"")
    assert run.set(resume={"if_exists": "ckpt/*", "args": ["${{ checkpoint }}"]}).finish() == 0
    assert run.lines() == [f"trained from 5 {[str(new / 'ckpt/last')]}"]


def test_a_run_can_gain_code_and_lose_it(run):
    assert run.shell("mkdir ckpt; printf 2 >ckpt/last").finish() == 0
    go_on(run)
    train(run, 3)
    run.shell("cat ckpt/last; echo; echo more >by-code")
    assert run.finish() == 0 and run.lines() == ["2"]
    go_on(run)
    assert run.shell("cat by-code ckpt/last", code=None).finish() == 0 and run.lines() == ["more", "2"]


def test_no_link_leads_back_into_the_source(run):
    old = train(run, 1)
    assert run.finish() == 0
    (outside := run.folder / "data").mkdir()
    (run.folder / "alias").symlink_to(run.output)
    targets = {
        "absolute": old / "ckpt",
        "relative": f"{old.name}/ckpt",
        "aliased": run.folder / "alias" / old.name / "ckpt",
    }
    for name, target in (targets | {"outside": "../data"}).items():
        (run.output / name).symlink_to(target)
    os.mkfifo(run.output / "pipe")
    go_on(run)
    new = train(run, 2, note=b"")
    assert run.finish() == 0
    assert {(run.output / name).resolve() for name in targets} == {new / "ckpt"}
    assert (run.output / "outside").resolve() == outside


def test_a_built_in_workload_s_checkpoints_become_the_new_run_s(run):
    assert run.shell("mkdir -p checkpoints/abc123/step-1 logs/tb; touch source.jsonl").finish() == 0
    go_on(run)
    assert run.shell("test -d checkpoints/abc1230/step-1 -a -d logs/tb -a -f source.jsonl").finish() == 0


@pytest.mark.parametrize("clearing", ["", "rm -r records;"])
def test_a_later_try_does_not_copy_again(run, clearing):
    assert run.shell("echo old >state").finish() == 0
    source = go_on(run)
    assert run.shell(f"{clearing} echo new >state; exit 1").finish() == 1
    shutil.rmtree(source)
    assert run.shell("cat state").finish() == 0 and run.lines() == ["new"]


def test_one_node_copies_and_all_find_the_files(run):
    assert run.shell("echo weights >state").finish() == 0
    go_on(run)
    run.shell("cat state", nodes=3)
    assert [node.wait() for node in [run.start(node) for node in (2, 1, 0)]] == [0, 0, 0]
    assert [run.lines(node) for node in range(3)] == [["weights"]] * 3
    assert sum(run.log(node).count("copying") for node in range(3)) == 1


def test_a_kill_during_the_copy_leaves_no_part_of_it(run):
    assert run.shell("echo weights >a; truncate -s 4G b").finish() == 0
    source = go_on(run)
    node = run.shell("cat a b").start()
    run.until(lambda: list(run.output.glob(".copy-*/b")))
    node.kill()
    node.wait()
    assert not (run.output / "a").exists() and not (run.output / "b").exists()
    (source / "b").write_text("more\n")
    assert run.finish() == 0 and run.lines() == ["weights", "more"]
    assert not list(run.output.glob(".copy-*"))


def test_a_move_that_was_cut_short_is_finished_without_the_source(run):
    shutil.rmtree(go_on(run), ignore_errors=True)
    for name in ("ckpt/a", ".copy-abc1230/ckpt/b"):
        (run.output / name).parent.mkdir(parents=True)
        (run.output / name).write_text(f"{name[-1]}\n")
    assert run.shell("cat ckpt/a ckpt/b").finish() == 0 and run.lines() == ["a", "b"]


def test_a_source_that_is_at_work_again_fails_the_copy(run):
    assert run.shell("truncate -s 4G b").finish() == 0
    source = go_on(run)
    node = run.shell("echo trained").start()
    run.until(lambda: list(run.output.glob(".copy-*/b")))
    records.log_path(str(source), 0).write_text("another try")
    os.truncate(source / "b", 0)
    assert node.wait() == 1 and "was at work" in run.record().error
    assert not run.lines() and not (run.output / "b").exists()


def test_a_source_without_its_files_is_never_taken_for_an_empty_one(run):
    assert run.shell("echo trained").finish() == 0
    shutil.rmtree(go_on(run))
    assert run.finish() == 1 and "its folder is gone" in run.record().error and not run.lines()
    go_on(run)
    assert run.finish() == 1 and "before it had its own copy" in run.record().error and not run.lines()


def test_a_folder_that_a_later_run_has_used_is_refused(run):
    assert run.shell("echo first >state").finish() == 0
    assert run.shell("echo second >state", fingerprint="later").finish() == 0
    go_on(run.set(fingerprint="abc123"))
    assert run.finish() == 1 and "a later run has used" in run.record().error


BUILT_IN = "for each in abc123/step-1 abc123/incomplete abc123/damaged-step-2; do mkdir -p checkpoints/$each; done; "
BUILT_IN += "echo source >checkpoints/abc123/step-1/manifest.json; mkdir hf; touch notes"
OTHER_VERSION = "mkdir -p checkpoints/other/step-9"


@pytest.mark.parametrize("other_is_later", [False, True])
def test_of_a_fixed_output_a_built_in_workload_gets_only_the_source_s_sound_checkpoints(run, other_is_later):
    versions = [(OTHER_VERSION, "other"), (BUILT_IN, "abc123")]
    for line, fingerprint in reversed(versions) if other_is_later else versions:
        assert run.shell(line, fingerprint=fingerprint).finish() == 0
    go_on(run.set(fingerprint="abc123"))
    assert run.shell("cat checkpoints/abc1230/step-1/manifest.json").finish() == 0 and run.lines() == ["source"]
    assert list(run.output.glob("checkpoints/*/*")) == [run.output / "checkpoints/abc1230/step-1"]
    assert not (run.output / "hf").exists() and (run.output / "notes").exists() != other_is_later

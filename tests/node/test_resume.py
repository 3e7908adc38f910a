"""`resume`, and the placeholders `run`, `restart` and `checkpoint`."""

import json
import os
import signal
import zipfile
from pathlib import Path

import pytest

from tests.node.test_code import snapshot
from trainstack_trainer.node.checkpoint_damage import damage
from trainstack_trainer.node.checkpoint_order import newest_first

ECHO = "print(json.dumps(sys.argv[1:]))"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def resuming(glob):
    return {"if_exists": glob, "args": ["--from=${{ checkpoint }}"]}


def arguments(run, node=0):
    return json.loads(run.lines(node)[-1])


def test_arguments_are_added_once_there_is_a_checkpoint(run):
    run.output = run.folder / "out [1] *"
    run.script(ECHO, output=str(run.output), args=["${{ run }}", "${{ restart }}"])
    run.script(ECHO + "; sys.exit(1)", resume=resuming("${{ output }}/**/ckpt.pt"))
    run.finish()
    assert arguments(run) == ["a run's name", "0"]
    assert "no checkpoint matches" in run.log()
    write(run.output, {"a/b/ckpt.pt": "weights"})
    for glob in ("${{ output }}/**/ckpt.pt", "a/*/ckpt.pt"):
        run.set(resume=resuming(glob)).finish(env={"T_TRY": "3"})
        assert arguments(run) == ["a run's name", "3", f"--from={run.output}/a/b/ckpt.pt"]


def test_the_log_names_what_was_passed_over_and_what_was_chosen(run):
    state = {"checkpoint-900/trainer_state.json": "{}", "checkpoint-1000/trainer_state.json": "{}"}
    write(run.output, state | {"checkpoint-1000/checkpoint-is-incomplete.txt": ""})
    assert run.script(ECHO, resume=resuming("checkpoint-*/")).finish() == 0
    assert arguments(run) == [f"--from={run.output}/checkpoint-900"]
    assert f"passing over {run.output}/checkpoint-1000: it holds checkpoint-is-incomplete.txt" in run.log()
    assert f"resuming from {run.output}/checkpoint-900" in run.log()


def test_the_launchers_own_files_are_no_checkpoints(run):
    assert run.script(ECHO, resume=resuming("**")).finish() == 0
    assert arguments(run) == []


@pytest.mark.parametrize("glob, match", [("out/ckpt.pt", "out/ckpt.pt"), ("ou?", "out")])
def test_a_file_of_the_snapshot_counts_only_when_the_run_has_overwritten_it(run, glob, match):
    run.script(ECHO + "; open('out/ckpt.pt', 'w').write('new'); sys.exit(1)", resume=resuming(glob))
    run.set(code=snapshot(run.folder, {"out/ckpt.pt": b"old"})).finish()
    assert arguments(run) == []
    assert "it came with the code" in run.log()
    run.finish()
    assert arguments(run) == [f"--from={next(run.output.glob('code-*')) / match}"]


def test_all_nodes_of_a_try_make_the_same_choice(run):
    """The tries have the same `restart`, as when a job is submitted again. Node 0 misses the third."""
    source = f"""
        open(f"step-{{len(os.listdir()):02}}.pt", "w").write("weights")
        {ECHO}
        time.sleep(600)
    """
    run.script(source, nodes=2, resume=resuming("step-*.pt"))
    for order in ([0, 1], [1, 0], [1], [0, 1]):
        expected = [f"--from={path}" for path in sorted(run.output.glob("step-*"))[-1:]]
        started = []
        for node in order:
            count = len(run.lines(node))
            started.append(run.start(node))
            run.until(lambda node=node, count=count: len(run.lines(node)) > count)
            assert arguments(run, node) == expected
        for process in started:
            process.send_signal(signal.SIGTERM)
            process.wait()


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint-1000", "checkpoint-900", "checkpoint-90"],
        ["epoch=10-step=110.ckpt", "epoch=9-step=100.ckpt", "epoch=9-step=95.ckpt"],
        ["version_10/last.ckpt", "version_9/epoch=3-step=40.ckpt", "version_2/last.ckpt"],
        ["last-v10.ckpt", "last-v2.ckpt", "last.ckpt"],
        ["loss=0.25-epoch=3.ckpt", "loss=0.9-epoch=2.ckpt"],
        ["2031-01-02/09-00-00/last.ckpt", "2031-01-01/23-00-00/last.ckpt"],
    ],
)
def test_numbers_order_checkpoints_whatever_their_times(tmp_path, names):
    write(tmp_path, dict.fromkeys(names, "x"))
    for seconds, name in enumerate(names):
        os.utime(tmp_path / name, (seconds, seconds))
    paths = [tmp_path / name for name in names]
    assert list(newest_first(paths)) == paths


@pytest.mark.parametrize(
    "times",
    [
        {"last.ckpt": 5, "epoch=2.ckpt": 5, "epoch=1.ckpt": 1},
        {"epoch=2.ckpt": 6, "last.ckpt": 5, "epoch=1.ckpt": 1},
        {"loss=0.25.ckpt": 2, "loss=0.9.ckpt": 1},
    ],
)
def test_times_order_checkpoints_whose_names_do_not(tmp_path, times):
    write(tmp_path, dict.fromkeys(times, "x"))
    for name, seconds in times.items():
        os.utime(tmp_path / name, (seconds, seconds))
    assert [path.name for path in newest_first(tmp_path.iterdir())] == list(times)


HEADER = b'{"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}'
TENSORS = len(HEADER).to_bytes(8, "little") + HEADER + b"1234"


@pytest.mark.parametrize(
    "files, reason",
    [
        ({"checkpoint-5/training_args.bin": "x"}, "no trainer_state.json"),
        ({"checkpoint-5/config.json": "{}"}, "no trainer_state.json"),
        ({"checkpoint-5/model.safetensors": TENSORS, "checkpoint-4/trainer_state.json": "{}"}, "no trainer_state.json"),
        ({"checkpoint-5/trainer_state.json": '{\n  "a": {\n  }'}, "trainer_state.json is cut short"),
        ({"checkpoint-5/trainer_state.json": '{\n  "a": {\n  }\n}\n'}, None),
        ({"checkpoint-5/model.safetensors": TENSORS, "checkpoint-5/random_states_0.pkl": "x"}, None),
        ({"checkpoint-5/model.safetensors": TENSORS[:-1]}, "model.safetensors is cut short"),
        ({"step-5/__0_0.distcp": "x"}, "no .metadata"),
        ({"step-5/model/__0_0.distcp": "x"}, "no model/.metadata"),
        ({"step-5/__0_0.distcp": "x", "step-5/.metadata": "x"}, None),
        ({"iter_0000020/a.pt": "x", "latest_checkpointed_iteration.txt": "10"}, "names an earlier one"),
        ({"iter_0000020/a.pt": "x", "latest_checkpointed_iteration.txt": "20"}, None),
        ({"ckpt.pt": ""}, "it is empty"),
        ({"ckpt.pt.tmp": "x"}, "temporary"),
        ({"tmp_model.pt": "x"}, None),
        ({"started": ""}, None),
    ],
)
def test_a_save_that_was_cut_off_is_recognised(tmp_path, files, reason):
    write(tmp_path, files)
    found = damage(tmp_path / Path(next(iter(files))).parts[0])
    assert reason in found if reason else found is None


def test_a_zip_file_is_whole_only_with_its_end(tmp_path):
    path = tmp_path / "last.ckpt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "x" * 100)
    assert damage(path) is None
    for size in (path.stat().st_size - 1, 50, 2):
        os.truncate(path, size)
        assert damage(path) == "it is cut short"

"""What finding metrics takes from a node: with a log of 1 GB, and with a million points in each kind of source.

The worker only writes, as fast as it can, which is the worst case. So the launcher's CPU time is given in seconds,
beside the CPU time that the workers must use for it to be 1% of theirs. In a last case the worker also computes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from trainstack_trainer.node import records

_POINTS = 1_000_000
_PACED_STEPS, _STEP_SECONDS = 1200, 0.05
_LOG_BYTES = 10**9
_NOISE = "a line of the log that has no metric in it, and is about as long as such lines are, give or take\n"
_PATTERN = r"batch (?P<step>\d+) cost (?P<loss>\S+)"
_CASES = {
    "log": "a log of 1 GB",
    "lines": "a million of the Trainer's lines",
    "pattern": "a million lines for a pattern",
    "events": "a million events",
    "csv": "a million rows of CSV",
    "paced": "the Trainer's line for every step of 50 ms",
}
# The launcher reports on itself, since the figures that its parent gets include the workers.
_LAUNCHER = """
import sys, time
from trainstack_trainer.node.launcher import main
code = main(sys.argv[1:])
print(time.process_time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(code)
"""


def trainer_line(step: int, total: int) -> str:
    metrics = {"loss": f"{1 + 1 / step:.4g}", "grad_norm": "1.2", "learning_rate": "0.0003", "epoch": "0.5"}
    return f"\r    \r{metrics}\n\r 50%|#####     | {step}/{total} [00:01<00:01, 9.00it/s]"


def texts(case: str, points: int) -> Iterator[str]:
    if case == "log":
        total = points // 100
        noise = _NOISE * (_LOG_BYTES * 100 // _POINTS // len(_NOISE))
        yield from (f"{noise}iter {step}: loss 2.5, time 1.00ms\n" for step in range(1, total + 1))
    elif case == "lines":
        yield "\r  0%|          | 0/1 [00:00<?, ?it/s]"
        yield from (trainer_line(step, points) for step in range(1, points + 1))
    elif case == "pattern":
        yield from (f"batch {step} cost {1 + 1 / step:.4f}\n" for step in range(1, points + 1))
    else:
        yield "epoch,step,train_loss,val_loss\n"
        yield from (f"0,{step},{1 + 1 / step},\n" for step in range(1, points + 1))


def work(case: str, points: int) -> None:
    if case == "paced":
        for step in range(1, points + 1):
            while time.process_time() < step * _STEP_SECONDS:
                sum(range(10_000))
            print(trainer_line(step, points), end="", flush=True)
        return
    if case == "events":
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time())
        value = event.summary.value.add(tag="train/loss")
        with open("events.out.tfevents.1", "wb") as events:
            writer = RecordWriter(events)
            for step in range(1, points + 1):
                event.step, value.simple_value = step, 1 + 1 / step
                writer.write(event.SerializeToString())
        return
    with open("metrics.csv" if case == "csv" else sys.stdout.fileno(), "w", buffering=1 << 16) as file:
        file.writelines(texts(case, points))


def measure(case: str, points: int, folder: Path) -> bool:
    manifest = {"run": "a", "fingerprint": "f", "output": str(folder), "variables": {}, "launcher": "none"}
    entry = {"kind": "command", "argv": [sys.executable, os.path.abspath(__file__), case, str(points)]}
    path = folder / "manifest.json"
    path.write_text(
        json.dumps({**manifest, "entry": entry, "metric_patterns": [_PATTERN] if case == "pattern" else []})
    )
    command = [sys.executable, "-c", _LAUNCHER, str(path)]
    report = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True).stderr.split()
    seconds, peak = float(report[0]), int(report[1]) * 1024 / 1e6
    collected = records.collected_path(str(folder), "f", 0)
    lines = collected.read_bytes().splitlines()
    has_end = max(json.loads(line).get("step", 0) for line in lines[-5:]) == (
        points // 100 if case == "log" else points
    )
    met = peak < 30 and has_end
    print(
        f"{_CASES[case]}: {seconds:.1f} s of CPU time, which is 1% of {seconds * 100 / 60:.0f} minutes; "
        f"{len(lines):,} lines in {collected.stat().st_size / 1e6:.1f} MB; "
        f"peak memory {peak:.1f} MB (30 MB, and the last step: {'met' if met else 'MISSED'})"
    )
    if case == "paced":
        share = seconds / (points * _STEP_SECONDS)
        print(f"    of the worker's, with the start: {share:.2%} (1%: {'met' if share < 0.01 else 'MISSED'})")
        return met and share < 0.01
    return met


def main() -> bool:
    results = []
    for case in _CASES:
        with tempfile.TemporaryDirectory() as name:
            results.append(measure(case, _PACED_STEPS if case == "paced" else _POINTS, Path(name)))
    return all(results)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        work(sys.argv[1], int(sys.argv[2]))
    else:
        sys.exit(not main())

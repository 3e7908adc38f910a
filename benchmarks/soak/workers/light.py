"""A worker that starts at once. Each rank keeps atomic checkpoints of its own, and saves a last one on SIGTERM."""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

from witness import Witness

_STEP_SECONDS = 0.1
_SAVING_SECONDS = 0.5


def weights_at(step: int) -> bytes:
    return hashlib.shake_128(str(step).encode()).digest(16_384)


def restore(folder: Path, witness: Witness) -> int:
    latest = max(folder.glob("step-*"), default=None)
    step = int(latest.name.removeprefix("step-")) if latest else 0
    weights = latest.read_bytes() if latest else weights_at(0)
    if weights != weights_at(step):
        witness.note("unreadable", error=f"{latest} is damaged")
        sys.exit(1)
    witness.note("resumed", shard=witness.rank, step=step, weights=hashlib.sha256(weights).hexdigest())
    return step


def save(folder: Path, step: int, witness: Witness) -> None:
    draft, path, weights = folder / "draft", folder / f"step-{step:08d}", weights_at(step)
    folder.mkdir(exist_ok=True)
    with draft.open("wb") as file:
        file.write(weights)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    witness.saved(path, witness.rank, step, hashlib.sha256(weights).hexdigest())
    for old in sorted(folder.glob("step-*"))[:-2]:
        old.unlink()


def main() -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    witness = Witness()
    folder = Path(os.environ["TRAINSTACK_OUTPUT"], f"rank-{witness.rank}")
    step = restore(folder, witness)
    while not witness.may_finish():
        # A slow exit gives a successor that starts too early the time to meet us.
        stopping = bool(signals)
        time.sleep(_SAVING_SECONDS if stopping else _STEP_SECONDS)
        step += 1
        save(folder, step, witness)
        if stopping:
            return
    witness.note("finished")


if __name__ == "__main__":
    main()

"""Peak resident memory of a Llama run on a `.ds` file, and on one ten times as large."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

_SIZES_MIB = (100, 1000)
_MOST_GROWTH = 1.02


def peak_mib(folder: Path, size_mib: int) -> float:
    data = folder / f"{size_mib}.ds"
    mebibyte = bytearray(2**20)
    mebibyte[::2] = random.Random(0).randbytes(2**19)
    with data.open("wb") as file:
        file.writelines([mebibyte] * size_mib)
    options = {"workload": "llama", "data": str(data), "steps": 200, "micro_batch": 64, "sequence_length": 16}
    environment = os.environ | {"TRAINSTACK_OUTPUT": str(folder), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "trainstack_trainer", json.dumps(options)]
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        small, large = (peak_mib(Path(name), size) for size in _SIZES_MIB)
    met = large / small <= _MOST_GROWTH
    print(
        f"peak memory with {_SIZES_MIB[1]} MiB of tokens: {large:.0f} MiB; with {_SIZES_MIB[0]} MiB: {small:.0f} MiB; "
        f"{large / small:.2f}x ({_MOST_GROWTH}x: {'met' if met else 'MISSED'})"
    )
    sys.exit(not met)

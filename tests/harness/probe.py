"""A stand-in for a training script, which a test steers and watches through a shared folder.

usage: probe.py SHARED NAME [ARGUMENT...]

It ends when the test writes NAME.finish, and a rank exits with code 7 when the test writes NAME.fail-RANK.
"""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

VERSION = 1

shared, name = Path(sys.argv[1]), sys.argv[2]
rank, output = os.environ["RANK"], Path(os.environ["TRAINSTACK_OUTPUT"])
checkpoint = output / f"checkpoint-{rank}"


def note(event, **more):
    with (shared / "events").open("a") as events:
        events.write(json.dumps({"event": event, "name": name, "rank": int(rank), **more}) + "\n")


def stop(*_):
    time.sleep(float(os.environ.get("SAVE_SECONDS", "0.3")))
    note("stopped")
    os._exit(0)  # Like a trainer that has saved its state: success must not be read into this.


signal.signal(signal.SIGTERM, stop)
alive = (shared / f"{name}.alive").open("a")
fcntl.flock(alive, fcntl.LOCK_SH)
resumed = checkpoint.exists()
checkpoint.write_text("weights")
print(f"hello from rank {rank}, token {os.environ.get('PROBE_TOKEN')}", flush=True)
seen = {key: value for key, value in os.environ.items() if key.startswith(("TEXT", "CUDA_VISIBLE", "PULUMI"))}
token = os.environ.get("PROBE_TOKEN", "")[::-1]
note("started", version=VERSION, resumed=resumed, output=str(output), args=sys.argv[3:], env=seen, token=token)

deadline = time.monotonic() + 1200
while not (shared / f"{name}.finish").exists() and time.monotonic() < deadline:
    if (order := shared / f"{name}.fail-{rank}").exists():
        order.unlink()
        print(f"rank {rank} ran out of luck", file=sys.stderr, flush=True)
        sys.exit(7)
    time.sleep(0.05)
if rank == "0":
    with open(os.environ["TRAINSTACK_METRICS"], "a") as metrics:
        metrics.write('{"step": 3, "loss": 0.25}\n')
note("finished")

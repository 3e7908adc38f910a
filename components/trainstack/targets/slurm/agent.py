"""What runs on the login node, in our own process or at the far end of ssh. Standard library only, Python 3.9 or later.

Slurm forgets jobs, reuses their ids, and may have no accounting. So each submission also gets an entry in the user's
home, written before `sbatch` is called.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import fcntl
import getpass
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import IO, Any

from trainstack_trainer.node import records

REGISTRY_FORMAT = 1
_SILENT = ("Unable to contact slurm", "timed out", "Connection refused", "Problem talking to the database")


class NoAnswer(Exception):
    """Slurm could not be asked."""


def run(words: list[str], script: str = "", secrets: dict[str, str] | None = None, hold: int | None = None) -> Any:
    """Runs a command of Slurm, and returns its exit code, its output and its errors.

    SBATCH_ variables would override the script, so few of them are let through.
    """
    defaults = {f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if f"#SBATCH --{key}=" not in script}
    dropped = ("PULUMI_", "GRPC_", "SBATCH_", "SLURM_", "SQUEUE_", "SACCT_", "SCANCEL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped) or name in defaults}
    kept |= {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SLURM_JWT"))}
    try:
        done = subprocess.run(
            words,
            input=script,
            env=kept | (secrets or {}) | {"SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
            pass_fds=[] if hold is None else [hold],
            check=False,
        )
    except FileNotFoundError:
        raise NoAnswer(f"there is no `{words[0]}` on {socket.gethostname()}") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"`{words[0]}` timed out") from None
    if done.returncode and any(sign in done.stderr for sign in _SILENT):
        raise NoAnswer(done.stderr.strip().splitlines()[-1])
    return done.returncode, done.stdout, done.stderr.strip()


def user() -> str:
    return getpass.getuser()


def _home() -> Path:
    return Path(os.path.expanduser(os.environ.get("TRAINSTACK_HOME") or "~/.trainstack"))


def _registry() -> Path:
    return _home() / "slurm"


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    draft.write_bytes(content)
    draft.replace(path)


def note(key: str, changes: dict[str, Any] | None) -> None:
    """Changes an entry, or with None removes it."""
    path = _registry() / f"{key}.json"
    if changes is None:
        path.unlink(missing_ok=True)
    else:
        _write(path, json.dumps({**(json.loads(path.read_bytes()) if path.exists() else {}), **changes}).encode())


def _queue() -> list[dict[str, str]]:
    code, listing, errors = run(
        ["squeue", "--noheader", "--all", "--states=all", f"--user={user()}", "--format=%i|%T|%r|%j|%k"]
    )
    if code:
        raise NoAnswer(errors)
    keys = ("id", "state", "reason", "name", "comment")
    return [dict(zip(keys, line.split("|", 4))) for line in listing.splitlines() if line.count("|") >= 4]


def _history(entries: list[dict[str, Any]]) -> list[dict[str, str]]:
    since = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(min(entry["time"] for entry in entries) - 60))
    ids = [entry.get("id") for entry in entries]
    chosen = f"--jobs={','.join(map(str, ids))}" if all(ids) else f"--starttime={since}"
    code, listing, errors = run(["sacct", "-nPX", f"--user={user()}", chosen, "--format=JobIDRaw,State,Submit,JobName"])
    if code and "disabled" not in errors:
        raise NoAnswer(errors)
    keys = ("id", "state", "submitted", "name")
    jobs = [dict(zip(keys, line.split("|", 3))) for line in listing.splitlines() if line.count("|") >= 3]
    # A job that the controller lost in a crash stays open in the accounts for good, and cannot be cancelled.
    return [job for job in jobs if job["state"] not in ("PENDING", "RUNNING", "SUSPENDED", "REQUEUED")]


def survey() -> dict[str, Any]:
    """All of the user's jobs, with one `squeue` and at most one `sacct`."""
    entries, newer = [], {}
    for path in sorted(_registry().glob("[!.]*.json")):
        with contextlib.suppress(FileNotFoundError):
            entry = json.loads(path.read_bytes())
            if entry.get("format", REGISTRY_FORMAT) > REGISTRY_FORMAT:
                newer[path.stem] = entry["format"]
            else:
                entries.append(entry)
    queue = _queue()
    for entry in entries:
        entry["job"] = next((job for job in queue if _is_job_of(job, entry)), None)
    missing = [entry for entry in entries if entry["job"] is None]
    for job in _history(missing) if missing else ():
        for entry in missing:
            entry["job"] = job if _is_job_of(job, entry) else entry["job"]
    # After a crash the controller gives out its last ids again, even to the next job of the same run.
    owners = {entry["job"]["id"]: entry for entry in sorted(entries, key=lambda each: each["time"]) if entry["job"]}
    for entry in entries:
        if entry["job"] and owners[entry["job"]["id"]] is not entry:
            entry["job"] = None
        entry["found"] = read_folder(entry["output"], entry["fingerprint"])
        with contextlib.suppress(OSError, ValueError):
            entry["stopped_after"] = int(Path(entry["files"], f"stopped-{entry.get('id')}").read_text())
        if entry["job"] and entry["job"]["state"] == "FAILED":
            entry["last_lines"] = _last_lines(Path(entry["files"], f"slurm-{entry['job']['id']}.log"))
    return {
        "entries": entries,
        "strays": [job for job in queue if job["id"] not in owners and "trainstack" in job["comment"]],
        "newer": newer,
    }


def _is_job_of(job: dict[str, str], entry: dict[str, Any]) -> bool:
    """Whether a listed job is the entry's. Its id alone does not tell, since Slurm reuses ids."""
    if job["name"] != entry["name"]:
        return False
    if entry.get("id"):
        return bool(job["id"] == entry["id"])
    if "comment" in job:
        return bool(job["comment"] == entry["marks"])
    return job["submitted"].isdigit() and int(job["submitted"]) >= int(entry["time"])


def _last_lines(log: Path) -> list[str]:
    """The end of the batch script's log, which is all that there is if the job failed before our launcher started."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2000))
            return file.read().decode(errors="replace").strip().splitlines()[-10:]
    except OSError:
        return []


def read_folder(output: str, fingerprint: str) -> dict[str, Any]:
    """What a run's nodes have left in its output folder. One folder that cannot be read must not fail a survey."""
    try:
        found = [dataclasses.asdict(record) for record in records.read_records(output, fingerprint)]
        return {"records": found, "metrics": records.latest_metrics(output, fingerprint)}
    except OSError as error:
        return {"error": str(error)}


def submit(key: str, entry: dict[str, Any], files: dict[str, str], archive: str, secrets: dict[str, str]) -> Any:
    """Writes a job's files and its entry, and calls `sbatch`.

    `sbatch` inherits the run's lock. So the next `up` waits for one that has outlived a killed `up`, and then finds its
    job.
    """
    folder = Path(entry["files"])
    _registry().mkdir(parents=True, exist_ok=True)
    with (_registry() / f".{entry['run']}.lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Some shared file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        known = _queue() if any(_registry().glob(f"{entry['run']}-*.json")) else []
        if any(job["name"] == entry["name"] and job["state"] in ("PENDING", "RUNNING", "CONFIGURING") for job in known):
            return 0, "", ""
        for name, content in files.items():
            _write(folder / name, base64.b64decode(content))
        Path(entry["output"], ".trainstack-output").touch()
        if archive:
            link_archive(archive, str(folder))
        note(key, {**entry, "time": time.time(), "id": None, "withdrawn": False})
        given = {"job-name": entry["name"], "chdir": folder, "output": _log(folder), "comment": entry["marks"]}
        words = ["sbatch", "--parsable", *(f"--{name}={value}" for name, value in given.items()), *entry["flags"]]
        places = {"TRAINSTACK_FILES": str(folder), "TRAINSTACK_OUTPUT": entry["output"]}
        code, printed, errors = run(words, (folder / "job.sbatch").read_text(), secrets | places, lock.fileno())
        note(key, None if code else {"id": printed.split()[-1].partition(";")[0]})
        return code, printed, errors


def _log(folder: Path) -> str:
    """The pattern for the script's log. Slurm expands `%` in the folder's part too, unless that holds a backslash."""
    special = "\\" if "\\" in str(folder) else "%"
    return f"{str(folder).replace(special, special * 2)}/slurm-%j.log"


def link_archive(archive: str, folder: str) -> None:
    """Gives a job its own link to its archive, since the stack may replace the snapshot while the job waits."""
    own = Path(folder, "code.tar.gz")
    if own.exists():
        return
    own.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(archive, own)
    except OSError:
        with open(archive, "rb") as stream:
            store(str(own), stream)


def store(path: str, stream: IO[bytes], size: int | None = None) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    draft = Path(f"{path}.{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            shutil.copyfileobj(stream, file)
        if size not in (None, draft.stat().st_size):
            raise OSError(f"{path} arrived incomplete")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: str, text: str | None) -> None:
    """Writes a file, or with None removes it."""
    if text is None:
        Path(path).unlink(missing_ok=True)
    else:
        _write(Path(path), text.encode())


def read(path: str, start: int) -> str | None:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return base64.b64encode(file.read(4 << 20)).decode()
    except FileNotFoundError:
        return None


def read_journal(stack: str, name: str | None) -> list[str]:
    return [path.read_text(errors="replace") for path in (_home() / "journal" / stack).glob(f"{name or '*'}/*.json")]


def write_journal(stack: str, name: str, key: str, text: str) -> None:
    folder = _home() / "journal" / stack
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(folder / name / f"{key}.json", text.encode())

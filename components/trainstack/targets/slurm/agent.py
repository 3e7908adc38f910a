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
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainstack_trainer.node import records

REGISTRY_FORMAT = 1
STOP_FILE_VARIABLE = "TRAINSTACK_STOP_FILE"
_STOP_MARGIN_SECONDS = 5
_LIVE_STATES = ("PENDING", "RUNNING", "CONFIGURING")
_FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")
"""NODE_FAIL and PREEMPTED are not among them, since an accounting that lags may yet show a requeue."""
_SILENT = ("Unable to contact slurm", "timed out", "Connection refused", "Problem talking to the database")


class NoAnswer(Exception):
    """Slurm could not be asked."""


def run(words: list[str], script: str = "", secrets: dict[str, str] | None = None, hold: int | None = None) -> Any:
    """Runs a command of Slurm, and returns its exit code, its output and its errors.

    SBATCH_ variables would override the script, so few of them are let through.
    """
    defaults = {f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if f"#SBATCH --{key}=" not in script}
    dropped = ("PULUMI_", "GRPC_", "SBATCH_", "SLURM_", "SQUEUE_", "SACCT_", "SCANCEL_", "SRUN_")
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


def usual_options() -> dict[str, str]:
    """The options that a plain `sbatch` of this user takes from the environment, as far as our jobs do too."""
    found = {key: os.environ.get(f"SBATCH_{key.upper()}") for key in ("account", "partition", "qos")}
    found["clusters"] = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return {key: value for key, value in found.items() if value}


def on(cluster: str | None) -> list[str]:
    """The option that sends a command to a cluster. Without one it goes to the login node's own."""
    return [f"--clusters={cluster}"] if cluster else []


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
        _end_path(key).unlink(missing_ok=True)
        return
    with contextlib.suppress(FileNotFoundError):
        _write(path, json.dumps({**json.loads(path.read_bytes()), **changes}).encode())


def _end_path(key: str) -> Path:
    """Where the final state of an entry's job is kept. It is apart from the entry, since any look may write it."""
    return _registry() / f".{key}.end"


def _queue(cluster: str) -> list[dict[str, str]]:
    words = ["squeue", *on(cluster), "--noheader", "--all", "--states=all", f"--user={user()}"]
    code, listing, errors = run([*words, "--format=%i|%T|%r|%j|%k"])
    if code:
        raise NoAnswer(errors)
    keys = ("id", "state", "reason", "name", "comment")
    return [
        dict(zip(keys, line.split("|", 4)), cluster=cluster) for line in listing.splitlines() if line.count("|") >= 4
    ]


def _history(cluster: str, entries: list[dict[str, Any]]) -> list[dict[str, str]]:
    since = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(min(entry["time"] for entry in entries) - 60))
    ids = [entry.get("id") for entry in entries]
    chosen = f"--jobs={','.join(map(str, ids))}" if all(ids) else f"--starttime={since}"
    words = ["sacct", *on(cluster), "-nPX", f"--user={user()}", chosen]
    code, listing, errors = run([*words, "--format=JobIDRaw,State,Submit,JobName"])
    if code and "disabled" not in errors:
        raise NoAnswer(errors.rpartition("\n")[2])
    keys = ("id", "state", "submitted", "name")
    jobs = [dict(zip(keys, line.split("|", 3))) for line in listing.splitlines() if line.count("|") >= 3]
    # A job that the controller lost in a crash stays open in the accounts for good, and cannot be cancelled.
    return [job for job in jobs if job["state"] not in ("PENDING", "RUNNING", "SUSPENDED", "REQUEUED")]


def survey(ask: bool, known: dict[str, str]) -> dict[str, Any]:
    """All of the user's entries, with what their files say, and with `ask` their jobs as Slurm lists them.

    An entry whose stamp is still the one in `known` is only named. Asking takes one `squeue` for each cluster.
    """
    entries, unchanged, newer = [], [], {}
    for path in sorted(_registry().glob("[!.]*.json")):
        with contextlib.suppress(FileNotFoundError):
            facts = path.stat()
            if (stamp := f"{facts.st_ino}-{facts.st_mtime_ns}") == known.get(path.stem):
                unchanged.append(path.stem)
            elif (entry := json.loads(path.read_bytes())).get("format", REGISTRY_FORMAT) > REGISTRY_FORMAT:
                newer[path.stem] = entry["format"]
            elif "marks" in entry:  # An earlier release could leave an entry with nothing but an id.
                entries.append({**entry, "key": path.stem, "stamp": stamp, "job": None})
    strays = _find_jobs(entries) if ask else []
    for entry in entries:
        _read_files(entry)
    return {"entries": entries, "unchanged": unchanged, "strays": strays, "newer": newer}


def _find_jobs(entries: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Gives each entry its job. Returns the jobs of ours that have no entry."""
    listed = []
    for cluster in sorted({"", *(entry.get("cluster", "") for entry in entries)}):
        own = [entry for entry in entries if entry.get("cluster", "") == cluster]
        for entry in own:
            entry["job"] = _kept_end(entry)
        if cluster and all(entry["job"] for entry in own):
            continue
        try:
            queue = _queue(cluster)
        except NoAnswer as error:
            if not cluster:
                raise
            for entry in own:  # The user's stacks on other clusters go on.
                entry["no_controller"] = f"cluster {cluster}: {error}"
            continue
        listed += queue
        for entry in own:
            entry["job"] = next((job for job in queue if _is_job_of(job, entry)), entry["job"])
        if missing := [entry for entry in own if entry["job"] is None]:
            _ask_accounting(cluster, missing)
    # After a crash the controller gives out its last ids again, even to the next job of the same run.
    matched = sorted((entry for entry in entries if entry["job"]), key=lambda entry: entry["time"])
    owners = {(entry["job"]["id"], entry["name"]): entry for entry in matched}
    for entry in matched:
        if owners[entry["job"]["id"], entry["name"]] is not entry:
            entry["job"] = None
    ours = {(job["id"], job["name"]): job for job in listed if "trainstack" in job["comment"]}
    return [job for key, job in ours.items() if key not in owners]


def _kept_end(entry: dict[str, Any]) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError):
        kept = json.loads(_end_path(entry["key"]).read_bytes())
        if (kept["format"], kept["time"]) == (REGISTRY_FORMAT, entry["time"]):
            return dict(kept["job"])
    return None


def _ask_accounting(cluster: str, entries: list[dict[str, Any]]) -> None:
    """For jobs that the controller has forgotten. A final state is kept, so that it is asked for only once."""
    try:
        history = _history(cluster, entries)
    except NoAnswer as error:
        for entry in entries:
            entry["no_accounting"] = str(error)
        return
    for entry in entries:
        job = entry["job"] = next((job for job in reversed(history) if _is_job_of(job, entry)), None)
        if job and job["state"].startswith(_FINAL_STATES):
            kept = {"format": REGISTRY_FORMAT, "time": entry["time"], "job": job}
            with contextlib.suppress(OSError):
                _write(_end_path(entry["key"]), json.dumps(kept).encode())


def _read_files(entry: dict[str, Any]) -> None:
    """The script's notes are read before the output folder, which is complete by the time that they are written."""
    job = entry["job"] or {"id": entry.get("id"), "state": ""}
    for key, name in (("exit_code", "ended"), ("stopped_after", "stopped")):
        with contextlib.suppress(OSError, ValueError):
            entry[key] = int(Path(entry["files"], f"{name}-{job['id']}").read_text())
    entry["found"] = read_folder(entry["output"], entry["fingerprint"])
    if job["state"] == "FAILED" or entry.get("exit_code"):
        entry["last_lines"] = _last_lines(Path(entry["files"], f"slurm-{job['id']}.log"))


def _is_job_of(job: dict[str, str], entry: dict[str, Any]) -> bool:
    """Whether a listed job is the entry's. Its id alone does not tell, since Slurm reuses ids."""
    if job["name"] != entry["name"]:
        return False
    if entry.get("id"):
        return bool(job["id"] == entry["id"])
    if "comment" in job:  # A site's plugin may have replaced it. Only one job of a name is ever live.
        return entry["marks"] in job["comment"] if "trainstack" in job["comment"] else job["state"] in _LIVE_STATES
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


@contextlib.contextmanager
def _submitting(name: str) -> Iterator[int]:
    """Holds a run's lock, and gives its descriptor."""
    _registry().mkdir(parents=True, exist_ok=True)
    with (_registry() / f".{name}.lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Some shared file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def await_submission(name: str) -> None:
    with _submitting(name):
        pass


def submit(
    key: str, entry: dict[str, Any], files: dict[str, str], archive: str, secrets: dict[str, str], seen: list[str]
) -> Any:
    """Writes a job's entry and its files, and calls `sbatch`.

    `sbatch` inherits the run's lock. So the next `up` waits for one that has outlived a killed `up`, and then finds its
    job. `seen` has the keys of the run's entries whose jobs the caller knows.
    """
    folder, path = Path(entry["files"]), _registry() / f"{key}.json"
    with _submitting(entry["run"]) as lock:
        has_unseen = any(each.stem not in seen for each in _registry().glob(f"{entry['run']}-*.json"))
        live = [job for job in (_queue(entry["cluster"]) if has_unseen else ()) if job["state"] in _LIVE_STATES]
        if any(job["name"] == entry["name"] and not (folder / f"ended-{job['id']}").exists() for job in live):
            return 0, "", ""
        entry = {**entry, "time": time.time(), "id": None, "withdrawn": False}
        _write(path, json.dumps(entry).encode())
        try:
            _write_files(entry, files, archive)
        except OSError:
            note(key, None)
            raise
        comment = f"{entry['comment']} {entry['marks']}".lstrip()
        given = {"job-name": entry["name"], "chdir": folder, "output": _log(folder), "comment": comment}
        words = ["sbatch", "--parsable", *(f"--{name}={value}" for name, value in given.items())]
        words += [*on(entry["cluster"]), *entry["flags"]]
        places = {"TRAINSTACK_FILES": str(folder), "TRAINSTACK_OUTPUT": entry["output"]}
        code, printed, errors = run(words, (folder / "job.sbatch").read_text(), secrets | places, lock)
        if code:
            note(key, None)
        else:
            number, _, chosen = printed.split()[-1].partition(";")
            entry |= {"id": number, "cluster": entry["cluster"] and (chosen or entry["cluster"])}
            _write(path, json.dumps(entry).encode())
        return code, printed, errors


def _write_files(entry: dict[str, Any], files: dict[str, str], archive: str) -> None:
    folder = Path(entry["files"])
    for stale in (*folder.glob("ended-*"), *folder.glob("stop-*")):  # The new job may get an old one's id.
        stale.unlink(missing_ok=True)
    for name, content in files.items():
        _write(folder / name, base64.b64decode(content))
    Path(entry["output"], ".trainstack-output").touch()
    if archive:
        link_archive(archive, str(folder))


def cancel(key: str, number: str, is_running: bool) -> None:
    """Stops an entry's job. It is called again until the job has ended.

    `scancel` would leave the workers only the site's KillWait to save. So a launcher that watches its stop file is
    asked first, and the script cancels the job itself. `scancel` follows if the workers' grace passes in vain.
    """
    path = _registry() / f"{key}.json"
    entry = json.loads(path.read_bytes()) if path.exists() else {}
    asked_at = entry.get("stop_asked_at") or time.time()
    note(key, {"withdrawn": True, "id": number, "stop_asked_at": asked_at})
    if is_running and "grace" in entry and time.time() < asked_at + entry["grace"] + _STOP_MARGIN_SECONDS:
        with contextlib.suppress(OSError):
            if any(each.state == "running" for each in records.read_records(entry["output"], entry["fingerprint"])):
                Path(entry["files"], f"stop-{number}").write_text("cancel")
                return
    run(["scancel", *on(entry.get("cluster")), number])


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

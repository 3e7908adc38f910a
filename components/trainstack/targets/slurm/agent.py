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
import grp
import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from trainstack_trainer.node import owner, records, stored_metrics

REGISTRY_FORMAT = 1
STOP_FILE_VARIABLE = "TRAINSTACK_STOP_FILE"
QUEUE_IS_FULL = "sleeping and retrying"
"""What `sbatch` says when the cluster has as many jobs as it can hold."""
_STOP_MARGIN_SECONDS = 5
_IDS_IN_A_COMMAND = 1000
_MOST_UPDATES_TRIED = 5
_LIVE_STATES = ("PENDING", "RUNNING", "CONFIGURING")
_FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")
"""NODE_FAIL and PREEMPTED are not among them, since an accounting that lags may yet show a requeue."""
_LANE = re.compile(r"\.\d+of\d+$")
_SEPARATOR = "\x1f"
_SILENT = ("Unable to contact slurm", "timed out", "Connection refused", "Problem talking to the database")


class NoAnswer(Exception):
    """Slurm could not be asked."""


def run(words: list[str], script: str = "", secrets: dict[str, str] | None = None, hold: int | None = None) -> Any:
    """Runs a command of Slurm, and returns its exit code, its output and its errors.

    SBATCH_ variables would override the script, so few of them are let through.
    """
    defaults = {f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if f"#SBATCH --{key}=" not in script}
    dropped = ("PULUMI_", "GRPC_", "SBATCH_", "SLURM_", "SQUEUE_", "SACCT_", "SCANCEL_", "SRUN_")
    let_through = ("SLURM_CONF", "SLURM_JWT")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped) or name in defaults or name.startswith(let_through)
    }
    try:
        process = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=kept | (secrets or {}) | {"SLURM_TIME_FORMAT": "%s"},
            pass_fds=[] if hold is None else [hold],
        )
    except FileNotFoundError:
        raise NoAnswer(f"there is no `{words[0]}` on {socket.gethostname()}") from None
    with process:
        printed, errors = (each.decode(errors="replace") for each in _communicate(process, words[0], script.encode()))
    if process.returncode and any(sign in errors for sign in _SILENT):
        raise NoAnswer(errors.strip().splitlines()[-1])
    return process.returncode, printed, errors.strip()


def _communicate(process: subprocess.Popen[bytes], command: str, given: bytes | None) -> tuple[bytes, bytes]:
    """An `sbatch` that finds the cluster full would try again for two minutes, so it is ended."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        try:
            return process.communicate(given, timeout=0.25)
        except subprocess.TimeoutExpired as waiting:
            given = None
            if QUEUE_IS_FULL.encode() in (waiting.stderr or b""):
                process.kill()
    process.kill()
    raise NoAnswer(f"`{command}` timed out")


def run_each(commands: list[list[str]]) -> list[str]:
    """Runs commands in their order, and returns the errors of those that fail."""
    return [errors for code, _, errors in map(run, commands) if code]


def user() -> str:
    return getpass.getuser()


def people(users: list[str], groups: list[str]) -> dict[str, Any]:
    """Which of these users this machine does not know, and the users of those groups that it knows."""
    unknown, found = [], {}
    for name in users:
        try:
            pwd.getpwnam(name)
        except KeyError:
            unknown.append(name)
    everyone = pwd.getpwall() if groups else []
    for name in groups:
        with contextlib.suppress(KeyError):
            group = grp.getgrnam(name)
            found[name] = [*group.gr_mem, *(each.pw_name for each in everyone if each.pw_gid == group.gr_gid)]
    return {"unknown": unknown, "groups": found}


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
    folder, name = os.path.split(path)
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    with open(draft, "wb") as file:
        file.write(content)
    os.replace(draft, path)


def note(key: str, changes: dict[str, Any] | None) -> dict[str, Any] | None:
    """Changes an entry and returns it as a survey would, or with None removes it."""
    path = _registry() / f"{key}.json"
    if changes is None:
        path.unlink(missing_ok=True)
        _end_path(key).unlink(missing_ok=True)
        return None
    with contextlib.suppress(FileNotFoundError):
        _write(path, json.dumps({**json.loads(path.read_bytes()), **changes}).encode())
    return _surveyed(key)


def release(commands: list[list[str]], notes: dict[str, dict[str, Any]]) -> None:
    """Changes what jobs depend on. One that Slurm will not change is given up by it, and submitted by the next `up`."""
    refused = {word for command in commands if run(command)[0] for word in command}
    for key, changes in notes.items():
        with contextlib.suppress(FileNotFoundError):
            entry = json.loads((path := _registry() / f"{key}.json").read_bytes())
            if f"JobId={entry.get('id')}" in refused:
                for number, old in enumerate(entry["after"]):
                    changes["after"][number]["id"] = old["id"]
            _write(path, json.dumps({**entry, **changes}).encode())


def _surveyed(key: str) -> dict[str, Any] | None:
    return next(iter(survey(ask=False, known={}, keys=[key])["entries"]), None)


def _end_path(key: str) -> Path:
    """Where the final state of an entry's job is kept. It is apart from the entry, since any look may write it."""
    return _registry() / f".{key}.end"


def _queue(cluster: str, number: str | None = None) -> list[dict[str, str]]:
    """The user's jobs, or the one with this id. The controller looks up a single id without listing the others."""
    words = ["squeue", *on(cluster), "--noheader", "--all", "--states=all", f"--user={user()}"]
    chosen = [f"--jobs={number}"] if number else []
    code, listing, errors = run([*words, *chosen, f"--format=%i|%T|%r|%j|%k{_SEPARATOR}%E{_SEPARATOR}%Z"])
    if code and "Invalid job id" not in errors:
        raise NoAnswer(errors)
    jobs = []
    for line in _lines(listing):
        fields, _, rest = line.partition(_SEPARATOR)
        dependency, _, folder = rest.partition(_SEPARATOR)
        if fields.count("|") >= 4:
            job = dict(zip(("id", "state", "reason", "name", "comment"), fields.split("|", 4)))
            jobs.append(_with_own_name(job | {"cluster": cluster, "dependency": dependency}, folder))
    return jobs


def _lines(listing: str) -> list[str]:
    """A listing's text for each job. A folder's name may hold a line break."""
    return re.split(r"\n+(?=\d[^|\n]*\|[A-Z])", listing.strip("\n"))


def _with_own_name(job: dict[str, str], folder: str) -> dict[str, str]:
    """A job of a sweep with a limit is named after its lane. Its folder has the name that it would have otherwise."""
    return job | {"lane": job["name"], "name": os.path.basename(folder)} if _LANE.search(job["name"]) else job


def _history(cluster: str, entries: list[dict[str, Any]]) -> list[dict[str, str]]:
    since = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(min(entry["time"] for entry in entries) - 60))
    ids = [entry.get("id") or "" for entry in entries]
    choices = [f"--jobs={','.join(each)}" for each in _batches(ids)] if all(ids) else [f"--starttime={since}"]
    listing = ""
    for chosen in choices:
        words = ["sacct", *on(cluster), "-nPX", f"--user={user()}", chosen]
        code, printed, errors = run([*words, "--format=JobIDRaw,State,Submit,JobName,WorkDir"])
        if code and "disabled" not in errors:
            raise NoAnswer(errors.rpartition("\n")[2])
        listing += f"{printed}\n"
    keys = ("id", "state", "submitted", "name", "folder")
    rows = [dict(zip(keys, line.split("|", 4))) for line in _lines(listing) if line.count("|") >= 3]
    jobs = [_with_own_name(row, row.pop("folder", "")) for row in rows]
    # A job that the controller lost in a crash stays open in the accounts for good, and cannot be cancelled.
    return [job for job in jobs if job["state"] not in ("PENDING", "RUNNING", "SUSPENDED", "REQUEUED")]


def _batches(ids: list[str]) -> Iterator[list[str]]:
    """The kernel limits the length of a command's arguments."""
    return (ids[start : start + _IDS_IN_A_COMMAND] for start in range(0, len(ids), _IDS_IN_A_COMMAND))


def survey(ask: bool, known: dict[str, str], keys: list[str] | None = None) -> dict[str, Any]:
    """The user's entries, with what their files say, and with `ask` their jobs as Slurm lists them.

    It covers all entries, or those with the given `keys`. An entry whose stamp is still the one in `known` is only
    named. Asking takes one `squeue` for each cluster.
    """
    entries, unchanged, newer, registry = [], [], {}, _registry()
    for path in registry.glob("[!.]*.json") if keys is None else [registry / f"{key}.json" for key in keys]:
        with contextlib.suppress(FileNotFoundError):
            facts = path.stat()
            if (stamp := f"{facts.st_ino}-{facts.st_mtime_ns}") == known.get(path.stem):
                unchanged.append(path.stem)
            elif (entry := json.loads(path.read_bytes())).get("format", REGISTRY_FORMAT) > REGISTRY_FORMAT:
                newer[path.stem] = entry["format"]
            elif "marks" in entry:  # An earlier release could leave an entry with nothing but an id.
                entries.append({**entry, "key": path.stem, "stamp": stamp, "job": None})
    strays = _find_jobs(entries, are_all=keys is None) if ask else []
    for entry in entries:
        _read_files(entry)
    return {"entries": entries, "unchanged": unchanged, "strays": strays, "newer": newer}


def _find_jobs(entries: list[dict[str, Any]], are_all: bool) -> list[dict[str, str]]:
    """Gives each entry its job. If these are all the entries, it returns the jobs of ours that have none."""
    listed = []
    for cluster in sorted({*([""] if are_all else []), *(entry.get("cluster", "") for entry in entries)}):
        own = [entry for entry in entries if entry.get("cluster", "") == cluster]
        for entry in own:
            entry["job"] = _kept_end(entry)
        if cluster and all(entry["job"] for entry in own):
            continue
        try:
            queue = _queue(cluster, None if are_all or len(own) > 1 else own[0].get("id"))
        except NoAnswer as error:
            if not cluster:
                raise
            for entry in own:  # The user's stacks on other clusters go on.
                entry["no_controller"] = f"cluster {cluster}: {error}"
            continue
        listed += queue
        named = _by_name(queue)
        for entry in own:
            entry["job"] = next((job for job in named[entry["name"]] if _is_job_of(job, entry)), entry["job"])
        if missing := [entry for entry in own if entry["job"] is None]:
            _ask_accounting(cluster, missing)
    # After a crash the controller gives out its last ids again, even to the next job of the same run.
    matched = sorted((entry for entry in entries if entry["job"]), key=lambda entry: entry["time"])
    owners = {(entry["job"]["id"], entry["name"]): entry for entry in matched}
    for entry in matched:
        if owners[entry["job"]["id"], entry["name"]] is not entry:
            entry["job"] = None
    ours = {(job["id"], job["name"]): job for job in listed if "trainstack" in job["comment"]}
    return [job for key, job in ours.items() if are_all and key not in owners]


def _by_name(jobs: Iterable[dict[str, str]]) -> defaultdict[str, list[dict[str, str]]]:
    named = defaultdict(list)
    for job in jobs:
        named[job["name"]].append(job)
    return named


def _kept_end(entry: dict[str, Any]) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError):
        kept = json.loads(_end_path(entry["key"]).read_bytes())
        if (kept["format"], kept["time"]) == (REGISTRY_FORMAT, entry["time"]):
            return dict(kept["job"])
    return None


def _ask_accounting(cluster: str, entries: list[dict[str, Any]]) -> None:
    """For jobs that the controller has forgotten. A final state is kept, so that it is asked for only once."""
    try:
        history = _by_name(reversed(_history(cluster, entries)))
    except NoAnswer as error:
        for entry in entries:
            entry["no_accounting"] = str(error)
        return
    for entry in entries:
        job = entry["job"] = next((job for job in history[entry["name"]] if _is_job_of(job, entry)), None)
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
    """Whether a listed job of the entry's name is its job. An id alone would not tell, since Slurm reuses ids."""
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
        folder = dataclasses.asdict(owner.inspect(output, fingerprint))
        return {"records": found, "metrics": stored_metrics.latest_metrics(output, fingerprint), "folder": folder}
    except OSError as error:
        return {"error": str(error)}


def read_run_names(folders: list[str]) -> dict[str, str]:
    """For each of these jobs' folders that still has its manifest, the run's name in its stack."""
    names = {}
    for folder in folders:
        with contextlib.suppress(OSError, ValueError, KeyError):
            names[folder] = json.loads(Path(folder, "manifest.json").read_bytes())["run"]
    return names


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
    number: int,
    entry: dict[str, Any],
    files: dict[str, str],
    runtime: bytes,
    archive: str,
    secrets: dict[str, str],
    seen: list[str],
) -> dict[str, Any]:
    """Writes the entry and the files of a run's submission with this `number`, and calls `sbatch`.

    It returns the new `entry` or sbatch's `errors`, or neither if the run turns out to have a live job.
    `sbatch` inherits the run's lock. So the next `up` waits for one that has outlived a killed `up`, and then finds its
    job. `seen` has the keys of the run's entries whose jobs the caller knows.
    """
    folder, keys = Path(entry["files"]), [f"{entry['name']}-{each}" for each in range(1, number + 1)]
    key, registry = keys[-1], _registry()
    path = registry / f"{key}.json"
    with _submitting(entry["run"]) as lock:
        has_unseen = any((registry / f"{each}.json").exists() for each in set(keys).difference(seen))
        if has_unseen and _live_id(entry):
            return {}
        entry = {**entry, "time": time.time(), "id": None, "withdrawn": False}
        _write(path, json.dumps(entry).encode())
        try:
            _write_files(entry, files, runtime, archive)
        except OSError:
            note(key, None)
            raise
        comment = f"{entry['comment']} {entry['marks']}".lstrip()
        given = {
            "job-name": entry["lane"] or entry["name"],
            "chdir": folder,
            "output": _log(folder),
            "comment": comment,
        }
        words = ["sbatch", "--parsable", *(f"--{name}={value}" for name, value in given.items())]
        words += [*on(entry["cluster"]), *entry["flags"]]
        places = {"TRAINSTACK_FILES": str(folder), "TRAINSTACK_OUTPUT": entry["output"]}
        began = time.monotonic()
        code, printed, errors = run(words, files["job.sbatch"], secrets | places, lock)
        if code:
            # `sbatch` tries again after a second, and may have got through just before it was ended.
            printed = _live_id(entry) if QUEUE_IS_FULL in errors and time.monotonic() - began >= 1 else ""
            if not printed:
                note(key, None)
                return {"errors": errors}
        job_id, _, chosen = printed.split()[-1].partition(";")
        entry |= {"id": job_id, "cluster": entry["cluster"] and (chosen or entry["cluster"])}
        _write(path, json.dumps(entry).encode())
    return {"entry": _surveyed(key)}


def _live_id(entry: dict[str, Any]) -> str:
    """The id of a live job of the entry's version of its run, or nothing."""
    ids = [job["id"] for job in _by_name(_queue(entry["cluster"]))[entry["name"]] if job["state"] in _LIVE_STATES]
    return next((number for number in ids if not Path(entry["files"], f"ended-{number}").exists()), "")


def _write_files(entry: dict[str, Any], files: dict[str, str], runtime: bytes, archive: str) -> None:
    folder = Path(entry["files"])
    folder.mkdir(parents=True, exist_ok=True)
    for stale in os.listdir(folder):
        if stale.startswith(("ended-", "stop-")):  # The new job may get an old one's id.
            (folder / stale).unlink(missing_ok=True)
    _write(folder / "runtime.zip", runtime)
    for name, text in files.items():
        _write(folder / name, text.encode())
    Path(entry["output"], ".trainstack-output").touch()
    if archive:
        link_archive(archive, str(folder))


def cancel(jobs: list[dict[str, str]], are_running: bool) -> None:
    """Stops jobs, each given by its entry's `key`, its `id` and its `cluster`. It is repeated until they have ended.

    Every job gets its stop file before any is cancelled, so one that Slurm starts in the meantime trains nothing.
    `scancel` would leave the workers only the site's KillWait to save. So a launcher that watches its stop file is left
    to obey it, and the script cancels the job itself. `scancel` follows if the workers' grace passes in vain.
    """
    commands = defaultdict(list)
    for job in sorted(jobs, key=lambda job: int(job["id"])):
        is_first, may_be_saving = _ask_to_stop(job["key"], job["id"])
        if not (may_be_saving and are_running):
            # A job that was waiting when it was listed may have started since.
            commands[job["cluster"], may_be_saving and is_first].append(job["id"])
    _note_cancellation()
    for (cluster, only_waiting), ids in commands.items():
        # The newest go first, since a job may be all that holds back a later one.
        scancel(cluster, ids[::-1], only_waiting)


def scancel(cluster: str, ids: list[str], only_waiting: bool = False) -> None:
    """Cancels jobs, and prompts the controller to save the fact within five seconds.

    It does not save its state for a cancellation that no script answers, so a crash minutes later would undo that.
    It does save for an update: for the first at once, and for a second within five seconds.
    """
    for batch in _batches(ids):
        for number in batch[:_MOST_UPDATES_TRIED]:  # A job that has just ended cannot be updated.
            update = ["scontrol", *on(cluster), "update", f"JobId={number}", "Requeue=0"]
            if not run_each([update, update]):
                break
        _note_cancellation()
        run(["scancel", *on(cluster), *(["--state=PENDING"] if only_waiting else []), *batch])


def _note_cancellation() -> None:
    with contextlib.suppress(OSError):
        (_registry() / ".cancelled").touch()


def seconds_since_cancellation() -> float | None:
    """How long ago any of the user's commands last cancelled a job, including a command that was then killed."""
    with contextlib.suppress(OSError):
        return max(0, time.time() - (_registry() / ".cancelled").stat().st_mtime)
    return None


def _ask_to_stop(key: str, number: str) -> tuple[bool, bool]:
    """Returns whether the job is asked for the first time, and whether its workers may be using their time to save."""
    path = _registry() / f"{key}.json"
    try:
        entry = json.loads(path.read_bytes())
    except FileNotFoundError:
        return True, False
    is_first = not entry.get("stop_asked_at")
    entry |= {"withdrawn": True, "id": number, "stop_asked_at": entry.get("stop_asked_at") or time.time()}
    _write(path, json.dumps(entry).encode())
    if "grace" in entry and time.time() < entry["stop_asked_at"] + entry["grace"] + _STOP_MARGIN_SECONDS:
        with contextlib.suppress(OSError):
            Path(entry["files"], f"stop-{number}").write_text("cancel")
            found = records.read_records(entry["output"], entry["fingerprint"])
            return is_first, any(each.state == "running" for each in found)
    return is_first, False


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
            store(str(own), stream, private=not os.fstat(stream.fileno()).st_mode & 0o044)


def store(path: str, stream: IO[bytes], size: int | None = None, private: bool = False) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    draft = Path(f"{path}.{os.urandom(4).hex()}")
    try:
        draft.touch(0o600 if private else 0o666)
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


def read_journals() -> list[str]:
    return [path.read_text(errors="replace") for path in (_home() / "journal").glob("*/*/*.json")]


def write_journal(stack: str, documents: list[list[str]]) -> None:
    folder = _home() / "journal" / stack
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, key, text in documents:
        _write(folder / name / f"{key}.json", text.encode())


def runs_in(parents: list[str], known: Iterable[str]) -> list[tuple[str, dict[str, Any]]]:
    return [(output, record.dump()) for output, record in records.runs_in(parents, set(known))]


def read_stack(stack: str, runs: list[list[str]], parents: list[str]) -> str:
    """All that a list of a stack's runs needs, as compressed JSON. `runs` has its state's folders and fingerprints.

    The controller is asked only if some run may have a job. If it does not answer, the rest is still given.
    """
    journal, open_runs = defaultdict(list), {(output, fingerprint) for output, fingerprint in runs}
    known = {output for output, _ in runs}
    for path in (_home() / "journal" / stack).glob("*/*.json"):
        journal[path.parent.name].append(text := path.read_text(errors="replace"))
        with contextlib.suppress(ValueError, KeyError, TypeError):
            entry = json.loads(text)
            known.add(entry["definition"]["output"])
            if entry["in_stack"]:
                open_runs.add((entry["definition"]["output"], entry["definition"]["fingerprint"]))
    others = runs_in(parents, known)
    open_runs.update((output, record["fingerprint"]) for output, record in others)
    reply: dict[str, Any] = {"journal": journal, "others": others}
    if open_runs:
        try:
            reply["survey"] = survey(True, {})
            open_runs -= {(entry["output"], entry["fingerprint"]) for entry in reply["survey"]["entries"]}
        except NoAnswer as error:
            reply["silent"] = str(error)
    reply["folders"] = [(output, fingerprint, read_folder(output, fingerprint)) for output, fingerprint in open_runs]
    return base64.b64encode(zlib.compress(json.dumps(reply).encode(), 1)).decode()


def delete_journal(stack: str, name: str, key: str) -> None:
    (_home() / "journal" / stack / name / f"{key}.json").unlink(missing_ok=True)

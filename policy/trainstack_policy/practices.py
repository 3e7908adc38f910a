"""The rules that look at one job at a time."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from trainstack.common.names import PLACEHOLDER
from trainstack.common.records import UNKNOWN
from trainstack.common.units import format_duration, parse_duration
from trainstack_policy.rule import DURATION, NAMES, SWITCH, Limits, Rule
from trainstack_policy.survey import Job

_LATER = {UNKNOWN, PLACEHOLDER}  # Values that are checked once known, which is before the job is submitted.
_FLOATING = ["latest", "*-latest", "latest-*", "main", "master", "dev", "devel", "edge", "nightly", "stable"]


def _trains(job: Job) -> bool:
    """Whether the job is a run or holds GPUs. Other workloads, such as a web server, need no queue or time limit."""
    return job.is_run or bool(job.resources.gpus)


def _matches(name: str, patterns: list[str]) -> bool:
    return name in _LATER or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _queue(job: Job, limits: Limits) -> Iterator[str]:
    name, allowed = job.resources.queue, limits.get("allowed_queues", ["*"])
    if _trains(job) and not name:
        yield f"{job.title} is in no queue, so no scheduler holds it to a quota. Give it a `queue`."
    elif name and not _matches(name, allowed):
        yield f"{job.title} is in queue {name}, and allowed_queues is {allowed}. Use one of those as `existing`."


def _time_limit(job: Job, limits: Limits) -> Iterator[str]:
    seconds, longest = job.resources.seconds, limits.get("max_time_limit")
    if _trains(job) and not seconds:
        yield f"{job.title} has no time limit. Give it a `time_limit`{f' of at most {longest}' if longest else ''}."
    elif seconds and longest and seconds > parse_duration(longest):
        yield f"{job.title} has a time limit of {format_duration(seconds)}, and max_time_limit is {longest}. Lower it."


def _priority(job: Job, limits: Limits) -> Iterator[str]:
    priority, limit = job.resources.priority, limits.get("max_priority", 1000)
    classes = limits.get("allowed_classes", [] if "max_priority" in limits else ["*"])
    if isinstance(priority, int) and priority > limit:
        yield f"{job.title} has priority {priority}, and max_priority is {limit}. Lower its `priority`."
    elif isinstance(priority, str) and not _matches(priority, classes):
        cause = f"{job.title} has the priority class {priority}, whose value cannot be seen from here"
        yield f"{cause}, and allowed_classes is {classes}. Use one of those, or a number up to {limit}."


def _parts(image: str) -> tuple[str, str, str]:
    """Splits an image reference into its repository, with the registry spelt out, its tag and its digest."""
    name, _, digest = image.removeprefix("docker://").partition("@")
    found = re.fullmatch(r"(.*?)(?::([^/:]*))?", name, re.DOTALL)
    repository, tag = (found[1], found[2] or "") if found else (name, "")
    first, slash, _ = repository.partition("/")
    if not slash or not ("." in first or ":" in first or first == "localhost"):
        repository = f"docker.io/{'' if slash else 'library/'}{repository}"
    return repository, tag, digest


def _is_under(repository: str, registry: str) -> bool:
    """Whether the repository is under a registry pattern. Segments are matched singly, so `*` never crosses a slash."""
    have, want = repository.split("/"), registry.rstrip("/").split("/")
    return len(want) <= len(have) and all(map(fnmatchcase, have, want))


def _images(job: Job, limits: Limits) -> Iterator[str]:
    registries = limits.get("registries", ["*"])
    for image in sorted(set(job.resources.images) - _LATER):
        (repository, tag, digest), uses = _parts(image), f"{job.title} uses the image {image}"
        if not any(_is_under(repository, registry) for registry in registries):
            yield f"{uses}, and registries is {registries}. Use an image from one of those."
        elif not digest and limits.get("require_digest"):
            yield f"{uses}, and require_digest is on. Add its @sha256: digest."
        elif not digest and _matches(tag or "latest", limits.get("floating_tags", _FLOATING)):
            yield f"{uses}, whose tag `{tag or 'latest'}` floats. Name a version or a digest."


def _secrets(job: Job, limits: Limits) -> Iterator[str]:
    for place in job.resources.exposed:
        if not _matches(place, limits.get("ignore", [])):
            yield f"{job.title} seems to have a secret in the clear in {place}. Move it to `secrets`, and renew it."


def _output(job: Job, limits: Limits) -> Iterator[str]:
    if not job.resources.durable:
        yield f"{job.title} would keep its checkpoints on a container's own disk. Put `output` on a mounted storage."


RULES = [
    Rule("queue-required", "Runs go through a queue.", "advisory", {"allowed_queues": NAMES}, _queue),
    Rule(
        "time-limit-required",
        "Runs have a time limit.",
        "advisory",
        {"max_time_limit": DURATION},
        _time_limit,
    ),
    Rule(
        "max-priority",
        "Limits a run's priority.",
        "mandatory",
        {"max_priority": {"type": "integer"}, "allowed_classes": NAMES},
        _priority,
    ),
    Rule(
        "allowed-images",
        "Images come from known registries, and their tags do not float.",
        "mandatory",
        {"registries": NAMES, "floating_tags": NAMES, "require_digest": SWITCH},
        _images,
    ),
    Rule(
        "no-plaintext-secrets", "Tokens and passwords are passed as secrets.", "mandatory", {"ignore": NAMES}, _secrets
    ),
    Rule("durable-output", "Checkpoints outlive their container.", "advisory", {}, _output),
]

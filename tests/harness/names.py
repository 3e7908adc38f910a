"""The names that format 1 gives to things. They are written out here because a change in the product's rules would
replace users' runs, so the tests must not follow it."""

import hashlib
import json


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def queue_names(owner):
    """The scheduler's names for the queues `q` and `r` of the `project` fixture."""
    return [f"test-{key}-{digest([owner, 'my-project', 'test', key])[:8]}" for key in "qr"]


def namespace_suffix(namespace):
    """What ends the stack's label on Kubernetes."""
    return f"-{digest(namespace)[:6]}"

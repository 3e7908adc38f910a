"""What a cluster's events say about why a job's pods do not start. An event lasts for about an hour."""

import contextlib
from collections.abc import Sequence

from trainstack.targets.kubernetes.api import Api, Forbidden, path_of
from trainstack.targets.kubernetes.names import Object

_LASTING_MOUNT_TROUBLE = ('" not found', "non-existent", "hostPath type check failed", "access denied", "No such file")
"""A kubelet has many other complaints on a node that is new or busy, and mounts the volume a little later."""


def about(api: Api, namespace: str, **involved: str) -> list[Object]:
    """The events of the object with that `uid` or `name`, oldest first. There are none for who may not read them."""
    selector = ",".join(f"involvedObject.{key}={value}" for key, value in involved.items())
    with contextlib.suppress(Forbidden):
        return sorted(api.items(path_of("v1", "events", namespace), fieldSelector=selector), key=time_of)
    return []


def time_of(event: Object) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or "")


def latest(events: Sequence[Object], **wanted: str) -> Object:
    """The last of the events with that `type` or `reason`. It is empty if there is none."""
    return next((each for each in reversed(events) if wanted.items() <= each.items()), {})


def pod_obstacle(pod: Object, events: Sequence[Object]) -> tuple[str, bool] | None:
    """What holds up a pod that has its node, and whether waiting is unlikely to help.

    A warning stays when its cause has passed. The kubelet pulls an image only once the volumes and the network are
    there, so a warning about those is then out of date.
    """
    reasons = [each.get("reason") for each in events]
    if reasons.count("Pulling") > reasons.count("Pulled"):
        return str(latest(events, reason="Pulling")["message"]).replace("Pulling", "pulling", 1), False
    ready = {each["type"] for each in pod["status"].get("conditions", []) if each["status"] == "True"}
    if "Pulled" in reasons or "PodReadyToStartContainers" in ready:
        return None
    message = latest(events, type="Warning").get("message", "")
    if "Volume" not in message and "sandbox" not in message:
        return None
    return message, "MountVolume" in message and any(words in message for words in _LASTING_MOUNT_TROUBLE)


def is_lasting_refusal(message: str) -> bool:
    """Whether the API server will go on refusing to create a pod. A quota that is only used up frees itself."""
    is_refusal = any(words in message for words in ("is forbidden", "is invalid", "denied the request"))
    return is_refusal and "exceeded quota" not in message and "status unknown for quota" not in message

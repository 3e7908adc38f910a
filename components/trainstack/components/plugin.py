"""Resources that our own provider plugin serves."""

from collections.abc import Mapping
from typing import Any

import pulumi

from trainstack.common.formats import STATE_FORMAT
from trainstack.common.names import resource_name


class PluginResource(pulumi.CustomResource):
    _outputs: tuple[str, ...] = ()

    def __init__(self, token: str, key: str, inputs: Mapping[str, Any], opts: pulumi.ResourceOptions) -> None:
        properties = {"format": STATE_FORMAT, **dict.fromkeys(self._outputs), **inputs}
        super().__init__(f"trainstack:{token}", resource_name(key), properties, opts)


class Watcher(PluginResource):
    """A resource that reports on a run."""

    _outputs = ("handle", "status", "objects")
    handle: pulumi.Output[dict[str, Any]]
    status: pulumi.Output[dict[str, Any]]
    objects: pulumi.Output[str]
    """Where other resources submit the job: what they are to send, as JSON."""


class Waiter(PluginResource):
    _outputs = ("statuses",)
    statuses: pulumi.Output[dict[str, Any]]
    """By the runs' ids."""


class Carrier(PluginResource):
    """A resource that packs files for jobs. Where it does not store them itself, it hands them on as base64."""

    _outputs = ("address", "content")
    address: pulumi.Output[str]
    content: pulumi.Output[str]

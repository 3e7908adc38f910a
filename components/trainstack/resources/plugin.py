"""Resources that our own provider plugin serves."""

import re
from collections.abc import Mapping
from typing import Any

import pulumi

from trainstack.formats import STATE_FORMAT


def resource_name(key: str) -> str:
    """Any text, made safe as the last part of a URN."""
    return re.sub(r"[%\x00-\x1f]|:(?=:|$)|^:", lambda found: f"%{ord(found[0]):02X}", key)


class PluginResource(pulumi.CustomResource):
    def __init__(self, token: str, key: str, inputs: Mapping[str, Any], opts: pulumi.ResourceOptions) -> None:
        super().__init__(f"trainstack:{token}", resource_name(key), {"format": STATE_FORMAT, **inputs}, opts)


class Watcher(PluginResource):
    """A resource that reports on a run: its job, or the wait for it."""

    handle: pulumi.Output[dict[str, Any]]
    status: pulumi.Output[dict[str, Any]]

    def __init__(self, token: str, key: str, inputs: Mapping[str, Any], opts: pulumi.ResourceOptions) -> None:
        super().__init__(token, key, {"handle": None, "status": None, **inputs}, opts)

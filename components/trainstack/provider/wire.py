"""Properties as they travel between Pulumi's engine and a plugin."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import struct_pb2

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
_SIGNATURE, _SECRET = "4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270"

Properties = dict[str, Any]


@dataclass(frozen=True)
class Secret:
    value: Any = field(repr=False)


def decode(value: Any) -> Any:
    """Numbers travel as floats, so whole ones become integers again."""
    if isinstance(value, struct_pb2.Struct):
        fields = {key: decode(value[key]) for key in sorted(value.keys())}
        return Secret(fields.get("value")) if fields.get(_SIGNATURE) == _SECRET else fields
    if isinstance(value, struct_pb2.ListValue):
        return [decode(item) for item in value.items()]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def encode(properties: Mapping[str, Any]) -> struct_pb2.Struct:
    struct = struct_pb2.Struct()
    struct.update(_wrap(properties))
    return struct


def reveal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: reveal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [reveal(item) for item in value]
    return reveal(value.value) if isinstance(value, Secret) else value


def _wrap(value: Any) -> Any:
    if isinstance(value, Secret):
        return {_SIGNATURE: _SECRET, "value": _wrap(value.value)}
    if isinstance(value, Mapping):
        return {key: _wrap(item) for key, item in value.items()}
    return [_wrap(item) for item in value] if isinstance(value, list | tuple) else value

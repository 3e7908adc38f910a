"""Converts between documents and the protobuf structs in which Pulumi's engine sends properties to a plugin."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import struct_pb2

from trainstack.common.records import Secret

# Pulumi marks a secret as a mapping with this key and this value.
_SIGNATURE, _SECRET = "4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270"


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


def _wrap(value: Any) -> Any:
    if isinstance(value, Secret):
        return {_SIGNATURE: _SECRET, "value": _wrap(value.value)}
    if isinstance(value, Mapping):
        return {key: _wrap(item) for key, item in value.items()}
    return [_wrap(item) for item in value] if isinstance(value, list | tuple) else value

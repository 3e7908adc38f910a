"""Reads another tool's YAML config, so that its content can be checked, fingerprinted and sent with the job."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from trainstack.common.errors import TrainstackError
from trainstack.common.limits import MAX_TEXT_BYTES
from trainstack.common.yaml_file import read_yaml


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, which nanotron and Accelerate use, except that dates stay text and `1e-4` is a number."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":timestamp", ":merge", ":value"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"), [*"-+.0123456789"]
)


def read_config_file(path: Path) -> dict[str, Any]:
    """The file as JSON values, with its anchors written out."""
    file = read_yaml(path, _scalar)
    if file.ignored:
        raise TrainstackError(file.ignored[0])
    document = file.content
    if not isinstance(document, dict) or not document:
        raise TrainstackError(f"{path} must hold keys with values. Check that it is the config file.")
    plain: dict[str, Any] = json.loads(_as_json(document))
    return plain


def _scalar(event: yaml.ScalarEvent) -> Any:
    loader: Any = _Loader("")
    tag = event.tag or loader.resolve(yaml.ScalarNode, event.value, event.implicit)
    try:
        return loader.construct_object(yaml.ScalarNode(tag, event.value))
    except (ValueError, LookupError):
        raise ValueError("this is not the number or switch that it seems to be. Put it in quotes.") from None


def _as_json(document: dict[Any, Any]) -> str:
    text = ""
    try:
        # Encode piece by piece and stop at the limit, because many aliases of one long text can be huge.
        for piece in json.JSONEncoder(allow_nan=False).iterencode(document):
            text += piece
            if len(text) > MAX_TEXT_BYTES:
                raise TrainstackError(f"it holds more than the {MAX_TEXT_BYTES} bytes that a job takes. Shorten it.")
    except (TypeError, ValueError) as error:
        raise TrainstackError(f"it cannot be sent ({error}). Use text, finite numbers, lists and mappings.") from None
    return text

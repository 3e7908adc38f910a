"""Finds the DeepSpeed config that an Accelerate config names, which Accelerate opens from the working directory."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainstack.common.errors import TrainstackError
from trainstack.common.limits import MAX_TEXT_BYTES
from trainstack_trainer.node.accelerate import distributed_type


def named_file(accelerate_config: Mapping[str, Any]) -> str | None:
    """The relative path that it gives as `deepspeed_config_file`. An absolute one is expected on the nodes."""
    section = accelerate_config.get("deepspeed_config")
    if distributed_type(accelerate_config) != "DEEPSPEED" or not isinstance(section, dict):
        return None
    written = section.get("deepspeed_config_file")
    return written if isinstance(written, str) and written not in ("", "none") and not os.path.isabs(written) else None


def read(written: str, folders: Iterable[Path]) -> dict[str, Any]:
    """The file's content, from the first of the folders that has it."""
    places = list(dict.fromkeys(os.path.normpath(folder / written) for folder in folders))
    path = next((Path(each) for each in places if os.path.isfile(each)), None)
    if path is None:
        raise TrainstackError(f"its `deepspeed_config_file` is not at {' or '.join(places)}. Mend the path.")
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError("it is too large")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no keys")
    except (OSError, ValueError) as error:
        raise TrainstackError(f"its `deepspeed_config_file` {path} cannot be read as JSON: {error}. Mend it.") from None
    return content

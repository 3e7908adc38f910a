"""The limits file's own text. Pulumi reads it after it starts the pack, and explains a fault poorly or not at all."""

import codecs
import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainstack.common.errors import Problem
from trainstack_policy.limits import problems
from trainstack_policy.rule import Rule


def on_the_command_line() -> bytes:
    """The file that our engine was given, as far as Linux shows it. A pipe is left to the engine."""
    with contextlib.suppress(OSError, ValueError):
        process = Path("/proc/self")
        for _ in range(3):  # A script or a language host may stand between us.
            process = Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
            words = (process / "cmdline").read_bytes()
            if len(re.findall(rb"\0--policy-pack[=\0]", words)) == 1:
                (name,) = re.findall(rb"\0--policy-pack-config[=\0]([^\0]+)", words)
                path = process / "cwd" / os.fsdecode(name)
                return path.read_bytes() if path.is_file() and not name.startswith((b"/dev/", b"/proc/")) else b""
    return b""


def file_problems(content: bytes, rules: Sequence[Rule]) -> list[Problem]:
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return [Problem((), "Pulumi cannot read its byte-order mark. Save it as UTF-8 without one.")]
    try:
        config = json.loads(content.decode().rstrip() or "{}", object_pairs_hook=_once_each)
    except UnicodeDecodeError:
        return [Problem((), "It is not UTF-8. Save it as that.")]
    except json.JSONDecodeError as error:
        fix = "Write JSON: double quotes, no comments, and no comma before a closing bracket."
        return [Problem((), f"line {error.lineno}: {error.msg}. {fix}")]
    except (ValueError, RecursionError) as error:
        return [Problem((), str(error))]
    return problems(config, rules)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"`{key}` is there twice, and Pulumi would drop the first. Join the two.")
    return dict(pairs)

"""The progress lines of torchtitan, nanotron, Megatron and nanoGPT, which all name their step."""

from __future__ import annotations

import re

from .points import Point, numbers

_TORCHTITAN = re.compile(r"(validate )?step: *(\d+) +(loss: .*)")
_TORCHTITAN_FIELD = re.compile(r"(?<!\S)(\w+): +(-?(?:\d[\d,.]*(?:e[-+]?\d+)?|nan|inf))")
_ITERATION = re.compile(r"iteration:? +(\d+) ?/ *(\d+) \|(.*)")
_MEGATRON_VALIDATION = re.compile(r"validation loss at (?:iteration (\d+)|the end of training)([^|]{0,80})\|(.*)")
_NANOGPT = re.compile(r"iter (?P<step>\d+): loss (?P<loss>[^\s,]+), time (?P<time_ms>[\d.]+)ms(, mfu (?P<mfu>[\d.]+))?")
_NANOGPT_VALIDATION = re.compile(r"step (?P<step>\d+): train loss (?P<mean_loss>[^\s,]+), val loss (?P<val_loss>\S+)")
_SEPARATORS = re.compile(r"\W+")


def read_line(line: str) -> Point:
    """The point in a line that has no colours. It is empty if the line is in none of the formats."""
    if found := _ITERATION.search(line):
        return numbers({"step": found[1], "total_steps": found[2], **_columns(found[3])})
    if found := _NANOGPT.search(line) or _NANOGPT_VALIDATION.search(line):
        return numbers(found.groupdict())
    if found := _TORCHTITAN.search(line):
        point = numbers({"step": found[2], **dict(_TORCHTITAN_FIELD.findall(found[3]))})
        # The stages of a pipeline that do not compute the loss print a negative one.
        if "loss" not in point or point["loss"] < 0:
            return {}
        return {name if name == "step" or not found[1] else f"val_{name}": value for name, value in point.items()}
    if found := _MEGATRON_VALIDATION.search(line):
        part = "test" if "test" in found[2] else "val"
        columns = {name.removesuffix("_value").removeprefix("lm_"): text for name, text in _columns(found[3]).items()}
        return numbers({"step": found[1], **{f"{part}_{name}": text for name, text in columns.items()}})
    return {}


def _columns(text: str) -> dict[str, str]:
    """The fields of `lm loss: 8.1 | elapsed time (ms): 3 |`, as `lm_loss` and `elapsed_time_ms`."""
    fields = (field.partition(": ") for field in text.split("|"))
    return {_SEPARATORS.sub("_", name).strip("_"): value for name, _, value in fields if value}

"""The progress lines of torchtitan, nanotron, Megatron, nanoGPT and plain scripts, which all name their step."""

from __future__ import annotations

import re

from .points import Point, numbers

_TORCHTITAN = re.compile(r"(validate )?step: *(\d+) +(loss: .*)")
_TORCHTITAN_FIELD = re.compile(r"(?<!\S)(\w+): +(-?(?:\d[\d,.]*(?:e[-+]?\d+)?|nan|inf))")
_ITERATION = re.compile(r"iteration:? +(\d+) ?/ *(\d+) \|(.*)")
_MEGATRON_VALIDATION = re.compile(r"validation loss at (?:iteration (\d+)|the end of training)([^|]{0,80})\|(.*)")
_NANOGPT = re.compile(r"iter (?P<step>\d+): loss (?P<loss>[^\s,]+), time (?P<time_ms>[\d.]+)ms(, mfu (?P<mfu>[\d.]+))?")
_NANOGPT_VALIDATION = re.compile(r"step (?P<step>\d+): train loss (?P<mean_loss>[^\s,]+), val loss (?P<val_loss>\S+)")
_PLAIN = re.compile(
    r"(?<![\w/-])(?:global_)?(?:step|iter|iteration)[ \t=:]{0,12}(?P<step>\d{1,15})"
    r"(?: ?/ {0,8}(?P<total_steps>\d{1,15}))?[ \t,;:|\]-]{1,12}(?:train[_ ])?loss[ \t=:]{1,12}"
    r"(?P<loss>-?(?:\d{1,30}(?:\.\d{1,30})?(?:e[-+]?\d{1,3})?|nan|inf))(?!\w|[.,]\d)"
)
_EVALUATION = re.compile(r"(?<![a-z])(?:val|eval|test)")
_EVALUATION_TAG = re.compile(r"[(\[](?:val|eval|test)[a-z]{0,10}[)\]]")
_ENDS_IN_EVALUATION = re.compile(r"(?i)(?<!\w)(?:val|eval|test)[a-z]{0,10}(?:[_/]|\W{0,2} )(?:global_)?$")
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
        # Another script's `eval step: 5 loss: 2` is no training loss, and its step may count the evaluation's batches.
        if _ENDS_IN_EVALUATION.search(line, 0, found.start()) or _EVALUATION_TAG.search(found[3].lower()):
            return {}
        return {name if name == "step" or not found[1] else f"val_{name}": value for name, value in point.items()}
    if found := _MEGATRON_VALIDATION.search(line):
        part = "test" if "test" in found[2] else "val"
        columns = {name.removesuffix("_value").removeprefix("lm_"): text for name, text in _columns(found[3]).items()}
        return numbers({"step": found[1], **{f"{part}_{name}": text for name, text in columns.items()}})
    return {}


def read_plain_line(line: str) -> Point:
    """The point in a line such as `step 5 loss 0.3`, for which `read_line` has none.

    A line that names an epoch or draws a bar is left alone, since its step may count only the batches of one pass.
    """
    text = line.lower()
    if "epoch" in text or "%|" in text or not (found := _PLAIN.search(text)):
        return {}
    if _EVALUATION.search(text, 0, found.start()) or _EVALUATION_TAG.search(text) or _TORCHTITAN.search(line):
        return {}
    return numbers(found.groupdict())


def _columns(text: str) -> dict[str, str]:
    """The fields of `lm loss: 8.1 | elapsed time (ms): 3 |`, as `lm_loss` and `elapsed_time_ms`."""
    fields = (field.partition(": ") for field in text.split("|"))
    return {_SEPARATORS.sub("_", name).strip("_"): value for name, _, value in fields if value}

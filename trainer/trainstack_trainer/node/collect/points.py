"""Points, which are the metrics of one step, and what their metrics are called."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping

from ..redaction import Redactor

Point = dict[str, float]

CURVES = ("loss", "val_loss")
POSITION = ("step", "total_steps")

_MOST_NAMES = 200
_NAME_CHARACTERS = 80
_SEPARATORS = re.compile(r"[^a-z0-9]+")
_LOSS = re.compile(r"(train_|training_)?(lm_)?loss(_step)?|loss_train(ing)?|epoch_loss|loss_metrics_global_avg_loss")
_VALIDATION = "(val|valid|validation|eval)"
_VAL_LOSS = re.compile(rf"{_VALIDATION}(_metrics|_lm)?_loss(_epoch)?|(lm_)?loss_{_VALIDATION}")
_VALIDATION_FOLDER = re.compile(rf"(.*_)?{_VALIDATION}")
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12, "P": 1e15}
_THOUSANDS = re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?")


def number(text: str) -> float | None:
    """The number in a text such as `2.5e-3`, `5,762`, `41K` or `33.7%`, or None."""
    try:
        return float(text)
    except ValueError:
        text = text.strip().rstrip("%.,")
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    with contextlib.suppress(ValueError):
        return float(text[:-1]) * _SUFFIXES[text[-1]] if text[-1:] in _SUFFIXES else float(text)
    return None


def numbers(texts: Mapping[str, str | None]) -> Point:
    """Those of the texts that are numbers."""
    return {name: value for name, text in texts.items() if text and (value := number(text)) is not None}


def common_name(name: str) -> str:
    """`loss` or `val_loss` if the name is a usual spelling of one of them, and otherwise the name itself."""
    plain = _plain(name)
    return "loss" if _LOSS.fullmatch(plain) else "val_loss" if _VAL_LOSS.fullmatch(plain) else name


def is_validation_folder(name: str) -> bool:
    """Whether a folder of events holds the validation's, as Keras and `add_scalars` arrange them."""
    return bool(_VALIDATION_FOLDER.fullmatch(_plain(name)))


def _plain(name: str) -> str:
    return _SEPARATORS.sub("_", name.lower()).strip("_")


class Names:
    """Gives metrics the names under which they are stored, and leaves out those that cannot have one."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._known: dict[str, tuple[str, str]] = {name: (name, name) for name in (*CURVES, *POSITION)}
        self._spellings: dict[tuple[str, str], str] = {}

    def apply(self, source: str, point: Point) -> Point:
        """Rename a point's metrics. If a source has two spellings of a loss, the second keeps its own."""
        named = {}
        for given, value in point.items():
            own, common = self._known.get(given) or self._learn(given)
            if common in CURVES:
                first = self._spellings.setdefault((source, common), common if common in point else given)
                own = common if given == first else f"other_{own}" if own == common else own
            elif own in POSITION and not 0 <= value < 2**53:
                continue
            if own:
                named[own] = int(value) if own in POSITION else value
        return named

    def _learn(self, given: str) -> tuple[str, str]:
        if len(given) > _NAME_CHARACTERS:
            return "", ""
        printable = "".join(filter(str.isprintable, self._redactor.text(given)))
        own = self._redactor.text(printable).lstrip("_ ").rstrip()[:_NAME_CHARACTERS]
        common = common_name(own)
        if len(self._known) >= _MOST_NAMES and common not in CURVES:
            own = common = ""
        if len(self._known) < 10 * _MOST_NAMES:
            self._known[given] = own, common
        return own, common

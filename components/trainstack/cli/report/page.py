"""The report as a whole: totals, a section for each sweep, reasons, and where the numbers come from."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from trainstack.cli.report.markup import Markup, first_and_more, prose, tag
from trainstack.cli.report.results import Result, by_sweep
from trainstack.cli.report.section import gpu_hours, section
from trainstack.cli.report.settings import differing, settings
from trainstack.cli.report.time_spent import goodput_of, time_section
from trainstack.common.errors import count, shorten
from trainstack.runs.progress import Source
from trainstack.runs.status import State

_MOST_OPEN_SECTIONS = 8
_REASONS_SHOWN = 10
_REASONS_OPEN = 3
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_COUNTED = (
    "GPU-hours are a run's GPUs, emulated ones too, times the duration of every try in its first node's log. "
    "Queueing, pulling images and runs that are not on this page are not counted."
)
_RELAYED = (
    "The output folder cannot be read from here. Curves and times come from the log that the scheduler has kept, "
    "with a loss every few seconds; tries that it has forgotten are missing"
)
_LATEST = "Neither the output folder nor a log can be read from here, so only the latest metrics are shown"
_STARTED_OVER = "A later try began from zero again. Set `resume` so that such a try continues from a checkpoint"
_PARTIAL = "Some time is not counted, since a try was killed before it could note its end, or cannot be read"


def page(stack: str, results: Sequence[Result], now: float) -> str:
    groups = by_sweep(results)
    varied = differing([settings(each.run) for each in results])
    alone = "Other runs" if len(groups) > 1 else "Runs"
    is_folded = len(groups) > _MOST_OPEN_SECTIONS
    sections = [
        section(alone if name is None else f"Sweep {name}", own, varied, is_folded) for name, own in groups.items()
    ]
    written = tag("p", time.strftime("trainstack report, %Y-%m-%d %H:%M UTC", time.gmtime(now)), class_="note")
    header = tag("header", tag("div", tag("h1", stack), written), _totals(results))
    style = Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{stack}: trainstack report"), tag("style", style))
    body = tag("body", header, *sections, _reasons(results), time_section(results), _sources(results))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _totals(results: Sequence[Result]) -> Markup:
    tally = Counter(each.status.state for each in results)
    cards = [tag("div", tag("b", f"{tally[state]:,}", class_=state), state) for state in State if tally[state]]
    cards.append(tag("div", tag("b", gpu_hours(results)), "GPU-hours"))
    if goodput := goodput_of(results):
        cards.append(tag("div", tag("b", goodput), "goodput"))
    return tag("div", *cards, class_="totals")


def _reasons(results: Sequence[Result]) -> Markup:
    """The section on why runs have not completed. Waiting runs have their own list, or failures would hide them."""
    unfinished = [each for each in results if each.status.state is not State.COMPLETED]
    ended = [each for each in unfinished if each.status.state.unsuccessful]
    waiting = [each for each in unfinished if each.status.reason and not each.status.state.unsuccessful]
    entries = [*_by_reason(ended), *_by_reason(waiting)]
    return tag("section", tag("h2", "Runs that have not completed"), *entries) if entries else Markup()


def _by_reason(results: Sequence[Result]) -> list[Markup]:
    """An entry for each reason, the most common one first. Hundreds of runs may be waiting for one queue."""
    alike: dict[tuple[State, str], list[Result]] = {}
    for each in results:
        alike.setdefault((each.status.state, each.status.shown_reason), []).append(each)
    entries = []
    for index, ((state, reason), own) in enumerate(sorted(alike.items(), key=lambda item: -len(item[1]))):
        gist = tag("span", " ", shorten(reason.partition("\n")[0], 160), class_="note gist")
        summary = tag("summary", tag("span", state, class_=f"state {state}"), " ", _names(own), gist)
        shown = {"open": ""} if index < _REASONS_OPEN else {}
        entries.append(tag("details", summary, tag("pre", reason or "The scheduler gave no reason."), **shown))
    return first_and_more(entries, _REASONS_SHOWN)


def _sources(results: Sequence[Result]) -> Markup:
    """The footer: how GPU-hours are counted, and which runs' data is incomplete."""
    notes: dict[str, list[Result]] = {}
    for each in results:
        if each.status.warning:
            notes.setdefault(_STARTED_OVER, []).append(each)
        for doubt in each.account.doubts:
            notes.setdefault(doubt.rstrip("."), []).append(each)
        if each.history.trouble:
            notes.setdefault(f"Reading failed: {each.history.trouble.rstrip('.')}", []).append(each)
        elif each.history.source is Source.RELAY:
            notes.setdefault(_RELAYED, []).append(each)
        elif each.partial:
            notes.setdefault(_LATEST if each.history.source is Source.NONE else _PARTIAL, []).append(each)
    lines = [_COUNTED, *(f"{note}. This applies to {_names(own)}." for note, own in notes.items())]
    return tag("footer", *(tag("p", *prose(line)) for line in lines), class_="note")


def _names(results: Sequence[Result]) -> str:
    more = f" and {count(len(results) - 3, 'other run')}" if len(results) > 3 else ""
    return "; ".join(each.name for each in results[:3]) + more

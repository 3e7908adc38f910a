"""A run's tries, across all its jobs, each with how it ended and why."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainstack.common.errors import shorten
from trainstack.common.records import Record
from trainstack.runs.status import State, Status
from trainstack_trainer.node import records, repeats, stored_metrics

MOST_TRIES = 200
_MOST_CULPRITS = 50
_LONGEST_CULPRIT = 400
_MOST_TIMELINE_KEYS = 16
_LEAST_CLOCK_ERROR_SECONDS = 5
_NO_NODES_FAULT = (records.STALL, records.TIME_LIMIT, records.PEER, records.GAVE_UP)
"""With these causes, the node that has recorded one is not the one that failed."""
_DETAILS = ("restart", "kind", "node", "rank", "failed_host", "suspect", "culprit", "timeline")
RUNNING, COMPLETED, FAILED, STOPPED, LOST = "running", "completed", "failed", "stopped", "lost"
_NO_RECORD = "its launcher left no record of its end, as when it is killed or its node fails"
_TOLD_TO_STOP = "it was told to stop, as at a preemption, a time limit or an update"
_OF_A_JOB = {State.RUNNING: RUNNING, State.COMPLETED: COMPLETED, State.FAILED: FAILED, State.CANCELLED: STOPPED}


@dataclass(frozen=True)
class Job(Record):
    """When one of a run's jobs was wanted. Times are epoch seconds."""

    submitted: float
    stopped: float | None = None
    """When an update or `cancel` stopped it, if one did."""


@dataclass(frozen=True)
class Try(Record):
    """One start of all of a job's nodes. Times are epoch seconds."""

    started: float
    state: str
    """`running`, `completed`, `failed`, `stopped` or `lost`."""
    ended: float | None = None
    cause: str = ""
    """One line. It is empty if neither a node nor the scheduler gave one."""
    host: str = ""
    is_whole_job: bool | None = None
    """No node's record could be read. So this stands for a job, until it was last looked at.

    It starts when the job's first pod did, if that is known, and else at its submission.
    """
    restart: int | None = None
    """How many tries its job had before it."""
    kind: str | None = None
    """The kind of its failure, for programs: the `cause` in the failed node's record."""
    node: int | None = None
    rank: int | None = None
    failed_host: str | None = None
    """The node, rank and host that failed first."""
    suspect: str | None = None
    """The host to which the failure points, if the try had other hosts that did not fail in the same way."""
    culprit: str | None = None
    """One sentence on which rank's stack differed from the others'."""
    timeline: Mapping[str, float] | None = None
    """The keys of the launcher's `Timeline`, and `failed_at`, by the first node's clock."""

    @property
    def explanation(self) -> str:
        return self.cause or {STOPPED: _TOLD_TO_STOP, LOST: _NO_RECORD}.get(self.state, "")

    @property
    def explanation_without_culprit(self) -> str:
        """A stall's error ends with the culprit, or with as much of it as the record had room for."""
        return self.explanation.partition(f"; {self.culprit[:20]}")[0] if self.culprit else self.explanation

    def covers(self, other: "Try") -> bool:
        is_within = self.is_whole_job and self.started <= other.started <= (self.ended or self.started)
        return self.started == other.started or bool(is_within and not other.is_whole_job)


def tries_in(found: Sequence[records.Record], relayed: Sequence[Mapping[str, Any]] = ()) -> list[Try]:
    """The tries that the nodes' records tell of. `relayed` are failures of nodes whose own records may be gone."""
    tries_of = {each.node: each.tries() for each in found}
    for node in {each["node"] for each in relayed} - tries_of.keys():
        tries_of[node] = list({each["started"]: each for each in relayed if each["node"] == node}.values())
    return merged((), [_of_nodes(nodes) for nodes in repeats.by_try(tries_of)])


def _of_nodes(nodes: repeats.Nodes) -> Try:
    first, states = repeats.first_node(nodes), {each["state"] for each in nodes.values()}
    ahead = {node: _clock_ahead(each, first) for node, each in nodes.items()}
    ended = max((each["ended"] - ahead[node] for node, each in nodes.items() if each.get("ended")), default=None)
    state = next(each for each in (FAILED, STOPPED, RUNNING, *states) if each in states)
    found = Try(first["started"], state, None if state == RUNNING else ended, host=first["host"])
    timeline, witnesses = _timeline(nodes, ahead), [nodes[node] for node in sorted(nodes)]
    if (node := records.failed_first(nodes)) is not None:
        own, witnesses = nodes[node], [nodes[node], *witnesses]
        found = replace(found, cause=f"node {node}: {own.get('error', FAILED)}", kind=own.get("cause"))
        found = replace(found, suspect=repeats.outcome_of(nodes).suspect)
        if found.kind not in _NO_NODES_FAULT:
            found = replace(found, node=node, rank=own.get("rank"), failed_host=own["host"])
        if timeline and own.get("failed_at"):
            timeline["failed_at"] = round(own["failed_at"] - ahead[node], 3)
    culprit = next((shorten(each["culprit"], _LONGEST_CULPRIT) for each in witnesses if each.get("culprit")), None)
    return replace(found, restart=first["restart"], culprit=culprit, timeline=timeline or None)


def _clock_ahead(own: Mapping[str, Any], first: Mapping[str, Any]) -> float:
    """A node that seems both to start and to end well after the first, or well before it, has another clock."""
    if not (own.get("ended") and first.get("ended")):
        return 0
    at_start, at_end = own["started"] - first["started"], own["ended"] - first["ended"]
    least: float = min(at_start, at_end, key=abs)
    return least if at_start * at_end > 0 and abs(least) > _LEAST_CLOCK_ERROR_SECONDS else 0


def _timeline(nodes: repeats.Nodes, ahead: Mapping[int, float]) -> dict[str, float]:
    """The steps as one node saw them, since often only one prints any, with the last progress that any node saw."""
    timelines = [
        {
            key: round(value - (ahead[node] if key.endswith("_at") else 0), 3)
            for key, value in list((nodes[node].get("timeline") or {}).items())[:_MOST_TIMELINE_KEYS]
            if isinstance(value, int | float) and math.isfinite(value)
        }
        for node in stored_metrics.in_order_of_preference(list(nodes))
    ]
    chosen = max(timelines, key=lambda each: ("first_step" in each, bool(each)))
    for key in ("progress_at", "wrote_at", "seen_at"):
        if moments := [each[key] for each in timelines if key in each]:
            chosen[key] = max(moments)
    return chosen


def merged(known: Sequence[Try], found: Sequence[Try]) -> list[Try]:
    """The tries of the journal, with those that a later look has found. What the scheduler said of an end is kept."""
    tries = sorted(found, key=lambda each: each.started)
    for old in known:
        if (last := max((index for index, new in enumerate(tries) if old.covers(new)), default=None)) is None:
            tries.append(old)
            continue
        tries[last] = _with_details(tries[last], old)
        if tries[last].state == RUNNING and old.state != RUNNING:
            tries[last] = replace(tries[last], state=old.state, ended=old.ended, cause=old.cause)
        elif tries[last].state != COMPLETED:
            tries[last] = replace(tries[last], cause=tries[last].cause or old.cause)
    tries.sort(key=lambda each: each.started)
    earlier = [replace(each, state=LOST) if each.state == RUNNING else each for each in tries[:-1]]
    return [*earlier, *tries[-1:]][-MOST_TRIES:]


def _with_details(new: Try, old: Try) -> Try:
    """A later look may find less than an earlier one did, as when a node's record or its pod has gone."""
    return replace(new, **{key: getattr(old, key) for key in _DETAILS if getattr(new, key) is None})


def to_store(tries: Sequence[Try]) -> tuple[Try, ...]:
    """Only the latest tries keep their culprits, since an entry of the journal must fit into a ConfigMap."""
    return (*(replace(each, culprit=None) for each in tries[:-_MOST_CULPRITS]), *tries[-_MOST_CULPRITS:])


def with_end(tries: Sequence[Try], status: Status, now: float | None = None) -> list[Try]:
    """Gives the last try what the scheduler says of its job, if the nodes did not say why it ended.

    `now` is given if the job is being stopped at this moment.
    """
    if not tries or status.state.live or (last := tries[-1]).cause or last.state == COMPLETED:
        return list(tries)
    if status.state is State.SUSPENDED:
        status = Status(State.CANCELLED, "it was suspended")
    state = _OF_A_JOB.get(status.state, LOST) if last.state == RUNNING else last.state
    cause = "" if status.state in (State.LOST, State.COMPLETED) else status.reason.partition("\n")[0]
    return [*tries[:-1], replace(last, state=state, ended=last.ended or now, cause=cause)]


def of_job(status: Status, submitted: float, now: float) -> list[Try]:
    """What stands for the tries of a job whose nodes' records cannot be read, if it is known to have started."""
    has_started = status.state in (State.RUNNING, State.COMPLETED, State.FAILED) or status.metrics
    return [Try(submitted, RUNNING, now, is_whole_job=True)] if has_started else []

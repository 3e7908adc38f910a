"""`after`, by Slurm's own dependencies. They are on jobs, so a run must be submitted anew when one before it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainstack.runs.model import Handle, State, Status, held_back

Link = Mapping[str, Any]
"""A run that must complete first: its `handle`, and the `id` of the job that it had, or none if it had completed."""
Look = Callable[[Handle], tuple[Status, str]]
"""A run's status, and the id of its latest job."""


def flags(links: Sequence[Link]) -> list[str]:
    ids = [link["id"] for link in links if link["id"]]
    return [f"--dependency=afterok:{':'.join(ids)}", "--kill-on-invalid-dep=yes"] if ids else []


def explain(status: Status, links: Sequence[Link], look: Look) -> Status:
    """For a job that has not started. It is `withdrawn` if it depends on a job whose run goes on as another."""
    seen = [(link, *look(Handle.load(link["handle"]))) for link in links if link["id"]]
    held = held_back({link["handle"]["run"]: found for link, found, _ in seen})
    if held and held.state is State.CANCELLED:
        return held
    if any(job != link["id"] and (found.state.live or job) for link, found, job in seen):
        return replace(status, reason="a run that it comes after was submitted anew", withdrawn=True)
    return held if held and status.state is State.QUEUED else status

"""Celery's brokers Redis and SQS deliver a task again once it has run for their visibility timeout, which ends it."""

from __future__ import annotations

from collections.abc import Callable

SECTION = "celery_broker_transport_options"
DEFAULT_SECONDS = 24 * 3600
_BROKERS = ("redis://", "rediss://", "sentinel://", "sqs://")


def redelivery_warning(limit_seconds: float | None, timeout_seconds: int) -> str:
    """A warning, unless the run's time limit ends it first."""
    if limit_seconds and limit_seconds < timeout_seconds:
        return ""
    return (
        f"Celery on Redis or SQS ends a task after its visibility timeout of {timeout_seconds / 3600:.4g} h, "
        "and a run without a shorter `time_limit` may last longer. "
        f"Set one, or have `[{SECTION}] visibility_timeout` raised in Airflow's configuration."
    )


def warning_on_a_worker(limit_seconds: float | None, option: Callable[[str, str], str | None]) -> str:
    """The same from a worker's own configuration, which `option` reads by section and name."""
    if "celery" not in (option("core", "executor") or "").lower():
        return ""
    if not (option("celery", "broker_url") or "").startswith(_BROKERS):
        return ""
    stated = option(SECTION, "visibility_timeout") or ""
    return redelivery_warning(limit_seconds, int(stated) if stated.isdigit() else DEFAULT_SECONDS)

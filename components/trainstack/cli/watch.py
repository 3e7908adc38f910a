"""`status`, `logs` and `wait`."""

import json
import sys
import time
from argparse import Namespace

from trainstack.cli.live import follow
from trainstack.cli.state import Run, choose, deployed_runs
from trainstack.common.errors import Denied, TrainstackError, Unreachable, count
from trainstack.common.poll import OUTAGE_SECONDS, OutageTimer
from trainstack.common.table import printable, table
from trainstack.common.units import parse_duration
from trainstack.runs.status import State, Status
from trainstack.targets import connect

_NO_RUNS = "The stack has no runs. `pulumi up` submits them."


def status(arguments: Namespace) -> None:
    if arguments.watch:
        if arguments.json:
            raise TrainstackError("--watch draws a table and --json prints one document. Give only one of them.")
        if not follow(arguments.stack):
            print(_NO_RUNS)
        return
    runs = deployed_runs(arguments.stack)
    seen = {name: (run.handle, run.status()) for name, run in runs.items()}
    if arguments.json:
        document = {
            name: {"id": handle.id, "output": handle.output, "nodes": handle.nodes, "gpus": handle.gpus, **now.dump()}
            for name, (handle, now) in seen.items()
        }
        print(json.dumps(document, indent=2, ensure_ascii=False))
    elif seen:
        rows = [(name, now.state, handle.nodes, handle.gpus, now.detail()) for name, (handle, now) in seen.items()]
        print(table([("RUN", "STATE", "NODES", "GPUS", "DETAIL"), *rows]))
    else:
        print(_NO_RUNS)


def logs(arguments: Namespace) -> None:
    run, *others = choose(deployed_runs(arguments.stack), arguments.run).values()
    if others:
        raise TrainstackError(f"`{arguments.run}` is a sweep. Name one of its runs, such as `{run.handle.run}`.")
    if not (handle := run.handle).fingerprint:
        raise TrainstackError(f"Run `{handle.run}` has no log yet. It is {run.status().summary()}.")
    if not 0 <= arguments.node < handle.nodes:
        nodes = count(handle.nodes, "node")
        raise TrainstackError(f"Run `{handle.run}` has {nodes}, counted from 0. There is no node {arguments.node}.")
    for chunk in connect(handle.connection).logs(handle, arguments.node, arguments.follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def wait(arguments: Namespace) -> None:
    try:
        deadline = time.monotonic() + (parse_duration(arguments.timeout) if arguments.timeout else float("inf"))
    except ValueError as error:
        raise TrainstackError(f"--timeout {arguments.timeout}: {error}") from None
    seen = _await_ends(arguments, deadline)
    unfinished = [(name, now) for name, now in seen.items() if now.state is not State.COMPLETED]
    if unfinished:
        lines = [f"Run `{name}` did not complete ({now.state}). {now.reason}".rstrip() for name, now in unfinished]
        raise TrainstackError("\n".join(lines))


def _await_ends(arguments: Namespace, deadline: float) -> dict[str, Status]:
    """The last status of each chosen run. An outage of the scheduler says nothing about a run, so it is sat out."""
    pending: dict[str, Run] | None = None
    seen: dict[str, Status] = {}
    outage, told = OutageTimer(OUTAGE_SECONDS), ""
    while True:
        try:
            if pending is None and not (pending := choose(deployed_runs(arguments.stack), arguments.run)):
                raise TrainstackError(_NO_RUNS)
            if seen and any(run.after or run.awaits_object for run in pending.values()):  # `up` may have submitted it.
                pending |= {name: run for name, run in deployed_runs(arguments.stack).items() if name in pending}
            for name, run in pending.items():
                before, seen[name] = seen.get(name), run.status()
                if before is None or before.summary() != seen[name].summary():
                    print(printable(f"{name}: {seen[name].summary()}"), flush=True)
        except (Unreachable, Denied) as error:
            if isinstance(error, Denied) and not seen:
                raise
            outage.unanswered(error)
            if time.monotonic() > deadline:
                raise Unreachable(f"Gave up after {arguments.timeout}. {error}") from None
            if str(error) != told:
                print(printable(f"No answer, trying again: {error}"), file=sys.stderr, flush=True)
            told = str(error)
        else:
            outage.answered()
            pending, told = {name: run for name, run in pending.items() if seen[name].state.live}, ""
            if not pending:
                return seen
            if time.monotonic() > deadline:
                raise TrainstackError(f"Gave up after {arguments.timeout}. Still going: {', '.join(pending)}.")
        time.sleep(1)

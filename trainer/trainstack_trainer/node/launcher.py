"""The launcher's entry point: one try of one node, between its first record and its last."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from . import causes, giving_up, left_out, records, slurm, stored_metrics
from .children import Children
from .clearing import Clearing
from .code import code_folder
from .collect.collector import Collector
from .description import describe
from .errors import Failure, Stopped
from .lease import Lease
from .limits import Deadline, exit_code
from .log import Log
from .manifest import Manifest, read_manifest
from .notify import Notifier
from .owner import REFUSAL
from .placement import read_host, read_node_rank, read_restart
from .records import Record
from .redaction import Redactor
from .relay import Relay, failures_of_others, metrics_to_relay, termination_message
from .stacks import Stacks
from .stages import run_stages
from .summaries import Summaries
from .tracebacks import exception_in
from .watch import Watch

_STOPPED_EXIT_CODE = 143


def main(argv: Sequence[str] | None = None) -> int:
    """Run the node that the manifest and the scheduler's variables describe, and return the exit code."""
    arguments = sys.argv[1:] if argv is None else argv
    _fill_standard_descriptors()
    try:
        if len(arguments) != 1:
            raise Failure("expected one argument, the path of a manifest", exit_code=2)
        if os.path.exists(os.path.join(os.path.dirname(arguments[0]), records.WITHDRAWN_FILE)):
            raise Failure("this job was stopped before this node started", exit_code=_STOPPED_EXIT_CODE)
        manifest = read_manifest(arguments[0])
        if manifest.sweep_folders:
            from .earlier_runs import with_completed_points

            manifest = with_completed_points(manifest)
        record = _new_record(manifest)
    except Failure as failure:
        # Without a node rank, any log or record that we wrote could be another node's.
        print(f"[trainstack] error: {failure}", file=sys.stderr)
        return failure.exit_code
    redactor = Redactor(os.environ.get(name, "") for name in manifest.secrets)
    log = Log(records.log_path(manifest.output, record.node), redactor)
    termination_log = os.environ.pop("TRAINSTACK_TERMINATION_LOG", None)
    stop_file = slurm.enter_step()
    final = _run_node(manifest, record, log, stop_file)
    if stop_file and final.state == "stopped":
        slurm.await_other_nodes(manifest, final)
    if termination_log:
        _write_termination_log(termination_log, manifest, final, log)
    return _STOPPED_EXIT_CODE if final.state == "stopped" else exit_code(manifest, final)


def _fill_standard_descriptors() -> None:
    # If stdin, stdout or stderr is closed, the next file that we open would take its descriptor.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _new_record(manifest: Manifest) -> Record:
    return Record(
        run=manifest.run,
        fingerprint=manifest.fingerprint,
        node=read_node_rank(manifest),
        nodes=manifest.nodes,
        host=read_host(),
        restart=read_restart(manifest),
        state="running",
        started=time.time(),
        job=manifest.owner.get("job"),
    )


def _run_node(manifest: Manifest, record: Record, log: Log, stop_file: str) -> Record:
    """Run the node once the folder is its run's, and return its final record."""
    children, lease = Children(log, manifest.stop_grace_seconds), Lease(manifest, record.node, log)
    notifier = Notifier(manifest, log)
    if stop_file:
        children.stop_when_written(stop_file)
    try:
        _follow_lifeline(children)
    except Failure as failure:
        return _record_end(manifest, _failed(record, failure, log), log)
    # A run that is kept out writes no record, which would pass for a later use of the folder.
    try:
        lease.enter(children.pause)
    except Stopped:
        return dataclasses.replace(record, state="stopped", ended=time.time())
    except Failure as failure:
        log.say(f"{REFUSAL}{failure}")
        refused = _failed(record, failure, log)
        notifier.refused(refused)
        return refused
    record = dataclasses.replace(record, started=time.time())
    try:
        if completed := _completed_earlier(manifest, record.node, log):
            return completed
        final = _record_end(manifest, _run_try(manifest, record, children, lease, notifier), log)
    finally:
        lease.leave()
    notifier.ended(final)
    return final


def _completed_earlier(manifest: Manifest, node: int, log: Log) -> Record | None:
    """This node's record if the whole run has already completed, and otherwise None."""
    try:
        found = records.read_records(manifest.output, manifest.fingerprint)
    except OSError:
        return None
    if not records.is_completed(found):
        return None
    log.say(f"run {manifest.run!r} has already completed; there is nothing to do")
    return next((record for record in found if record.node == node), None)


def _run_try(manifest: Manifest, record: Record, children: Children, lease: Lease, notifier: Notifier) -> Record:
    """Run the node and return its final record. No process outlives this."""
    log = children.log
    stacks = Stacks(manifest, record, children)
    watch = Watch(manifest, record, children, stacks)
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(record.started))
    log.say(f"run {record.run!r}, node {record.node} of {record.nodes}, restart {record.restart}: {record.host}, {now}")
    deadline = None
    try:
        with contextlib.ExitStack() as cleanup:
            collector = Collector(manifest, record.node, record.restart, log)
            collector.finish_earlier_try()
            record, summaries = _record_start(manifest, record)
            describe(manifest, record, log.redactor)
            giving_up.check(manifest, record)
            notifier.started(record)
            watch.follow(record, collector, summaries)
            cleanup.callback(watch.end)
            cleanup.callback(summaries.finish)
            cleanup.callback(collector.close)
            restorers, copy = [summaries.restore, lease.restore], None
            if manifest.continue_from:
                from .continuing import Continuation

                continuation = Continuation(manifest, children, summaries.begin_try)
                restorers, copy = [*restorers, continuation.restore], continuation.copy_once
                cleanup.callback(continuation.restore)
            clearing = Clearing(manifest.output, record, log, collector.tick, restorers)
            children.ticks += [clearing.tick, summaries.tick, lease.check]
            scratch = Path(tempfile.mkdtemp(prefix="trainstack-node-")).absolute()
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            cleanup.callback(children.close)
            cleanup.callback(notifier.await_start)
            if manifest.relay_metrics:
                children.ticks.append(Relay(manifest, record.node, summaries, log).tick)
            if manifest.limits:
                deadline = Deadline(manifest, record, children)
                children.ticks.append(deadline.tick)
            lease.check()
            run_stages(manifest, record.restart, children, scratch, collector, copy, watch, stacks)
    except Stopped:
        stopped = dataclasses.replace(record, state="stopped", ended=time.time())
        if stall := watch.stall():
            # A scheduler stops the other nodes as soon as one has failed.
            stopped = _failed(record, stall, log)
        return watch.observed((deadline and deadline.passed) or stopped)
    except Failure as failure:
        if stall := watch.stall():
            # The workers have only lost their peers, which another node has killed.
            return watch.observed(_failed(record, stall, log))
        failed = watch.observed(_failed(record, _with_exception(failure, manifest), log))
        return left_out.explained(causes.with_cause(failed, failure, manifest), manifest)
    except Exception as error:  # A record left at "running" would hide the reason.
        return watch.observed(_failed(record, Failure(f"the launcher failed: {type(error).__name__}: {error}"), log))
    return watch.observed(dataclasses.replace(record, state="completed", ended=time.time()))


def _record_start(manifest: Manifest, record: Record) -> tuple[Record, Summaries]:
    try:
        record = record.after(records.read_record(manifest.output, manifest.fingerprint, record.node))
        if record.node == 0:
            offset = stored_metrics.metrics_offset(manifest.output, manifest.fingerprint)
            record = dataclasses.replace(record, metrics_offset=offset)
        summaries = Summaries(manifest, record)
        records.write_record(manifest.output, record)
    except OSError as error:
        raise Failure(f"cannot write to the output folder: {error}") from None
    return record, summaries


def _follow_lifeline(children: Children) -> None:
    text = os.environ.pop("TRAINSTACK_LIFELINE_FD", "")
    if not text:
        return
    try:
        os.fstat(int(text))
        children.stop_at_end_of(int(text))
    except (OSError, ValueError, KeyError):
        raise Failure(f"TRAINSTACK_LIFELINE_FD is {text!r}, which is not an inherited descriptor") from None


def _with_exception(failure: Failure, manifest: Manifest) -> Failure:
    """Add the exception that the failing process printed, now that all its output has been read."""
    folder = code_folder(manifest.code["digest"], manifest.output) if manifest.code else manifest.workdir
    if exception := exception_in(failure.output, failure.exit_code, str(folder or manifest.output)):
        failure.args = (f"{failure}: {exception}",)
    return failure


def _failed(record: Record, failure: Failure, log: Log) -> Record:
    return dataclasses.replace(
        record,
        state="failed",
        ended=time.time(),
        exit_code=failure.exit_code,
        rank=failure.rank,
        cause=failure.cause,
        failed_at=failure.at,
        error=" ".join(log.redactor.text(str(failure)).splitlines()),
        last_lines=tuple(failure.last_lines),
    )


def _record_end(manifest: Manifest, record: Record, log: Log) -> Record:
    """Write and log the final record. Returns it, turned into a failure if a success could not be recorded."""
    log.restore()
    try:
        records.write_record(manifest.output, record)
    except OSError as error:
        if record.state == "completed":
            # The record is the only lasting evidence of success.
            return _record_end(manifest, _failed(record, Failure(f"cannot record completion: {error}"), log), log)
        log.say(f"cannot write the record: {error}")
    describe(manifest, record, log.redactor)
    elapsed = f"node {record.node} {record.state} after {time.time() - record.started:.1f} s"
    log.say(f"{elapsed}: {record.error}" if record.error else elapsed)
    return record


def _write_termination_log(path: str, manifest: Manifest, record: Record, log: Log) -> None:
    metrics, others = {}, []
    with contextlib.suppress(OSError):
        metrics = metrics_to_relay(manifest)
        others = failures_of_others(manifest, record)
    try:
        Path(path).write_text(termination_message(record, metrics, log.redactor, others), encoding="ascii")
    except OSError as error:
        log.say(f"cannot write the termination log: {error}")

"""Looks at a run's scheduler and journal, asks `lifecycle` what is to be done, and does it."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from trainstack.common.errors import TrainstackError, Unreachable
from trainstack.planning.connection import Connection, JournalLocation
from trainstack.runs import lifecycle
from trainstack.runs.journal import Journal, JournalEntry
from trainstack.runs.lifecycle import Action, Decision, Observation
from trainstack.runs.model import (
    Handle,
    JobDefinition,
    JobMetadata,
    JobOutputs,
    RecordedJob,
    Submission,
)
from trainstack.runs.scheduler import Connect, Scheduler, SchedulerJob, Sighting
from trainstack.runs.status import INTERRUPTED, State, Status

_USED_IDS_KEPT = 50


class Level(Enum):
    PROGRESS = auto()
    INFO = auto()
    WARNING = auto()
    STACK_WARNING = auto()
    """A warning that many runs may give, and that is shown once."""


Log = Callable[[Level, str], None]


@dataclass(frozen=True)
class _Plan:
    """A decision, with what is needed to carry it out."""

    decision: Decision
    submission: Submission
    sighting: Sighting[Any] | None
    status: Status | None
    objects: str | None


class RunService:
    """Each method may be cut short at any point, and then repeated."""

    def __init__(self, connect: Connect, log: Log) -> None:
        self._connect, self._log = connect, log

    def journal(self, connection: Connection, stack_id: str, location: JournalLocation | None = None) -> Journal:
        scheduler = self._connect(connection)
        stores = scheduler.journal_stores(stack_id, location)
        return Journal(stack_id, scheduler.abilities.place(connection), stores, self._warn)

    # Planning. None of this changes anything, and none of it needs the scheduler to answer.

    def resolve(self, wanted: JobDefinition, recorded: JobDefinition | None) -> JobDefinition:
        scheduler = self._connect(wanted.connection)
        entries: Sequence[JournalEntry] = ()
        if wanted.frozen and recorded is None and wanted.connection.is_known:
            try:
                entries = self._journal_of(wanted).entries(wanted.name)
            except Unreachable as error:
                self._warn(f"{error} Skipped: looking up frozen runs in the stack's journal.")
        archive = scheduler.archive_of(wanted) if entries and "request" not in wanted.unknown else None
        resolution = lifecycle.resolve(wanted, recorded, entries, scheduler.abilities, archive)
        held = resolution.definition
        dropped = set(held.needs or ()) - set(wanted.needs or ())
        if dropped and (recorded is None or held.scheduling.suspend or self.is_live(held.connection, held.name, True)):
            raise TrainstackError(f"The frozen run still needs its {min(dropped)}. Keep that, or unfreeze the run.")
        self._tell(resolution.note, [resolution.warning])
        return held

    def diff(self, recorded: RecordedJob, wanted: JobDefinition) -> Decision:
        """Decides about a run that is in the state, and tells the user."""
        sighting = self._try_to_look(self._recorded_handle(recorded, wanted))
        decision = self._decide(recorded, sighting, wanted)
        self._tell(decision.sentence, decision.warnings)
        return decision

    def preview(self, recorded: RecordedJob | None, wanted: JobDefinition) -> JobOutputs:
        if not wanted.is_known:
            self._decide(recorded, None, wanted)  # Some refusals need no values.
            return JobOutputs()
        plan = self._plan(recorded, wanted, "", previewing=True)
        is_final = plan.status is not None and plan.status.state is State.COMPLETED and not plan.decision.action.submits
        return JobOutputs(plan.submission.handle, plan.status if is_final else None, objects=plan.objects)

    def is_live(self, connection: Connection, name: str, if_unreachable: bool = False) -> bool:
        if not connection.is_known:
            return if_unreachable
        try:
            return any(job.status.state.live for job in self._connect(connection).jobs(name))
        except Unreachable:
            return if_unreachable

    # Acting

    def apply(self, recorded: RecordedJob | None, wanted: JobDefinition) -> JobOutputs:
        scheduler, journal = self._connect(wanted.connection), self._journal_of(wanted)
        declarative = scheduler.abilities.declarative
        # On a declarative scheduler the objects are Pulumi's, so they all belong to the stack and not to one resource.
        claim = wanted.ledger if declarative else recorded.claim if recorded else secrets.token_hex(8)
        if wanted.frozen and recorded is None:
            self._check_still_frozen(scheduler, journal, wanted)
        with scheduler.lock(wanted.name, wanted.ledger):
            plan = self._plan(recorded, wanted, claim, previewing=False)
            handle = plan.submission.handle
            # Until such a run has a job again, its end in the journal is the only sign that it is to resume.
            is_half_deleted = plan.sighting is not None and self._is_half_deleted(recorded, plan.sighting, wanted)
            journal.record(wanted, handle.id, claim, scheduler.archive_of(wanted), keep_end=is_half_deleted)
            is_same_run = recorded is not None and not self._is_replaced(recorded, wanted)
            old_end = self._final_status(recorded) if recorded and not is_same_run else None
            self._carry_out(scheduler, plan)
            if is_half_deleted:
                journal.record(wanted, handle.id, claim, scheduler.archive_of(wanted))
        if recorded and old_end:
            self._close(recorded, old_end)
        if recorded and (dropped := set(recorded.definition.needs or ()) - set(wanted.needs or ())):
            scheduler.release_unneeded(handle, dropped)

        if not declarative:
            status = scheduler.observe(handle).or_recorded(recorded.status if recorded else None)
            return JobOutputs(handle, status, claim)
        earlier = [each for each in (recorded.used_ids if recorded else ()) if each != handle.id]
        used_ids = (*earlier, handle.id)[-_USED_IDS_KEPT:]
        return JobOutputs(handle, _status_before_pulumi_acts(plan), claim, plan.objects, used_ids)

    def refresh(self, recorded: RecordedJob) -> Status:
        return self._connect(recorded.definition.connection).observe(recorded.handle).or_recorded(recorded.status)

    def delete(self, recorded: RecordedJob) -> None:
        """The journal is written first, since the job takes its status and its copy of the code with it."""
        definition, scheduler = recorded.definition, self._connect(recorded.definition.connection)
        end = self._final_status(recorded)
        if definition.frozen and end.state is not State.COMPLETED:
            with contextlib.suppress(OSError):  # A full disk must not keep the job from being stopped.
                scheduler.restore_archive(definition)
        self._close(recorded, end)
        scheduler.remove(recorded.handle, definition.ledger, recorded.claim)

    def stop_run(self, connection: Connection, name: str, ledger: str, except_fingerprint: str | None = None) -> None:
        """Stops a run that is about to be deleted or replaced. If the update then fails, the next one can resume it."""
        scheduler = self._connect(connection)
        with scheduler.lock(name, ledger):
            own = [job for job in scheduler.jobs(name) if job.metadata.ledger == ledger]
            scheduler.stop([job for job in own if job.metadata.fingerprint != except_fingerprint])

    def clear_stack(self, connection: Connection, stack_id: str, ledger: str, keep: Collection[str]) -> None:
        """Removes what Pulumi's state did not know of, except the runs and queues in `keep`."""
        scheduler, journal = self._connect(connection), self.journal(connection, stack_id)
        for entry in journal.entries():
            if entry.end is None and entry.definition.ledger == ledger and entry.definition.name not in keep:
                definition = replace(entry.definition, connection=connection)
                recorded = RecordedJob(definition, definition.handle(), Status(State.QUEUED), entry.claim)
                self._close(recorded, self._final_status(recorded))
        kept_archives = self.archives_to_keep(connection, stack_id)
        scheduler.clear_stack(stack_id, ledger, keep, kept_archives)
        # An archive that was kept for a frozen run has no resource any more to delete it.
        unwanted = {entry.archive for entry in journal.entries() if entry.archive} - kept_archives
        if unwanted and (in_use := scheduler.archives_in_use(stack_id, ledger)) is not None:
            for archive in unwanted.difference(in_use):
                scheduler.discard_archive(archive)

    def archives_to_keep(
        self, connection: Connection, stack_id: str, location: JournalLocation | None = None
    ) -> set[str]:
        """The archives of the runs that are in the stack, and of frozen ones that may come back to it."""
        entries = self.journal(connection, stack_id, location).latest_entries()
        return {entry.archive for entry in entries if entry.archive and entry.keeps_archive}

    # The steps of the above

    def _plan(self, recorded: RecordedJob | None, wanted: JobDefinition, claim: str, previewing: bool) -> _Plan:
        scheduler, used_ids = self._connect(wanted.connection), recorded.used_ids if recorded else ()
        look = self._try_to_look if previewing else scheduler.look
        if recorded and self._is_replaced(recorded, wanted):
            self._decide(recorded, None, wanted)  # The replacement itself may be refused.
            recorded = None
        new_handle = _unused_handle(wanted.handle(scheduler.origin()), used_ids)
        sighting = look(self._recorded_handle(recorded, wanted) if recorded else replace(new_handle, suspended=False))
        decision = self._decide(recorded, sighting, wanted)
        if recorded is None:  # Otherwise `diff` has told it.
            self._tell(decision.sentence, decision.warnings)

        # A declarative job cannot be changed, so it keeps its name and its objects until another takes its place.
        same_objects = recorded and recorded.definition.kinds == wanted.kinds and not decision.action.submits
        if recorded and (same_objects or not scheduler.abilities.declarative):
            handle = replace(new_handle, origin=recorded.handle.origin, generation=recorded.handle.generation)
            handle = replace(handle, output=recorded.handle.output) if recorded.objects else handle
            submission, objects = Submission(wanted, handle, claim), recorded.objects
        else:
            submission = Submission(wanted, new_handle, claim)
            objects = scheduler.render_objects(submission)
        if decision.action.submits or decision.action is Action.UPDATE:
            scheduler.dry_run(submission, self._warn, previewing)
        status = lifecycle.current_status(recorded, Observation(sighting.status) if sighting else None)
        return _Plan(decision, submission, sighting, status, objects)

    def _decide(self, recorded: RecordedJob | None, sighting: Sighting[Any] | None, wanted: JobDefinition) -> Decision:
        observed = self._observation(sighting, recorded, wanted) if sighting else None
        decision = lifecycle.decide(recorded, observed, wanted, self._connect(wanted.connection).abilities)
        if decision.action is Action.REFUSE:
            raise TrainstackError(decision.sentence)
        return decision

    def _observation(self, sighting: Sighting[Any], recorded: RecordedJob | None, wanted: JobDefinition) -> Observation:
        has_rival = wanted.is_known and any(_is_rival(job, wanted) for job in sighting.jobs)
        if (job := sighting.job) is None:
            status = INTERRUPTED if self._is_half_deleted(recorded, sighting, wanted) else sighting.status
            return Observation(status, has_rival=has_rival)
        expected = {"", wanted.scheduling.revision, recorded.definition.scheduling.revision if recorded else ""}
        scheduling = job.scheduling
        if scheduling is None and job.status.state.live and job.metadata.revision not in expected and wanted.is_known:
            # An `up` that was killed has submitted or changed the job. Only the journal knows what it asked for.
            tried = [each for entry in self._journal_of(wanted).entries(wanted.name) for each in entry.schedulings]
            scheduling = next((each for each in tried if each.revision == job.metadata.revision), None)
        return Observation(sighting.status, job.metadata, scheduling, has_rival)

    def _is_half_deleted(self, recorded: RecordedJob | None, sighting: Sighting[Any], wanted: JobDefinition) -> bool:
        """Whether we stopped and removed the run's job, and Pulumi was killed before it dropped the run from its state.

        On a declarative scheduler Pulumi makes the job's object again by itself.
        """
        if recorded is None or sighting.job or not sighting.status.state.unsuccessful or not wanted.is_known:
            return False
        if self._connect(wanted.connection).abilities.declarative or self._is_replaced(recorded, wanted):
            return False
        with contextlib.suppress(Unreachable):  # A preview goes on without the journal. `up` fails when it writes.
            end = self._journal_of(wanted).end_of(wanted)
            return end is not None and end.state is State.CANCELLED
        return False

    def _carry_out(self, scheduler: Scheduler[Any], plan: _Plan) -> None:
        assert plan.sighting is not None
        action, submission, job = plan.decision.action, plan.submission, plan.sighting.job
        jobs = [each for each in plan.sighting.jobs if not _is_rival(each, submission.definition)]

        def metadata(number: int) -> JobMetadata:
            definition = submission.definition
            budget = scheduler.abilities.budget(definition.scheduling)
            return JobMetadata.of(submission.handle, definition.ledger, submission.claim, budget, number)

        if job and action is Action.UPDATE and not scheduler.update(job, submission, metadata(job.metadata.submission)):
            action = Action.RESTART
        if action.submits:
            new = metadata(1 + max((each.metadata.submission for each in plan.sighting.jobs), default=0))
            scheduler.stage(submission, new)
            scheduler.stop(jobs)
            # A job may complete in the moment before it is stopped.
            if not jobs or scheduler.read_folder(submission.handle).state is not State.COMPLETED:
                scheduler.submit(submission, new)
        elif action is Action.STOP:
            scheduler.stop(jobs)
        else:
            scheduler.stop([each for each in jobs if each is not job])
            if job and action is not Action.UPDATE and _needs_our_metadata(scheduler, job, submission):
                # Should the scheduler refuse, the job stays as it is, and the ledger still finds it.
                scheduler.update(job, submission, metadata(job.metadata.submission))

    def _check_still_frozen(self, scheduler: Scheduler[Any], journal: Journal, wanted: JobDefinition) -> None:
        """The journal may have been out of reach when the run was resolved. It must not start anew for that."""
        entries, abilities = journal.entries(wanted.name), scheduler.abilities
        held = lifecycle.resolve(wanted, None, entries, abilities, scheduler.archive_of(wanted)).definition
        if (held.fingerprint, held.output) != (wanted.fingerprint, wanted.output):
            raise TrainstackError("The journal has an earlier version of this frozen run. Run `pulumi up` again.")

    def _close(self, recorded: RecordedJob, end: Status) -> None:
        definition, scheduler = recorded.definition, self._connect(recorded.definition.connection)
        may_run_again = end.state is not State.COMPLETED or scheduler.abilities.declarative
        archive, keeps_archive = scheduler.archive_of(definition), definition.frozen and may_run_again
        self._journal_of(definition).close(definition, recorded.handle.id, recorded.claim, archive, end, keeps_archive)

    def _final_status(self, recorded: RecordedJob) -> Status:
        """How a run that is about to leave the stack ends. It raises if the run's job cannot be seen from here."""
        status = self._connect(recorded.definition.connection).observe(recorded.handle)
        status = lifecycle.current_status(recorded, Observation(status)) or status
        if status.state.live or status.needs_new_job:
            return Status(State.CANCELLED, "it was stopped when it left the stack", status.metrics)
        return status

    def _is_replaced(self, recorded: RecordedJob, wanted: JobDefinition) -> bool:
        abilities = self._connect(wanted.connection).abilities
        return bool(lifecycle.identity_changes(recorded.definition, wanted, abilities))

    def _recorded_handle(self, recorded: RecordedJob, wanted: JobDefinition) -> Handle:
        """The recorded job, reached in today's way, since the credentials in the state may have expired."""
        place = self._connect(wanted.connection).abilities.place
        if wanted.connection.is_known and place(wanted.connection) == place(recorded.handle.connection):
            return replace(recorded.handle, connection=wanted.connection)
        return recorded.handle

    def _try_to_look(self, handle: Handle) -> Sighting[Any] | None:
        """None if the scheduler is unreachable, so that a preview works offline. `up` then fails when it acts."""
        try:
            return self._connect(handle.connection).look(handle)
        except Unreachable:
            return None

    def _journal_of(self, definition: JobDefinition) -> Journal:
        return self.journal(definition.connection, definition.stack, definition.journal)

    def _tell(self, sentence: str, warnings: Sequence[str]) -> None:
        if sentence:
            self._log(Level.INFO, sentence)
        for warning in filter(None, warnings):
            self._log(Level.WARNING, warning)

    def _warn(self, message: str) -> None:
        self._log(Level.STACK_WARNING, message)


def _is_rival(job: SchedulerJob[Any], wanted: JobDefinition) -> bool:
    """The old version of a run is stopped without asking. Someone else's run of the same name must not be."""
    other = job.metadata
    return job.status.state.live and other.ledger != wanted.ledger and other.fingerprint != wanted.fingerprint


def _needs_our_metadata(scheduler: Scheduler[Any], job: SchedulerJob[Any], submission: Submission) -> bool:
    """Whether a job that stays has yet to be marked as this resource's."""
    if not job.status.state.live:
        return scheduler.abilities.updates_ended_jobs
    is_marked = (job.metadata.ledger, job.metadata.claim) == (submission.definition.ledger, submission.claim)
    return not is_marked and job.metadata.revision == submission.handle.revision


def _unused_handle(handle: Handle, used_ids: Collection[str]) -> Handle:
    """Pulumi may still have an earlier job of the run to delete, so no name is used twice."""
    handles = (replace(handle, generation=number) for number in itertools.count())
    return next(each for each in handles if each.id not in used_ids)


def _status_before_pulumi_acts(plan: _Plan) -> Status:
    """On a declarative scheduler the job is created or deleted only after the run's own resource has been recorded."""
    if plan.status and plan.status.state is State.COMPLETED and not plan.decision.action.submits:
        return plan.status
    if plan.submission.handle.suspended:
        return Status(State.SUSPENDED)
    return Status(State.QUEUED) if plan.decision.action.submits or plan.status is None else plan.status

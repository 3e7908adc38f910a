"""One run of a program, from its arguments to its plan. It is a TrainingRun, or a point of a Sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import pulumi

from trainstack.common.errors import Problem, suggest
from trainstack.common.records import Document
from trainstack.components import sdk
from trainstack.components.capacity import DeclaredQueue, DeclaredStorage
from trainstack.components.declaration import Declaration, given_keys
from trainstack.components.deployment import Deployment
from trainstack.components.late import Staged, is_late, split
from trainstack.components.problems import ProgramError, passphrase_problems, report, reported, validated
from trainstack.components.resources import JobResource, WaitResource, unless_skipped
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan, Upstream
from trainstack.planning.target import Target
from trainstack.runs.status import State, Status
from trainstack.spec.roles import stand_ins
from trainstack.spec.run import RunSpec

T = TypeVar("T")
_REFERENCES = ("queue", "mounts", "after")


class DeclaredSweep:
    def __init__(self, key: str, runs: list["DeclaredRun"]) -> None:
        self.key, self.runs = key, runs


class DeclaredRun(Declaration[RunPlan]):
    # These are set by `pipeline.declare_runs`.
    job: JobResource
    submit_resource: pulumi.Resource
    """The resource whose creation submits the job. Except on Kubernetes, it is `job`."""
    gate: WaitResource | None = None
    wait: WaitResource | None = None
    is_chained = False
    """Whether the scheduler itself holds the run back until those before it have completed."""
    ignored_keys: tuple[str, ...] = ()

    def __init__(
        self,
        key: str,
        spec: RunSpec | None,
        keys: Mapping[str, Any],
        target: Any,
        sweep: str | None = None,
        point: Mapping[str, Any] | None = None,
    ) -> None:
        self.key, self.deployment, self.sweep, self.point = key, Deployment.current(), sweep, point
        self.deployment.check_name("runs", key)
        self._given_components: dict[tuple[str, str], Any] = {}
        arguments = None
        if keys or spec is None:
            arguments = split(self._as_in_a_stack_file(given_keys(spec, keys)), stand_ins(RunSpec), ("runs", key))
            spec = validated(RunSpec, arguments.early, ("runs", key))
        if spec.is_sweep:
            report([Problem(("runs", key, "sweep"), "a TrainingRun is one run. Declare this as a Sweep.")])

        self.queue: DeclaredQueue | None = (
            self._find("queue", self.deployment.queues, spec.queue) if spec.queue else None
        )
        self.mounts: list[DeclaredStorage] = [
            self._find("mounts", self.deployment.storage, name) for name in dict.fromkeys(spec.mounts)
        ]
        self.after = {name: self._find_runs(name) for name in spec.after}
        self.upstream: list[DeclaredRun] = list({run.key: run for runs in self.after.values() for run in runs}.values())
        """The runs that must complete first."""
        self.downstream: list[DeclaredRun] = []
        self._choose_target(target)

        late_arguments = arguments.late if arguments else None
        self.unfinished_source = None if late_arguments is None else self._find_unfinished_source(late_arguments)
        """Why the run may not start, if it uses a result of a run that has not completed."""
        used = [each.plan for each in (self.queue, *self.mounts) if each]
        is_plain = late_arguments is None and all(each.late is None for each in (self.target.settings, *used))
        self.awaits_values: bool = not is_plain or any(run.awaits_values for run in self.upstream)
        """Whether its job can be declared only once some other resource has given it a value."""
        self.plan = self._plan(spec, late_arguments, is_plain)

        if spec.secrets or self.target.early.has_secrets():
            report(passphrase_problems(("runs", key, "secrets")))
        self.secrets = _secret_inputs(keys.get("secrets"), spec.secrets)
        for run in self.upstream:
            run.downstream.append(self)

    def _as_in_a_stack_file(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with names for components, and without the values of secrets that are Outputs."""

        def named(key: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [named(key, item) for item in value]
            if (declared := getattr(value, "_declared", None)) is None or isinstance(value, pulumi.Output):
                return value
            self._given_components[key, declared.key] = declared
            return declared.key

        keys = {key: named(key, value) if key in _REFERENCES else value for key, value in given.items()}
        if isinstance(secrets := keys.get("secrets"), Mapping):
            keys["secrets"] = {name: "" if is_late(value) else value for name, value in secrets.items()}
        return keys

    def _find(self, key: str, declared: Mapping[str, T], name: str) -> T:
        """Under mocks a component may come from an earlier test, and so from another deployment."""
        given: T | None = self._given_components.get((key, name)) if self.deployment.is_mocked else None
        if given is None and name not in declared:
            message = f"nothing of that name is declared before this run. {suggest(name, declared, 'names')}"
            report([Problem(("runs", self.key, key), message, name)])
        return given or declared[name]

    def _find_runs(self, name: str) -> list["DeclaredRun"]:
        found: DeclaredRun | DeclaredSweep = self.deployment.sweeps.get(name) or self._find(
            "after", self.deployment.runs, name
        )
        return found.runs if isinstance(found, DeclaredSweep) else [found]

    def _choose_target(self, written: Any) -> None:
        used = [each for each in (self.queue, *self.mounts) if each]
        self.target = used[0].target if used and written is None else self.deployment.target(written)
        for each in used:
            if not each.target.leads_to_the_same_place(self.target):
                report([Problem(("runs", self.key), f"`{each.key}` is on another target. Give both the same one.")])

    def _plan(self, spec: RunSpec, arguments: pulumi.Output[dict[str, Any]] | None, is_plain: bool) -> Staged[RunPlan]:
        def plan(
            spec: RunSpec,
            target: Target,
            queue: QueuePlan | None,
            mounts: Sequence[StoragePlan],
            handles: Sequence[Document],
            check: bool,
        ) -> RunPlan:
            # A run before this one may be frozen, or have kept an earlier folder. Its handle has what it really is.
            real = {each["run"]: {key: each[key] for key in ("fingerprint", "output")} for each in handles}
            after = {
                name: tuple(replace(Upstream.of(run.plan.early), **real.get(run.key, {})) for run in runs)
                for name, runs in self.after.items()
            }
            return reported(self.deployment.planner.run(self.key, spec, target, queue, mounts, check, after))

        def plan_again(known: dict[str, Any]) -> RunPlan:
            try:
                final = spec if arguments is None else validated(RunSpec, known["arguments"], ("runs", self.key))
                return plan(final, known["target"], known["queue"], known["mounts"], known["handles"], True)
            except ProgramError:
                if known["unfinished"]:  # A result that is not there yet is the likely cause.
                    report([Problem(("runs", self.key), known["unfinished"])])
                raise

        queue, mounts = self.queue.plan if self.queue else Staged(None), [each.plan for each in self.mounts]
        early = plan(spec, self.target.early, queue.early, [each.early for each in mounts], (), is_plain)
        if is_plain and not self.upstream:
            return Staged(early)
        known = pulumi.Output.all(
            arguments=arguments,
            target=self.target.settings.final,
            queue=queue.final,
            mounts=[each.final for each in mounts],
            handles=self.upstream_handles,
            unfinished=self.unfinished_source,
        )
        return Staged(early, known.apply(plan_again))

    def _find_unfinished_source(self, arguments: pulumi.Output[Any]) -> pulumi.Output[str | None]:
        """A run's `metrics` and `checkpoint` are final only if `up` waits for its end, or it has completed."""

        async def find() -> str | None:
            resources = await sdk.resources_of(arguments)
            for run in list(self.deployment.runs.values()):
                if run.plan.early.spec.wait == "completed" or not {run.component, run.job} <= resources:
                    continue
                status = await sdk.value_of(run.status)
                if status is None or status["state"] != State.COMPLETED:
                    cause = f"it uses a result of run `{run.key}`, which has not completed"
                    return f"{cause}. Give that run `wait: completed`, so that its results are the final ones."
            return None

        return pulumi.Output.from_input(find())

    @property
    def prerequisites(self) -> list[pulumi.Resource]:
        """The resources of the run's queue and mounts, and of what it is to come after."""
        resources = [resource for used in (self.queue, *self.mounts) if used for resource in used.resources]
        return [*resources, *([self.gate] if self.gate else [run.submit_resource for run in self.upstream])]

    @cached_property
    def is_behind_a_gate(self) -> bool:
        return self.gate is not None or any(run.is_behind_a_gate for run in self.upstream)

    @property
    def upstream_handles(self) -> pulumi.Output[list[Document]]:
        """The points of a sweep share this Output."""

        def gather() -> pulumi.Output[list[Document]]:
            handles: list[Any] = [run.submitted_handle for run in self.upstream]
            return pulumi.Output.from_input(handles)

        return self.deployment.shared(("handles", *self.after), gather)

    @cached_property
    def handle(self) -> pulumi.Output[Document]:
        """It is a secret if the target's connection holds one."""
        if not self.deployment.is_mocked:
            return unless_skipped(self.job.handle)
        plan = pulumi.Output.all(self.plan.final, self.job.urn).apply(lambda known: known[0])
        return plan.apply(_mocked_handle)

    @cached_property
    def submitted_handle(self) -> pulumi.Output[Document]:
        """The job's handle, once the scheduler has the job."""
        if self.submit_resource is self.job:
            return self.handle
        return pulumi.Output.all(self.handle, self.submit_resource.urn).apply(lambda known: known[0])

    @cached_property
    def identity(self) -> pulumi.Output[Document]:
        """The handle without its connection, and so never a secret."""
        if not self.target.outputs:
            return self.handle
        return pulumi.Output.unsecret(self.handle.apply(lambda handle: handle | {"site": None}))

    @cached_property
    def status(self) -> pulumi.Output[Document]:
        """It depends on the component as well as on the job, which is how a run that uses it can be told."""
        if self.deployment.is_mocked and not self.deployment.mocks_results:
            unknown: Any = pulumi.UNKNOWN
            status = self.identity.apply(lambda _: unknown)
        elif self.deployment.is_mocked:
            status = self.identity.apply(lambda handle: _mocked_status(self.plan.early.spec, handle))
        elif self.wait is None:
            status = unless_skipped(self.job.status)
        else:
            status = pulumi.Output.all(self.wait.statuses, self.identity).apply(lambda known: _waited_status(*known))
        if self.plan.early.spec.wait == "completed":
            return status
        return pulumi.Output.all(status, self.component.urn).apply(lambda known: known[0])


def _waited_status(statuses: Mapping[str, Document] | None, handle: Document) -> Any:
    """Unknown if `--target` has left out the run's Wait, which then has not seen this job."""
    return (statuses or {}).get(handle["id"], pulumi.UNKNOWN)


def _mocked_handle(plan: RunPlan) -> Document:
    """Under mocks no provider answers, so a run's Outputs come from its plan."""
    identity = {"id": plan.id, "run": plan.key, "fingerprint": plan.fingerprint}
    return identity | {"output": plan.output, "gpus": plan.spec.gpu_count}


def _mocked_status(spec: RunSpec, handle: Document) -> Document:
    state = State.SUSPENDED if spec.suspend else State.QUEUED if spec.wait == "submitted" else State(spec.wait)
    return Status(state, metrics={"checkpoint": f"{handle['output']}/checkpoint"}).dump()


def _secret_inputs(given: Any, plain: Mapping[str, str]) -> dict[str, pulumi.Output[Any]]:
    """The names of a run's secrets are part of its plan, and their values never are."""
    late = {name: value for name, value in given.items() if is_late(value)} if isinstance(given, Mapping) else {}
    return {name: pulumi.Output.secret(late.get(name, value)) for name, value in plain.items()}

"""From specs to plans: reads the code, settles names and folders, and asks the target what it cannot run."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trainstack.archives.run_files import RunFileReader, RunFiles
from trainstack.common.errors import Problem
from trainstack.common.names import PLACEHOLDER, PLACEHOLDER_NAME, Scope, slug
from trainstack.planning.continuing import History, Sources, is_found, source_problems
from trainstack.planning.fit import accelerate_problems, capacity_errors, precision_warnings
from trainstack.planning.identity import fingerprint
from trainstack.planning.init_from import InitialModels, init_from_sweep
from trainstack.planning.kept_code import KeptCode, Planned
from trainstack.planning.launching import PinnedGpus, nested_launcher
from trainstack.planning.memory.check import memory_problems
from trainstack.planning.nanotron.settling import settle
from trainstack.planning.nanotron.surroundings import continuation_problems, outside_checkpoint_folder, token_problems
from trainstack.planning.no_effect import no_effect_warnings
from trainstack.planning.plan import (
    Membership,
    QueuePlan,
    RunPlan,
    StoragePlan,
    TeamPlan,
    Upstream,
    Upstreams,
    versions,
)
from trainstack.planning.resume import resume_problems
from trainstack.planning.target import Target
from trainstack.planning.texts import likely_typos, size_problems, variables_in_paths
from trainstack.planning.trainer_settings import Settings
from trainstack.spec.queue import QueueSpec
from trainstack.spec.run import RunSpec
from trainstack.spec.storage import StorageSpec
from trainstack.spec.team import TeamSpec
from trainstack.spec.trainer import Llama

if TYPE_CHECKING:
    from trainstack.planning.data import DataChecks

IsDeployed = Callable[[RunPlan, RunPlan, Target], bool]
"""Takes a run's plans under the older and today's rules of what is shipped. True if it is deployed as the first."""


class Planner:
    """Plans the parts of one stack. With `check=False` the target is not asked, as while a value is still unknown."""

    def __init__(
        self,
        scope: Scope,
        may_inspect_machine: bool = True,
        is_deployed: IsDeployed | None = None,
        history: History | None = None,
        kept_code: KeptCode | None = None,
    ) -> None:
        self._is_deployed, self.kept_code = is_deployed, kept_code
        self._keeps_older_rules: dict[str, bool] = {}
        self.scope = scope
        self.sources = Sources(scope, history)
        self._may_inspect_machine = may_inspect_machine
        self._reader = RunFileReader(scope.root)
        self._outputs: dict[str, str] = {}
        self._checkpoint_folders: dict[str, str] = {}
        self._pinned_gpus = PinnedGpus()
        self._names: dict[tuple[str, str], str] = {}
        self._queues: dict[str, QueuePlan] = {}
        self._children: dict[str, dict[str, QueuePlan]] = {}
        self._checked: dict[str, tuple[RunPlan, list[Problem], object]] = {}
        self._upstreams: dict[Upstreams, Upstreams] = {}
        self.may_read_teams = may_inspect_machine
        self._teams: dict[str, tuple[TeamPlan, Target]] = {}
        self._memberships: dict[object, Membership | None] = {}
        self.data_summaries: dict[str, str] = {}
        """By a run's key, what the built-in Llama will train on, where this machine has the data."""
        self._initial_models = InitialModels(scope.root)
        self._data_checks: DataChecks | None = None

    def queue(self, key: str, spec: QueueSpec, target: Target, check: bool = True) -> tuple[QueuePlan, list[Problem]]:
        name = spec.existing or target.queue_name(spec, self.scope.name(target.owner, key))
        parent = self._queues.get(target.parent_of(spec) or "")
        children = self._children.setdefault(key, {})
        if (taken := self._queues.get(key)) and taken.team:
            return taken, [Problem(("queues", key), f"team `{taken.team}` has a queue of this name. Choose another.")]
        plan = self._queues[key] = QueuePlan(key, name, self.scope.stack_id(target.owner), spec, parent, children)
        if parent:
            self._children[parent.key][key] = plan
        problems = [
            *self._reserve_name("queues", key, target),
            *(target.check_queue(plan) if self._asks(target, check) else ()),
        ]
        return plan, [problem.under("queues", key) for problem in problems]

    def storage(
        self, key: str, spec: StorageSpec, target: Target, check: bool = True
    ) -> tuple[StoragePlan, list[Problem]]:
        name = spec.existing or target.storage_name(spec, self.scope.name(target.owner, key))
        plan = StoragePlan(key, name, self.scope.stack_id(target.owner), spec, target.mount_point(spec, self.scope))
        problems = [
            *self._reserve_name("storage", key, target),
            *(target.check_storage(plan) if self._asks(target, check) else ()),
        ]
        return plan, [problem.under("storage", key) for problem in problems]

    def team(
        self, name: str, spec: TeamSpec, target: Target, mounts: Sequence[StoragePlan], check: bool = True
    ) -> tuple[TeamPlan, list[Problem]]:
        plan = TeamPlan(name, self.scope.stack_id(target.owner), spec, tuple(mounts))
        problems = list(target.check_team(plan) if check else ())
        if all(problem.warning for problem in problems):
            if name not in self._teams:  # A stack file's components are planned a second time.
                others = [each for each, _ in self._teams.values()]
                problems += target.check_among_teams(plan, others, self.may_read_teams)
            self._teams[name] = plan, target
            if (queue := target.team_queue(plan)) and self._queues.setdefault(queue.key, queue).team is None:
                problems.append(Problem((), f"its queue is `{queue.key}`, which is a key of `queues`. Rename that."))
        return plan, [problem.under("teams", name) for problem in problems]

    def team_totals(self) -> list[Problem]:
        """Compares the teams' quotas with the GPUs that their schedulers have. Call it once all teams are planned."""
        groups: dict[str, list[tuple[TeamPlan, Target]]] = {}
        for team, target in self._teams.values() if self.may_read_teams else ():
            groups.setdefault(target.model_dump_json(), []).append((team, target))
        return [each for group in groups.values() for each in group[0][1].check_team_totals([t for t, _ in group])]

    def membership(self, target: Target) -> Membership | None:
        """The team in `target.team`, if any. It is read once, however many components name the same target."""
        if not (team := getattr(target, "team", None)):
            return None
        key = team, getattr(target, "scheduler", None), repr(target.connection().values)
        if key not in self._memberships:
            self._memberships[key] = target.membership(self.may_read_teams)
        return self._memberships[key]

    def team_storage(self, key: str, target: Target) -> StoragePlan | None:
        """A storage of the target's team. While the team is not read, any key gets a stand-in."""
        if (team := self.membership(target)) is None:
            return None
        spec = team.storage.get(key)
        if team.unread or team.refusal:
            spec = StorageSpec(kind="pvc", existing=PLACEHOLDER_NAME, mount=f"{PLACEHOLDER}/{slug(key, 60)}")
        if spec is None:
            return None
        stack_id = self.scope.stack_id(target.owner)
        return StoragePlan(key, spec.existing or key, stack_id, spec, target.mount_point(spec, self.scope))

    def upstreams(self, runs: Iterable[Upstream]) -> Upstreams:
        """The one object for these runs. Giving it to `run` for each point of a sweep keeps planning linear."""
        if isinstance(runs, Upstreams):
            return runs
        made = Upstreams(runs)
        return self._upstreams.setdefault(made, made)

    def run(
        self,
        key: str,
        spec: RunSpec,
        target: Target,
        queue: QueuePlan | None,
        mounts: Sequence[StoragePlan],
        check: bool = True,
        after: Mapping[str, Sequence[Upstream]] | None = None,
        sweep: str | None = None,
    ) -> tuple[RunPlan, list[Problem]]:
        """Plans and checks one run. `after` also has the run that `continue_from` names, if that is in the stack."""
        team = self.membership(target)
        queue = queue or (team.queue if team else None)
        named = {name: self.upstreams(runs) for name, runs in (after or {}).items()}
        before = {name: runs for name, runs in named.items() if runs and name in spec.after}
        known = None if self.must_plan_again(key) else self._checked.get(key)
        # A stack file is planned whole, to report all its errors at once. Its components then get the same plans.
        if known and known[0].spec is spec and known[2] == (target, queue, list(mounts), named):
            return known[:2]
        halted = None if spec.suspend else next(filter(None, (runs.first_suspended for runs in before.values())), None)
        if halted:
            spec = spec.model_copy(update={"suspend": True})
        surroundings, unsettled = (target, queue, list(mounts), named), spec
        spec, run_files, problems = self._read(key, spec)
        source, of_source = None, list[Problem]()
        if written := spec.continue_from:
            source, of_source = self.sources.find(key, written, named.get(written), target, mounts, check)
            if spec.frozen and of_source and not of_source[0].warning:
                run_files, of_source = replace(run_files, error=str(of_source[0].under("runs", key))), []
        storage = {mount.key: mount.spec for mount in mounts}
        scope = self.scope

        def identity(files: RunFiles, spec: RunSpec = spec, hashed: Settings | None = None) -> tuple[str, str]:
            """The fingerprint and the output folder."""
            found = fingerprint(spec, files, storage, versions(before), source, hashed)
            if spec.output:
                return found, target.node_path(spec.output, scope)
            return found, posixpath.join(target.output_root(mounts, scope), scope.folder(target.owner, key, found))

        def as_deployed(new: RunPlan) -> RunPlan:
            """The plan with the trainer's settings in its fingerprint, if the first release has deployed it so."""

            def with_hashed(settings: Settings) -> RunPlan:
                found, folder = identity(new.run_files, new.spec, settings)
                return replace(new, fingerprint=found, output=folder, hashed_settings=settings)

            find = self.kept_code and self.kept_code.find_deployed
            return find(new, target, with_hashed) if find and new.spec.trainer else new

        todays, output = identity(run_files)
        plan = RunPlan(
            key=key,
            name=scope.name(target.owner, key),
            stack_id=scope.stack_id(target.owner),
            spec=spec,
            run_files=run_files,
            fingerprint=todays,
            queue=queue,
            mounts=tuple(mounts),
            output=output,
            workdir=spec.workdir and target.node_path(spec.workdir, scope),
            paths={path: target.node_path(path, scope) for path in _project_paths(spec)},
            after=before,
            is_certain=check
            and not spec.frozen
            and is_found(source)
            and all(runs.are_certain for runs in named.values()),
            continue_from=source,
            todays_files=run_files.todays_digest,
            team=team,
            stack_title=f"{scope.project}/{scope.stack}",
            is_point=sweep is not None,
        )
        plan = as_deployed(plan)
        if self._is_deployed and (older_files := run_files.under_older_rules()):
            earlier, output = identity(older_files)
            older = replace(plan, run_files=older_files, fingerprint=earlier, output=output, older_rules=True)
            older = as_deployed(replace(older, hashed_settings={}))
            # A later planning must agree, since the snapshot is declared by then.
            if key not in self._keeps_older_rules:
                self._keeps_older_rules[key] = self._is_deployed(older, plan, target)
            plan = older if self._keeps_older_rules[key] else plan

        def plan_with(files: RunFiles, todays: RunPlan = plan) -> Planned:
            settled, found = _settled(unsettled, files)
            fingerprint, output = identity(files, settled)
            earlier = replace(todays, spec=settled, run_files=files, fingerprint=fingerprint, output=output)
            return as_deployed(replace(earlier, hashed_settings={})), found

        if self.kept_code:
            plan, problems = self.kept_code.choose((plan, problems), plan_with, target, sweep, is_final=check)
        problems += of_source
        if halted:
            problems.append(Problem(("after",), f"`{halted.key}` is suspended, so this run is too.", warning=True))
        problems += [*self._run_problems(plan, target, check), *self._reserve_folders(plan, follows_others=bool(after))]
        if self._asks(target, check):
            refused = list(target.check_run(plan))
            # A warning that the trainer's data is missing adds nothing to the target's refusal of it.
            refusals = [each for each in refused if each.blocks_start or not each.warning]
            keys = {each.path for each in refusals if each.path[:1] == ("trainer",)}
            problems = [each for each in problems if not (each.warning and each.path in keys)] + refused
        problems = [problem.under("runs", key) for problem in problems]
        if blocker := next((problem for problem in problems if problem.blocks_start), None):
            plan = replace(plan, blocker=str(blocker))
        if check:
            self._checked[key] = plan, problems, surroundings
        return plan, problems

    def _run_problems(self, plan: RunPlan, target: Target, check: bool) -> list[Problem]:
        """The checks that are the same on every target. Some remember the run, to compare later runs with it."""
        key, spec, queue, problems = plan.key, plan.spec, plan.queue, list[Problem]()
        if queue and not queue.spec.existing:
            problems += capacity_errors(spec, queue.spec, target.borrowable_gpus(queue, self._queues.values()))
        return [
            *problems,
            *self._reserve_name("runs", key, target),
            *memory_problems(plan, self._initial_models),
            *(() if target.emulates_gpus() else precision_warnings(spec)),
            *size_problems(plan),
            *likely_typos(spec),
            *variables_in_paths(spec, target.root),
            *resume_problems(plan),
            *no_effect_warnings(plan, target),
            *init_from_sweep(plan),
            *source_problems(plan, target),
            *(self.sources.misfits(plan) if check else ()),
            *self.sources.declared_too_late(key, target),
            *nested_launcher(plan),
            *(self._pinned_gpus.add(plan) if target.inspects_this_machine else ()),
            *continuation_problems(plan, target),
            *(token_problems(plan, target) if check and self._may_inspect_machine else ()),
            *self._llama_problems(plan, target, check and self._may_inspect_machine),
        ]

    def _reserve_folders(self, plan: RunPlan, follows_others: bool) -> Iterator[Problem]:
        """Refuses two runs with one output folder, or with one folder for nanotron's checkpoints."""
        if (other := self._outputs.setdefault(plan.output, plan.key)) != plan.key:
            message = f"run `{other}` writes there too, and they would mix their checkpoints. Give each its own."
            yield Problem(("output",), message, plan.spec.output)
        # A later run may go on in the checkpoint folder of an earlier one.
        folder = None if follows_others else outside_checkpoint_folder(plan)
        if folder and (other := self._checkpoint_folders.setdefault(folder, plan.key)) != plan.key:
            message = f"run `{other}` saves to {folder} too, and they would mix their checkpoints. Give each its own."
            yield Problem.on_start(("nanotron", "checkpoint_path"), message)

    def _llama_problems(self, plan: RunPlan, target: Target, may_read: bool) -> Iterator[Problem]:
        """Checks the built-in Llama's model and data. Most stacks do not need the readers of data."""
        if not isinstance(trainer := plan.spec.trainer, Llama):
            return
        yield from self._initial_models.problems(plan, target, may_read)
        if may_read and (trainer.data or trainer.val_data or trainer.tokenizer):
            from trainstack.planning.data import DataChecks

            self._data_checks = self._data_checks or DataChecks(self.data_summaries)
            yield from self._data_checks.problems(plan, target)

    def must_plan_again(self, key: str) -> bool:
        """Whether a point that joins a sweep has yet to get that sweep's code. Ask once all points are planned."""
        return self.kept_code is not None and self.kept_code.has_missed_its_sweep(key)

    def _asks(self, target: Target, check: bool) -> bool:
        return check and (self._may_inspect_machine or not target.inspects_this_machine)

    def _reserve_name(self, section: str, key: str, target: Target) -> Iterator[Problem]:
        """Refuses two keys with one name on the scheduler.

        A name's hash has 32 bits, so one in a hundred sweeps of the largest size has two points that share it.
        """
        name = self.scope.name(target.owner, key)
        if (other := self._names.setdefault((section, name), key)) != key:
            cause = f"`{key}` and `{other}` are both shortened to {name} on the scheduler, by a chance of its hash"
            fix = "Rename one, or their sweep. In a sweep that has started, change or remove the newer point instead"
            yield Problem((), f"{cause}. {fix}, since a renamed sweep starts again.")

    def _read(self, key: str, spec: RunSpec) -> tuple[RunSpec, RunFiles, list[Problem]]:
        """Reads and checks the run's files. The spec comes back with what they decide."""
        run_files, problems = self._reader.read(spec)
        spec, found = _settled(spec, run_files)
        problems += found
        if spec.frozen and (error := next((problem for problem in problems if not problem.warning), None)):
            run_files, problems = replace(run_files, error=str(error.under("runs", key))), []
        return spec, run_files, problems


def _settled(spec: RunSpec, run_files: RunFiles) -> tuple[RunSpec, list[Problem]]:
    """The spec with what its config files decide, and their problems."""
    spec, problems = settle(spec, run_files)
    if run_files.accelerate_config:
        problems += accelerate_problems(spec, run_files.accelerate_config)
    return spec, problems


def _project_paths(spec: RunSpec) -> list[str]:
    """The paths that are taken from the project's folder.

    With `code` or `workdir`, data is found from there instead.
    """
    data = spec.trainer.paths() if spec.trainer and not (spec.code or spec.workdir) else ()
    python = [spec.python] if spec.python and "/" in spec.python and not spec.workdir else []
    return [path for path in (*python, *data) if "${{" not in path]

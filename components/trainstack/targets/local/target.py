"""The settings of `kind: local`, what it sends, and what it cannot run."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from trainstack.archives.code import Code
from trainstack.archives.location import ArchiveLocation
from trainstack.common.errors import Problem, count, suggest
from trainstack.common.files import home
from trainstack.common.names import Scope, digest
from trainstack.common.records import Document
from trainstack.planning.connection import Connection
from trainstack.planning.fit import capacity_errors, cpu_count
from trainstack.planning.manifest import OWN_VARIABLES, manifest
from trainstack.planning.plan import QueuePlan, RunPlan, StoragePlan, TeamPlan
from trainstack.planning.resource_request import ANY_TYPE, Capacity
from trainstack.planning.target import HostTarget, RenderedJob, Target
from trainstack.spec.queue import QueueSpec
from trainstack.spec.run import RunSpec
from trainstack.spec.values import Bytes, Count
from trainstack.targets.local.extras import needed_extras
from trainstack.targets.local.spool import LocalConnection, LocalRequest, Spool
from trainstack_trainer.node.devices import hidden_by_mistake, real_gpus, why_fewer

MAX_PROCESSES = 256


class LocalTarget(HostTarget):
    inspects_this_machine = True

    kind: Literal["local"] = "local"
    emulate_gpus: Annotated[Count, Field(le=4096)] = Field(
        0, description="Pretend to have this many GPUs, and run their ranks on the CPU."
    )

    def connection(self) -> Connection:
        return Connection(LocalConnection(str(_spool().path)).dump())

    def emulates_gpus(self) -> bool:
        return bool(self.emulate_gpus)

    def locate_archive(self, run: RunPlan, code: Code, scope: Scope) -> ArchiveLocation:
        return ArchiveLocation(_archive_address(run, code), in_store=False)

    def render_job(self, run: RunPlan, scope: Scope) -> RenderedJob:
        emulated = self.emulate_gpus if run.spec.gpu_count else 0
        terms = {"emulate_gpus": emulated, "max_parallel": run.spec.max_parallel}
        return RenderedJob(_job_request(run, emulated).dump(), {key: value for key, value in terms.items() if value})

    def render_queue(self, queue: QueuePlan) -> Document:
        gpu_type, gpus = next(iter(queue.spec.gpus_by_type.items()))
        capacity = {"gpus": gpus, "gpu_type": gpu_type, "cpus": queue.spec.cpus}
        return {
            "name": queue.name,
            "key": queue.key,
            **capacity,
            "memory": queue.spec.memory and int(queue.spec.memory),
        }

    def capacity(self, queue: QueuePlan) -> Capacity:
        """A local queue has one type, and holds its runs to it."""
        return Target.capacity(self, queue)

    def existing_capacity(self, queue: QueuePlan) -> Capacity | None:
        found = _spool().queue(queue.name)
        return Capacity({ANY_TYPE: found.gpus}) if found else None

    def check_queue(self, queue: QueuePlan) -> Iterator[Problem]:
        if len(queue.spec.gpus_by_type) > 1:
            yield Problem(("gpus",), "a local queue holds one type of GPU. Make a queue for each.")
        found = _spool().queue(queue.name) if queue.spec.existing else None
        if found and found.state:
            yield Problem(
                ("existing",), "it is on hold, so its runs wait until it is opened.", queue.name, warning=True
            )
        if queue.spec.existing and not found:
            known = _spool().queues()
            alike = [each.name for each in known if each.key == queue.name]
            cause = "several stacks have a queue of that key." if alike else "this machine has no such queue."
            names = alike or [name for each in known for name in (each.key, each.name)]
            yield Problem(("existing",), f"{cause} {suggest('' if alike else queue.name, names, 'queues')}", queue.name)

    def check_storage(self, storage: StoragePlan) -> Iterator[Problem]:
        spec, missing = storage.spec, not os.path.isdir(storage.mount)
        if missing and spec.kind != "host":
            fix = f"Mount it at {storage.mount} yourself, or use `kind: host` with a folder of this machine."
            yield Problem((), f"the local target cannot mount {spec.kind} storage. {fix}")
        elif missing:
            yield Problem(("path",), f"there is no folder {storage.mount}. Create it, or mend the path.", spec.path)
        elif spec.mount and os.path.realpath(spec.mount) != os.path.realpath(storage.mount):
            yield from super().check_storage(storage)

    def check_run(self, run: RunPlan) -> Iterator[Problem]:
        yield from self._check_gpus(run)
        yield from _check_folders(run)
        yield from _check_libraries(run.spec)
        if isinstance(run.priority, str):
            message = "this is not among its queue's `priorities`, so on this machine it counts as 0."
            yield Problem(("priority",), message, run.priority, warning=True)
        if run.spec.world_size > MAX_PROCESSES:
            yield Problem((), f"it has {run.spec.world_size} ranks, and one machine runs {MAX_PROCESSES}. Use fewer.")
        if run.queue and run.queue.spec.existing and (found := _spool().queue(run.queue.name)):
            memory = Bytes(found.memory) if found.memory else None
            queue = QueueSpec(gpus=found.gpus, gpu_type=found.gpu_type, cpus=found.cpus, memory=memory)
            yield from capacity_errors(run.spec, queue)

    def _check_gpus(self, run: RunPlan) -> Iterator[Problem]:
        wanted = run.spec.gpu_count
        if self.emulate_gpus:
            if wanted > self.emulate_gpus:
                message = f"it needs {count(wanted, 'GPU')}, and `target.emulate_gpus` is {self.emulate_gpus}."
                yield Problem((), f"{message} Raise that, or ask for fewer.")
        elif wanted and wanted > len(matching := real_gpus(run.gpu_type)):
            asked = count(wanted, f"{run.gpu_type} GPU" if run.gpu_type else "GPU")
            others = sorted({gpu.name for gpu in real_gpus() if gpu not in matching})
            has = f"{len(matching)}{' (its others: ' + ', '.join(others) + ')' if others else ''}"
            fix = f"Ask for fewer, or rehearse on the CPU with `target: {{kind: local, emulate_gpus: {wanted}}}`."
            message = f"it needs {asked}, and this machine has {has}{f': {why}' if (why := why_fewer()) else ''}. {fix}"
            # A run may have been deployed on GPUs that were named after an invalid item, which once counted.
            yield Problem.on_start((), message) if hidden_by_mistake() else Problem((), message)

    def render(
        self,
        queues: Sequence[QueuePlan],
        storage: Sequence[StoragePlan],
        runs: Sequence[RunPlan],
        teams: Sequence[TeamPlan] = (),
    ) -> str:
        document = {
            "queues": {queue.key: self.render_queue(queue) for queue in queues if not queue.spec.existing},
            "runs": {
                run.key: {"id": run.id, "scheduling": run.scheduling(), **_job_request(run, self.emulate_gpus).dump()}
                for run in runs
            },
        }
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def _job_request(run: RunPlan, emulate_gpus: int) -> LocalRequest:
    code = run.run_files.code
    location = {"archive": _archive_address(run, code) if code else ""}
    return LocalRequest(
        queue=run.queue.name if run.queue else None,
        priority=run.priority if isinstance(run.priority, int) else 0,
        gpus=run.spec.gpu_count,
        cpus=cpu_count(run.spec),
        memory=run.spec.node_count * (run.spec.memory_per_node or 0),
        emulate_gpus=emulate_gpus,
        manifest=manifest(run, variables=OWN_VARIABLES, code=location, real_gpus=not emulate_gpus),
    )


def _archive_address(run: RunPlan, code: Code) -> str:
    """A path in the spool. Two folders with the same files have an archive each, so that either can be deleted."""
    if code.stored:
        return code.stored.address
    return f"snapshots/{run.stack_id}/{digest(code.label)[:8]}-{code.digest[:32]}.tar.gz"


def _spool() -> Spool:
    return Spool(home() / "local")


def _check_libraries(spec: RunSpec) -> Iterator[Problem]:
    for extra, packages in needed_extras(spec).items():
        if missing := [package for package in packages if not find_spec(package)]:
            fix = f'Install trainstack with its extra "{extra}", or name another `python`.'
            yield Problem((), f"it needs {', '.join(missing)}, which this environment lacks. {fix}", warning=True)


def _trainer_key(spec: RunSpec, path: str) -> str:
    """The key of `trainer` that names this path."""
    named = (key for key in ("tokenizer", "init_from") if path == getattr(spec.trainer, key, None))
    return next(named, "val_data" if path in getattr(spec.trainer, "val_data", ()) else "data")


def _check_folders(run: RunPlan) -> Iterator[Problem]:
    spec, output = run.spec, Path(run.output)
    if run.workdir and not os.path.isdir(run.workdir):
        yield Problem(("workdir",), f"there is no folder {run.workdir}. Create it, or mend the path.", spec.workdir)
    if not spec.setup:  # `setup` may yet make these files.
        for written, path in run.paths.items():
            key = ("python",) if written == spec.python else ("trainer", _trainer_key(spec, written))
            is_pattern = key[-1] in ("data", "val_data") and any(sign in written for sign in "*?[")
            # A run that resumes needs no `init_from`. The planner warns of that, and of a pattern without a match.
            if not (os.path.exists(path) or is_pattern or key[-1] == "init_from"):
                # The data of a run that has trained may have been cleared away, which must not fail the stack.
                refusal = Problem.on_start if key[0] == "trainer" and os.path.isdir(output / "checkpoints") else Problem
                yield refusal(key, f"there is no {path}. Paths are taken from the folder of Pulumi.yaml.", written)
        search = os.pathsep.join([os.path.dirname(sys.executable), spec.env.get("PATH", os.environ.get("PATH", ""))])
        if spec.python and "/" not in spec.python and not shutil.which(spec.python, path=search):
            yield Problem(("python",), "there is no such program on PATH. Give its path.", spec.python)
    if spec.code and run.run_files.code and Path(run.run_files.code.folder).is_relative_to(output):
        yield Problem(
            ("output",), "it holds the run's code, which every result would change. Choose another.", spec.output
        )
    nearest = next(path for path in (output, *output.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        yield Problem(("output",), f"nothing can be written in {nearest}. Set `output` or `target.root`.", spec.output)
    for mount in run.mounts:
        if mount.spec.read_only and output.is_relative_to(mount.mount):
            yield Problem(("output",), f"storage `{mount.key}` is read-only. Choose another folder.", spec.output)

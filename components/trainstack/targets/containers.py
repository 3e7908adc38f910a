"""What targets have in common whose runs see only an image and their mounts."""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from trainstack.errors import Problem
from trainstack.planning.names import Scope
from trainstack.planning.plan import RunPlan, StoragePlan
from trainstack.spec.storage import StorageSpec
from trainstack.targets.base import Target


class ContainerTarget(Target):
    def node_path(self, written: str, scope: Scope) -> str:
        return posixpath.normpath(written)

    def mount_point(self, storage: StorageSpec, scope: Scope) -> str:
        return posixpath.normpath(storage.mount or storage.path or "")

    def output_root(self, mounts: Sequence[StoragePlan], scope: Scope) -> str:
        writable = next((mount.mount for mount in mounts if not mount.spec.read_only), "/tmp")
        return self.root or posixpath.join(writable, "trainstack")

    def check_container(self, run: RunPlan, needs_image: bool) -> Iterator[Problem]:
        if needs_image and not run.spec.image:
            example = "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime"
            yield Problem((), f"it needs an `image` with Python and what the training imports, such as {example}.")
        for key in ("output", "workdir"):
            if (path := getattr(run.spec, key)) and not path.startswith("/"):
                yield Problem((key,), "expected an absolute path inside the container.", path)
                return
        places = [mount.mount for mount in run.mounts]
        if len(set(places)) < len(places):
            yield Problem(("mounts",), "two of these have the same `mount`. Give each its own.", run.spec.mounts)
        holders = [mount for mount in run.mounts if PurePosixPath(run.output).is_relative_to(mount.mount)]
        holder = max(holders, key=lambda mount: len(mount.mount), default=None)
        if holder and holder.spec.read_only:
            yield Problem(("output",), f"storage `{holder.key}` is read-only. Choose another folder.", run.spec.output)
        elif not holder:
            loss = "checkpoints end with the container, and a finished run trains again after `destroy` and `up`"
            yield Problem((), f"its output folder is on no mount, so {loss}. Mount a writable storage.", warning=True)

"""Checks the SDK, the credentials and the queues that the stack expects."""

from collections.abc import Iterator
from importlib import metadata, util

from trainstack.common.checks import Caution, Check, libraries
from trainstack.common.errors import TrainstackError, missing_extra
from trainstack.planning.stack import StackPlan
from trainstack.targets.volcengine.api import Forbidden
from trainstack.targets.volcengine.scheduler import VolcengineScheduler
from trainstack.targets.volcengine.target import VolcengineTarget

_SDK = ("volcenginesdk-mlplatform20240701", "volcenginesdk-vepfs")
_MODULES = ("volcenginesdkcore", "volcenginesdkmlplatform20240701", "volcenginesdkvepfs")
_SINGLE = "volcengine-python-sdk"


def checks(target: VolcengineTarget, stack: StackPlan) -> Iterator[Check]:
    client = VolcengineScheduler(target.connection())
    yield Check("libraries", _libraries)
    yield Check("scheduler", lambda: _service(client, target), needs=("libraries",))
    named = [target.queue, *(queue.spec.existing for queue in stack.queues.values())]
    if existing := sorted(set(filter(None, named))):
        yield Check("queues", lambda: _queues(client, existing), needs=("scheduler",))


def _libraries() -> str:
    """Older releases of the SDK are a single package, with the same modules as today's split ones."""
    if version := _single_package_version():
        fix = f"Uninstall it, and then run `pip install --force-reinstall volcenginesdk-core {' '.join(_SDK)}`."
        if not all(map(util.find_spec, _MODULES)):
            raise TrainstackError(f"{_SINGLE} {version} lacks modules that this target needs. {fix}")
        cause = f"{_SINGLE} {version} has the same files as the SDK's split packages, so removing one breaks the other"
        raise Caution(f"{cause}. {fix}")
    if not all(map(util.find_spec, _MODULES)):
        raise missing_extra("This target", "volcengine")
    return libraries("This target", "volcengine", *_SDK)


def _single_package_version() -> str | None:
    """None if it is not installed, or is a release that has no code and only requires the split packages."""
    try:
        single = metadata.distribution(_SINGLE)
    except metadata.PackageNotFoundError:
        return None
    return single.version if any(file.parts[0] in _MODULES for file in single.files or ()) else None


def _service(client: VolcengineScheduler, target: VolcengineTarget) -> str:
    client.prepare()
    return f"the ML Platform in {target.region} accepts your credentials"


def _queues(client: VolcengineScheduler, names: list[str]) -> str:
    try:
        missing = [name for name in names if not client.queue(name)]
    except Forbidden as error:
        needs = "Without it, a stack must give each queue's id, and `target.zone`."
        raise Caution(f"{error} {needs}") from None
    if missing and client.api.project and all(name.startswith("q-") for name in missing):
        raise Caution(f"Project {client.api.project} lists no queue {', '.join(missing)}. It may belong to another.")
    if missing:
        raise TrainstackError(f"There is no queue {', '.join(missing)}. Mend `target.queue` or the queue's `existing`.")
    return ", ".join(names)

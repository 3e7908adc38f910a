"""Checks the SDK, the credentials and the queues that the stack expects."""

from collections.abc import Iterator

from trainstack.common.checks import Check, libraries
from trainstack.common.errors import TrainstackError
from trainstack.planning.stack import StackPlan
from trainstack.targets.volcengine.scheduler import VolcengineScheduler
from trainstack.targets.volcengine.target import VolcengineTarget

_SDK = ("volcenginesdk-mlplatform20240701", "volcenginesdk-vepfs")


def checks(target: VolcengineTarget, stack: StackPlan) -> Iterator[Check]:
    client = VolcengineScheduler(target.connection())
    yield Check("libraries", lambda: libraries("This target", "volcengine", *_SDK))
    yield Check("scheduler", lambda: _service(client, target), needs=("libraries",))
    named = [target.queue, *(queue.spec.existing for queue in stack.queues.values())]
    if existing := sorted(set(filter(None, named))):
        yield Check("queues", lambda: _queues(client, existing), needs=("scheduler",))


def _service(client: VolcengineScheduler, target: VolcengineTarget) -> str:
    client.prepare()
    return f"the ML Platform in {target.region} accepts your credentials"


def _queues(client: VolcengineScheduler, names: list[str]) -> str:
    if missing := [name for name in names if not client.queue(name)]:
        raise TrainstackError(f"There is no queue {', '.join(missing)}. Mend `target.queue` or the queue's `existing`.")
    return ", ".join(names)

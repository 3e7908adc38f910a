"""What of a user's Accelerate config cannot run under the node launcher."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainstack.common.errors import Problem, suggest
from trainstack.spec.run import RunSpec
from trainstack_trainer.node.accelerate import PLAIN_TYPES, SHARDED_TYPES, distributed_type


def accelerate_problems(spec: RunSpec, config: Mapping[str, Any]) -> Iterator[Problem]:
    def problem(message: str) -> Problem:
        return Problem(("accelerate", "config_file"), message, spec.accelerate.config_file)

    kind, kinds = distributed_type(config), (*PLAIN_TYPES, *SHARDED_TYPES)
    if config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        yield problem("it submits a job of its own. Set its `compute_environment` to LOCAL_MACHINE.")
    elif kind not in kinds:
        yield problem(f"its `distributed_type` {kind} cannot be started here. {suggest(kind, kinds, 'types')}")
    elif kind in SHARDED_TYPES and not spec.node_gpus:
        yield problem(f"{kind} needs GPUs, and the run has none. Add `gpus`.")

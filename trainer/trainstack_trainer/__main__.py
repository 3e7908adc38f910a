"""``python -m trainstack_trainer '<options as JSON>'``: one rank of a built-in workload."""

from __future__ import annotations

import sys

from trainstack_trainer.errors import TrainerError
from trainstack_trainer.options import parse_options
from trainstack_trainer.run import Run
from trainstack_trainer.stop import STOPPED_EXIT_CODE, StopRequest, catch_sigterm


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print("""usage: python -m trainstack_trainer '{"workload": "llama", "steps": 100}'""", file=sys.stderr)
        return 2
    with catch_sigterm() as stop:
        try:
            return 0 if _train(arguments[0], stop) else STOPPED_EXIT_CODE
        except TrainerError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1


def _train(options_json: str, stop: StopRequest) -> bool:
    options = parse_options(options_json)
    run = Run.from_environment(options)
    # PyTorch takes seconds to load: by now SIGTERM is caught, and wrong options have been refused.
    try:
        from trainstack_trainer.loop import train
    except ModuleNotFoundError as error:
        raise TrainerError(
            f"the built-in workloads need {error.name}, which {sys.executable} lacks; "
            "install torch and numpy there, or add them to the run's packages"
        ) from None
    return train(options, run, stop)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""``python -m trainstack_trainer '<options as JSON>'``: one rank of a built-in workload."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from trainstack_trainer.errors import TrainerError
from trainstack_trainer.options import Options, parse_options
from trainstack_trainer.run import STOPPED_EXIT_CODE, Run, StopRequest, catch_sigterm


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print("""usage: python -m trainstack_trainer '{"workload": "llama", "steps": 100}'""", file=sys.stderr)
        return 2
    stop = catch_sigterm()
    try:
        options = parse_options(arguments[0])
        run = Run.from_environment(options)
        train = _import_train()
        return 0 if train(options, run, stop) else STOPPED_EXIT_CODE
    except TrainerError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return 1


def _import_train() -> Callable[[Options, Run, StopRequest], bool]:
    """Imports the loop, and with it PyTorch. That takes seconds, so `main` catches SIGTERM and checks the options
    first.
    """
    # The import makes a great many objects that live for ever, and the collector would scan them again and again.
    gc.disable()
    try:
        from trainstack_trainer.loop import train
    except ModuleNotFoundError as error:
        raise TrainerError(
            f"the built-in workloads need {error.name}, which {sys.executable} lacks; "
            "install torch and numpy there, or add them to the run's packages"
        ) from None
    gc.freeze()
    gc.enable()
    return train


def _exit_at_once(code: int) -> NoReturn:
    """Exits without Python's shutdown, which is slow with PyTorch loaded and lets a second SIGTERM change the exit
    code.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _exit_at_once(main(sys.argv[1:]))

"""Faults to inject into a forked rank. Each function is called in the rank, before it trains."""

import os
import signal


def hide_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def sigterm_in_step_3():
    """Sends SIGTERM to the last rank only."""
    from trainstack_trainer.learner import Learner

    step = Learner.step

    def signalled(self, number):
        if number == 3 and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            signal.raise_signal(signal.SIGTERM)
        return step(self, number)

    Learner.step = signalled


def sigkill_in_the_second_save():
    """Kills the rank when it has written some of its tensors, but not all."""
    from torch.distributed.checkpoint import filesystem

    from trainstack_trainer.checkpoints import Checkpoints

    save, write, written = Checkpoints.save, filesystem._write_item, []

    def dying(*arguments, **keys):
        written.append(write(*arguments, **keys))
        if len(written) == 5:
            signal.raise_signal(signal.SIGKILL)
        return written[-1]

    def first_save(*arguments):
        checkpoint = save(*arguments)
        filesystem._write_item = dying
        return checkpoint

    Checkpoints.save = first_save

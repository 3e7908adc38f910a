"""`status --watch`: a live table, until every run has ended."""

import sys
import time
from dataclasses import replace

from trainstack.cli.live.board import Board
from trainstack.cli.live.display import Pipe, Screen
from trainstack.cli.state import Run, choose, deployed_runs
from trainstack.common.errors import TrainstackError

_POLL_SECONDS = 2


def follow(stack: str | None, name: str | None, every_point: bool) -> bool:
    """Watches one run or sweep, or all. Returns whether the stack had any runs."""
    is_first = True

    def load() -> dict[str, Run]:
        nonlocal is_first
        runs, was_first, is_first = deployed_runs(stack), is_first, False
        try:
            return choose(runs, name)
        except TrainstackError:
            if runs and was_first:
                raise
            return {}  # An `up` has yet to add it, or has removed it.

    board = Board(load, time.time)
    display = Screen(sys.stdout) if Screen.suits(sys.stdout) else Pipe(sys.stdout)
    while True:
        began = time.monotonic()
        board.look()
        rows = [replace(row, sweep=None) for row in board.rows()] if every_point else board.rows()
        display.show(rows, board.notice(), final=board.over)
        if board.over:
            return bool(rows)
        # A scheduler that is slow to answer is asked less often.
        time.sleep(max(_POLL_SECONDS, min(30, time.monotonic() - began)))

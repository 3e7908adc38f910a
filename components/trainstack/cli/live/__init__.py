"""`status --watch`: a live table, until every run has ended."""

import sys
import time

from trainstack.cli.live.board import Board
from trainstack.cli.live.display import Pipe, Screen
from trainstack.cli.state import deployed_runs

_POLL_SECONDS = 2


def follow(stack: str | None) -> bool:
    """Returns whether the stack had any runs."""
    board = Board(lambda: deployed_runs(stack), time.time)
    display = Screen(sys.stdout) if Screen.suits(sys.stdout) else Pipe(sys.stdout)
    while True:
        began = time.monotonic()
        board.look()
        display.show(board.rows(), board.notice(), final=board.over)
        if board.over:
            return bool(board.rows())
        # A scheduler that is slow to answer is asked less often.
        time.sleep(max(_POLL_SECONDS, min(30, time.monotonic() - began)))

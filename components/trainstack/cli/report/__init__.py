"""`report`: one self-contained HTML page about a stack's runs."""

import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainstack.cli.report.page import page
from trainstack.cli.report.results import gather
from trainstack.cli.state import deployed_runs, pulumi
from trainstack.common.errors import TrainstackError, count


def report(arguments: Namespace) -> None:
    runs = deployed_runs(arguments.stack)
    if not runs:
        raise TrainstackError("The stack has no runs to report on. `pulumi up` submits them.")
    stack = (arguments.stack or pulumi("stack", "--show-name").strip()).rpartition("/")[2]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(gather, runs, runs.values()))
    path = Path(arguments.output or f"report-{stack}.html")
    try:
        path.write_text(page(stack, results, time.time()), encoding="utf-8")
    except OSError as error:
        raise TrainstackError(f"Cannot write {path}: {error.strerror}. Name another file with -o.") from None
    print(f"Wrote {path}, with {count(len(results), 'run')}.")

"""`plan`: the table that ends a preview, from the stack file alone."""

import json
from argparse import Namespace

from trainstack.cli.render import plan_from_file
from trainstack.common.table import table
from trainstack.planning import cost_table


def plan(arguments: Namespace) -> None:
    stack = plan_from_file(arguments.stack)
    assert stack.target is not None
    rows = {key: cost_table.row(run, stack.target.price_per_hour(run)) for key, run in stack.runs.items()}
    total = cost_table.totals(rows.values())
    if arguments.json:
        print(json.dumps({"runs": rows, "totals": total}, indent=2, ensure_ascii=False))
    else:
        sweeps = {name: list(points) for name, points in stack.sweeps.items()}
        print(table(cost_table.cells(rows, sweeps)), cost_table.sentence(total), sep="\n")

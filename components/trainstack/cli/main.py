"""Parses the command line. Each command's module is loaded only when it is run."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from trainstack.common.errors import TrainstackError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trainstack", description="Sets up and watches what Pulumi launches.")
    parser.add_argument("--version", action="version", version=f"trainstack {metadata.version('trainstack')}")
    parser.add_argument("-s", "--stack", help="the stack (default: the one that Pulumi has selected)")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, summary: str, *, on_stack: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(function=function)
        if on_stack:
            sub.add_argument("-s", "--stack", default=argparse.SUPPRESS, help="default: the one Pulumi has selected")
        return sub

    init = command("init", "init:init", "make a project in a new or empty folder", on_stack=False)
    init.add_argument("directory", metavar="DIR")
    command("env", "environment:env", 'print the settings for eval "$(trainstack env)"', on_stack=False)
    command("install-pulumi", "install:install_pulumi", "put a Pulumi CLI into this environment", on_stack=False)
    command("doctor", "doctor:doctor", "check Pulumi, the backend, the stack and its scheduler; exit with 1 on a fault")
    command("schema", "schema:schema", "print a JSON Schema of stack files, for editors", on_stack=False)

    status = command("status", "watch:status", "show every run's state, progress and reason for waiting")
    status.add_argument("--json", action="store_true", help="print an object of runs by name")
    status.add_argument("-w", "--watch", action="store_true", help="a live table, until every run has ended")
    plan = command("plan", "plan:plan", "show what the stack file's runs need, and what they may cost")
    plan.add_argument("--json", action="store_true", help="print every run, and the totals")
    report = command("report", "report:report", "write one HTML page about the stack's runs")
    report.add_argument("-o", "--output", metavar="FILE", help="default: report-STACK.html")
    logs = command("logs", "watch:logs", "print a node's log")
    logs.add_argument("run", metavar="RUN")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    logs.add_argument("--node", type=int, default=0, metavar="N", help="default: 0")
    wait = command("wait", "watch:wait", "wait for runs to end; exit with 1 unless all completed")
    wait.add_argument("run", metavar="RUN", nargs="?", help="default: all")
    wait.add_argument("--timeout", metavar="DURATION", help="give up after this long, such as 30m")
    render = command("render", "render:render", "print what would be sent to the scheduler")
    render.add_argument("run", metavar="RUN", nargs="?", help="default: all")
    render.add_argument("--standalone", action="store_true", help="instead, a script that runs RUN on one machine")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    module, function = arguments.function.split(":")
    try:
        getattr(import_module(f"trainstack.cli.{module}"), function)(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TrainstackError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

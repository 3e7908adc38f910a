"""A program that installs packages from conda-forge into a prefix.

It runs as its own process and exits without Python's shutdown. rattler's threads may still be using Python objects
during that shutdown, which now and then ends a finished installation with a segmentation fault.
"""

import argparse
import asyncio
import os
import sys

import rattler

_CHANNELS = ["conda-forge"]


async def _install(prefix: str, specs: list[str], dependencies: bool) -> None:
    if dependencies:
        records = await rattler.solve(_CHANNELS, specs, virtual_packages=rattler.VirtualPackage.detect())
    else:
        (found,) = await rattler.Gateway().query(_CHANNELS, [rattler.Platform.current()], specs, recursive=False)
        builds = sorted(found, key=lambda record: record.build_number)
        records = list({record.name.normalized: record for record in builds}.values())
        if len(records) < len(specs):
            raise LookupError(f"one of {', '.join(specs)} has no build for {rattler.Platform.current()}")
    await rattler.install(records, prefix, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Installs packages from conda-forge into a prefix.")
    parser.add_argument("--no-deps", action="store_true")
    parser.add_argument("prefix")
    parser.add_argument("specs", nargs="+")
    arguments = parser.parse_args()
    try:
        asyncio.run(_install(arguments.prefix, arguments.specs, not arguments.no_deps))
    except Exception as error:  # rattler's errors have no common base.
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()

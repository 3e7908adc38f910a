"""Installs packages from conda-forge into a prefix."""

import argparse
import asyncio

import rattler

CHANNELS = ["conda-forge"]


async def install(prefix, specs, dependencies):
    if dependencies:
        records = await rattler.solve(CHANNELS, specs, virtual_packages=rattler.VirtualPackage.detect())
    else:
        (found,) = await rattler.Gateway().query(CHANNELS, [rattler.Platform.current()], specs, recursive=False)
        records = list({r.name.normalized: r for r in sorted(found, key=lambda r: r.build_number)}.values())
        if len(records) < len(specs):
            raise SystemExit(f"conda-forge lacks one of {', '.join(specs)}")
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-deps", action="store_true")
    parser.add_argument("prefix")
    parser.add_argument("specs", nargs="+")
    arguments = parser.parse_args()
    asyncio.run(install(arguments.prefix, arguments.specs, not arguments.no_deps))

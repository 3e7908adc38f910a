"""The modules that only some runs need.

Python compiles a module from the zip at every start, so these are imported where they are used. The zip may be gone by
then, or replaced by another release's, so a run that needs them also loads them as it starts.
"""

from __future__ import annotations

import importlib

from .manifest import Manifest


def load_what_the_run_needs(manifest: Manifest) -> None:
    is_needed = {
        "accelerate": manifest.launcher == "accelerate",
        "agent": manifest.launcher == "torchrun" and not manifest.without_agent,
        "nanotron": manifest.entry.get("kind") == "nanotron",
        "resume": manifest.resume,
        "setup_lines": manifest.setup,
    }
    for name in filter(is_needed.get, is_needed):
        importlib.import_module(f".{name}", __package__)

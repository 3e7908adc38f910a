"""The entry of a stack file's program, which has our provider plugin start while the rest of the program loads."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TYPE_CHECKING

import pulumi

from trainstack.components import sdk
from trainstack.components.resources import offer_plugin_to_inline_engines

if TYPE_CHECKING:
    from trainstack.components.program import Declared


def declare_stack(*, ignore: Collection[str] = ()) -> "Declared":
    """Declares what the stack's config describes, or nothing if any of it is wrong.

    `ignore` names config keys that the program reads itself. Any other unknown key is taken for a typo.
    """
    if not sdk.is_mocked() and pulumi.Config().get("runs"):
        # Pulumi would start the plugin only for the first resource. That and our imports take about equally long.
        with ThreadPoolExecutor(1) as loader:
            loader.submit(import_module, "trainstack.components.program")
            offer_plugin_to_inline_engines()
            pulumi.runtime.invoke("trainstack:index:start", {})
    from trainstack.components.program import declare_stack_file

    return declare_stack_file(ignore)

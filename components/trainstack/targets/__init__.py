"""The places where runs can go. Each is one folder, whose `__init__.py` has its `PLUGIN`, and one line below."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainstack.common.errors import Problem, TrainstackError, suggest
from trainstack.planning.connection import Connection
from trainstack.targets.base import TargetPlugin

if TYPE_CHECKING:
    from trainstack.planning.target import Target
    from trainstack.runs.scheduler import Scheduler
    from trainstack.spec.base import Model

TARGETS = {
    "local": "trainstack.targets.local",
    "kubeflow": "trainstack.targets.kubernetes.kubeflow",
    "volcano": "trainstack.targets.kubernetes.volcano",
    "volcengine": "trainstack.targets.volcengine",
    "slurm": "trainstack.targets.slurm",
    "airflow": "trainstack.targets.airflow",
}


def plugin(kind: str) -> TargetPlugin:
    if kind not in TARGETS:
        raise TrainstackError(f"This release of trainstack has no target `{kind}`. Upgrade trainstack.")
    found: TargetPlugin = import_module(TARGETS[kind]).PLUGIN
    return found


def option_models(section: str) -> "dict[str, type[Model]]":
    """The targets' own keys in a `run`, a `queue` or a `storage`, each with the model of what it holds."""
    declared = filter(None, (plugin(kind).options() for kind in TARGETS))
    return {options.key: model for options in declared if (model := getattr(options, section))}


def connect(connection: Connection) -> "Scheduler[Any]":
    """The scheduler that a connection leads to. It is not asked anything yet."""
    return plugin(connection.kind).scheduler(connection)


def parse_target(written: Any) -> "tuple[Target | None, list[Problem]]":
    """Reads `target`, which may be missing or just a kind."""
    from trainstack.planning.target import Target
    from trainstack.spec.base import snake_case, value_of
    from trainstack.spec.parsing import parse

    if isinstance(written, Target):
        return written, []
    keys = written if isinstance(written, Mapping) else {"kind": written}
    kind = str(value_of("kind", keys) or "local").lower()
    if kind not in TARGETS:
        return None, [Problem(("target", "kind"), f"unknown kind. {suggest(kind, TARGETS, 'kinds')}", kind)]
    settings = {key: value for key, value in keys.items() if snake_case(key) != "kind"}
    return parse(plugin(kind).settings(), {**settings, "kind": kind}, ("target",))

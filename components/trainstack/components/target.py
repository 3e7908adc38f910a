"""A component's `target`, whose settings may be Outputs of the resources that make the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pulumi

from trainstack import targets
from trainstack.common.names import PLACEHOLDER_NAME
from trainstack.components.late import Staged, is_late, split
from trainstack.components.problems import passphrase_problems, report, reported
from trainstack.planning.connection import is_file_content
from trainstack.planning.target import Target
from trainstack.spec.base import snake_case, value_of
from trainstack.spec.roles import secret_keys, stand_ins


@dataclass(frozen=True, eq=False)
class DeclaredTarget:
    settings: Staged[Target]
    """A setting that may be a secret keeps its stand-in here for good, so that no plan depends on a secret."""
    connection: Mapping[str, Any]
    """Its `Connection`, as an input."""
    outputs: tuple[tuple[str, int], ...] = ()
    """The connection's keys that were given as Outputs, with the identity of each."""

    @property
    def early(self) -> Target:
        return self.settings.early

    def leads_to_the_same_place(self, other: "DeclaredTarget") -> bool:
        """As far as can be told before its Outputs are known."""
        return self is other or self.early.connection() == other.early.connection()


def declare_target(written: Any) -> DeclaredTarget:
    keys = {snake_case(key): value for key, value in written.items()} if isinstance(written, Mapping) else {}
    kind = value_of("kind", keys) or "local"
    is_plain = not any(is_late(value) or is_file_content(value) for value in keys.values())
    if is_plain or (not is_late(kind) and str(kind).lower() not in targets.TARGETS):
        target = reported(targets.parse_target(written))
        return DeclaredTarget(Staged(target), target.connection().values)

    model = Target if is_late(kind) else targets.plugin(str(kind).lower()).settings()
    blanks = stand_ins(model)
    secrets = {
        key: pulumi.Output.secret(keys[key])
        for key in secret_keys(model)
        if is_late(keys.get(key)) or is_file_content(keys.get(key))
    }
    if secrets:
        report(passphrase_problems(("target", min(secrets))))
    staged = split(keys | {key: blanks[key] for key in secrets}, blanks, ("target",))
    settings = staged.map(lambda known: reported(targets.parse_target(known)))
    values = settings.map(lambda target: target.connection().values)
    connection = dict(values.early)
    for key, value in values.early.items():
        if values.late is not None and PLACEHOLDER_NAME in str(value):
            connection[key] = values.late[key]
    outputs = tuple((key, id(keys[key])) for key in connection if is_late(keys.get(key)) or key in secrets)
    return DeclaredTarget(settings, connection | secrets, outputs)

"""A run's secrets. Their names are part of its plan, and their values never are."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pulumi

from trainstack.common.errors import Location, Problem
from trainstack.components.late import is_late


def without_late_values(secrets: Any) -> Any:
    if isinstance(secrets, Mapping):
        return {name: "" if is_late(value) else value for name, value in secrets.items()}
    return secrets


def secret_inputs(given: Any, plain: Mapping[str, str]) -> dict[str, pulumi.Output[Any]]:
    late = {name: value for name, value in given.items() if is_late(value)} if isinstance(given, Mapping) else {}
    return {name: pulumi.Output.secret(late.get(name, value)) for name, value in plain.items()}


def passphrase_problems(path: Location) -> list[Problem]:
    """Pulumi accepts an empty passphrase, under which anyone can read the state's secrets."""
    passphrase = os.environ.get("PULUMI_CONFIG_PASSPHRASE")
    if passphrase is None and os.path.isfile(file := os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE", "")):
        passphrase = Path(file).read_text(errors="replace").strip()
    if passphrase != "":
        return []
    fix = "Give the stack a real one with `pulumi stack change-secrets-provider passphrase`."
    return [Problem(path, f"Pulumi's passphrase is empty, so these would not be secret in the state. {fix}")]

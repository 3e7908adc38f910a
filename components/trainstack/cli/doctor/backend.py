"""Checks that Pulumi can read its state."""

import json
import os
from typing import Any

from trainstack.cli.doctor.tools import output_of
from trainstack.cli.environment import logged_in_backend
from trainstack.common.errors import TrainstackError
from trainstack.planning.stack_file import Project

_FIXES = {
    "file": "Check that the folder is there, and that you may write in it.",
    "s3": "Check the bucket, its endpoint, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE.",
}


def backend_url(project: Project | None) -> str | None:
    """The backend that Pulumi would use: from the environment, else from Pulumi.yaml, else from the login."""
    declared = (project.settings.get("backend") or {}).get("url") if project else None
    return os.environ.get("PULUMI_BACKEND_URL") or declared or logged_in_backend()


def _ask(url: str, project: Project | None, *words: str) -> Any:
    fix = _FIXES.get(url.partition(":")[0], "Check its address, and run `pulumi login`.")
    command = ["pulumi", *words, "--json", "--non-interactive"]
    return json.loads(output_of(command, f"The backend is {url}. {fix}", project.root if project else None))


def without_project() -> str:
    """The backend check outside a project, where there are no stacks to list."""
    if not (url := backend_url(None)):
        return "none is chosen, so a new project keeps its state in its own .pulumi/"
    _ask(url, None, "whoami")
    return url


def stacks(project: Project) -> dict[str, bool]:
    """The project's stacks, each with whether it is the selected one."""
    url = backend_url(project)
    if not url and "PULUMI_ACCESS_TOKEN" in os.environ:
        url = "https://api.pulumi.com"
    if not url:
        raise TrainstackError("None is chosen. Run `pulumi login`, or give Pulumi.yaml a `backend`.")
    return {each["name"]: each["current"] for each in _ask(url, project, "stack", "ls")}


def salt(project: Project, stack: str) -> str | None:
    """The passphrase's salt as recorded in the stack's state at its last deployment."""
    command = ["pulumi", "stack", "export", "--stack", stack, "--non-interactive"]
    deployment = json.loads(output_of(command, "The stack's state cannot be read.", project.root))["deployment"] or {}
    found: str | None = (deployment.get("secrets_providers") or {}).get("state", {}).get("salt")
    return found

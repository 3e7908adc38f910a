"""The API cannot upload code, so the launcher, its manifest and a small snapshot travel in environment variables."""

import base64
import copy
import os
import shlex
from collections.abc import Mapping

from trainstack.archives.runtime import IMPORTS, UNPACK, inline_bundle
from trainstack.common.errors import TrainstackError
from trainstack.common.records import Document
from trainstack.runs.model import InlineArchive, Submission
from trainstack.targets.volcengine.api import keys
from trainstack.targets.volcengine.stored import VolcengineRequest

MAX_VARIABLES = 20
PART_CHARACTERS = 100_000  # Linux refuses a variable of 128 KiB.
_PART = "TRAINSTACK_PART_"
_GATHER = f'parcel = "".join(os.environ.pop(name) for name in sorted(os.environ) if name.startswith("{_PART}"))\n'


def command(python: str) -> str:
    return f"exec {shlex.quote(python)} -c {shlex.quote(IMPORTS + _GATHER + UNPACK)}"


def create_job_body(submission: Submission) -> Document:
    """The rendered request, with the payload and the secrets."""
    request, secrets = VolcengineRequest.of(submission.definition), submission.definition.secrets or {}
    archive = submission.definition.inline_archive or InlineArchive()
    body, manifest = copy.deepcopy(request.body), {**request.manifest, "output": submission.handle.output}
    runtime, text = body["RuntimeConfig"], inline_bundle(manifest, base64.b64decode(archive.content or ""))
    starts = range(0, len(text), PART_CHARACTERS)
    parts = [
        {"Name": f"{_PART}{index:02}", "Value": text[at : at + PART_CHARACTERS]} for index, at in enumerate(starts)
    ]
    private = {name: secrets[name] for name in manifest["secrets"]}
    if "url" in (manifest["code"] or {}):
        private |= {f"TRAINSTACK_STORE_{name.upper()}": value for name, value in store_keys(archive.keys).items()}
    hidden = [{"Name": name, "Value": value, "IsPrivate": True} for name, value in private.items()]
    runtime["Envs"] = [*runtime.get("Envs", []), *parts, *hidden]
    if len(runtime["Envs"]) > MAX_VARIABLES:
        numbers = f"{len(hidden)} secrets and {len(parts)} parts of code, and a job takes {MAX_VARIABLES} variables"
        raise TrainstackError(f"The run has {numbers}. Use fewer secrets, or less code.")
    if registry := request.registry:
        credential = {"RegistryUsername": registry["username"], "RegistryToken": secrets[registry["token"]]}
        runtime["Image"]["Credential"] = credential
    if any(each["Type"] == "Tos" for each in body.get("StorageConfig", {}).get("Storages", [])):
        own: Document = dict(zip(("AccessKey", "SecretAccessKey"), keys() or (), strict=False))
        body["StorageConfig"].setdefault("Credential", own or {"UseServiceLinkedRole": True})
    return dict(body)


def store_keys(given: Mapping[str, str] | None) -> Mapping[str, str]:
    """The keys for `code_store`. If it has none, it is on TOS and takes the user's own, which never enter the state."""
    if given:
        return given
    if not (pair := keys()):
        raise TrainstackError("`code_store` needs keys. Set VOLC_AK and VOLC_SK, or its `access_key` and `secret_key`.")
    token = os.environ.get("VOLCENGINE_SESSION_TOKEN")
    return {"access_key": pair[0], "secret_key": pair[1], **({"session_token": token} if token else {})}

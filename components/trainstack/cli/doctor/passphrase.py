"""Checks that there is a passphrase, and that it opens the stack."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainstack.cli.doctor.tools import output_of
from trainstack.cli.environment import activation
from trainstack.common.errors import TrainstackError

_VARIABLE, _FILE_VARIABLE = "PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"


def _find() -> tuple[str, str]:
    """The passphrase's source and its value. As in Pulumi, the variable wins over the file."""
    if _VARIABLE in os.environ:
        place, value = _VARIABLE, os.environ[_VARIABLE]
    elif place := os.environ.get(_FILE_VARIABLE, ""):
        try:
            value = Path(place).read_text(errors="surrogateescape").strip()
        except OSError as error:  # The variable's value is not shown: it may be the passphrase, put there by mistake.
            fix = f"Name the file that holds the passphrase, or unset it and run `{activation()}`."
            raise TrainstackError(f"{_FILE_VARIABLE} cannot be read: {error.strerror}. {fix}") from None
    else:
        raise TrainstackError(f"None is set. Run `{activation()}`, or set {_FILE_VARIABLE}.")
    if not value:
        raise TrainstackError(f"{place} is empty, which keeps nothing secret. Remove it, and run `{activation()}`.")
    return place, value


def source() -> str:
    return f"from {_find()[0]}"


def opens(document: Mapping[str, Any], url: str) -> str:
    """Checks that the passphrase opens the stack whose file is `document`, on the backend at `url`."""
    provider, salt = document.get("secretsprovider"), document.get("encryptionsalt")
    if provider not in (None, "default", "passphrase"):
        return f"not needed: the stack's secrets are under {str(provider).partition(':')[0]}"
    if not salt:
        return "not needed: the backend keeps the secrets" if url.startswith("http") else source()
    place, value = _find()
    if not shutil.which("pulumi"):
        return f"from {place}, but without Pulumi it cannot be tried"
    _try_salt(str(salt), value, f"The one from {place} does not open this stack. Use the one that it was made with.")
    return f"from {place}, and it opens the stack"


def _try_salt(salt: str, passphrase: str, fix: str) -> None:
    """Tests the passphrase in a temporary project, since Pulumi has no command that checks one and writes nothing."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Pulumi.yaml").write_text("name: doctor\nruntime: python\n")
        Path(folder, "Pulumi.trial.yaml").write_text(json.dumps({"encryptionsalt": salt}))
        env = {"PATH": os.environ["PATH"], "PULUMI_HOME": folder, "PULUMI_BACKEND_URL": "file://."}
        env |= {"HOME": folder, "USER": "doctor", _VARIABLE: passphrase}
        output_of(["pulumi", "stack", "init", "trial", "--non-interactive"], fix, Path(folder), env)

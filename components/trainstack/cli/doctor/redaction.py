"""No check prints a secret itself, but the errors of other programs and servers can repeat one."""

import contextlib
import os
import re
from pathlib import Path

_SECRET_NAME = re.compile(r"(PASSPHRASE|PASSWORD|TOKEN|SECRET|KEY|KEY_ID|_AK|_SK)$")
_SHORTEST = 6  # Blanking a shorter one out of ordinary words would give it away.


def redacted(text: str) -> str:
    values = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    with contextlib.suppress(OSError):
        values.append(Path(os.environ.get("PULUMI_CONFIG_PASSPHRASE_FILE", "")).read_text(errors="replace").strip())
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, "[secret]") if len(value) >= _SHORTEST else text
    text = re.sub(r"://[^/\s]*@", "://[secret]@", text)
    return re.sub(r"(?i)([?&][\w-]*(password|token|secret|key|sig|credential)[\w-]*=)[^&\s\"]+", r"\1[secret]", text)

"""Our runtime, a manifest and a snapshot as one piece of text, for jobs that can bring nothing but text."""

import base64
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

from trainstack.code.runtime import runtime_zip

ARCHIVE = "code.tar.gz"
UNPACK = """\
os.chdir(tempfile.mkdtemp(prefix="trainstack-"))
with open("runtime.zip", "wb") as file:
    file.write(base64.b64decode(parcel))
with zipfile.ZipFile("runtime.zip") as packed:
    packed.extractall(members=[name for name in packed.namelist() if "/" not in name])
os.execv(sys.executable, [sys.executable, os.path.abspath("runtime.zip"), "manifest.json"])
"""
"""Python that starts the launcher from the text in `parcel`, after `IMPORTS`."""
IMPORTS = "import base64, os, sys, tempfile, zipfile\n"


def parcel(manifest: Mapping[str, Any], archive: bytes = b"") -> str:
    """The manifest finds the snapshot under the relative path `ARCHIVE`."""
    stream = io.BytesIO(runtime_zip())
    with zipfile.ZipFile(stream, "a") as packed:
        packed.writestr(zipfile.ZipInfo("manifest.json"), json.dumps(manifest), zipfile.ZIP_DEFLATED)
        if archive:
            packed.writestr(zipfile.ZipInfo(ARCHIVE), archive)
    return base64.b64encode(stream.getvalue()).decode()

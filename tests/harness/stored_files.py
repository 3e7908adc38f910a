"""Stores what trainstack wrote without this machine's names, and puts it back in another place."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

_SUFFIX = ".in"
"""On every stored file, so that no formatter touches code whose digest is in the state."""


def keep(folder, patterns, destination):
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        stored = destination / f"{path.relative_to(folder)}{_SUFFIX}"
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(path.read_bytes() if path.suffix == ".gz" else _general(path.read_text(), folder).encode())


def _general(text, folder):
    # Pulumi notes which line of which file declared a resource.
    text = re.sub(r'("sourcePosition": ")[^"#]*/', r"\1project:///", text)
    text = re.sub(r'"(local|slurm)-[0-9a-f]{8}"', r'"\1-@SITE@"', text.replace(str(folder), "@FOLDER@"))
    return re.sub(rf'(?<=["(]){re.escape(socket.gethostname())}(?=[")\\])', "@HOST@", text)


def restore(fixture, folder):
    for stored in fixture.rglob(f"*{_SUFFIX}"):
        path, content = folder / stored.relative_to(fixture).with_suffix(""), stored.read_bytes()
        if path.suffix != ".gz":
            content = content.replace(b"@FOLDER@", bytes(folder)).replace(b"@HOST@", socket.gethostname().encode())
        if b"@SITE@" in content:
            content = content.replace(b"@SITE@", _site_digest(json.loads(content)).encode())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if content.startswith(b"#!"):
            path.chmod(0o755)


def _site_digest(state):
    """The ledger's key for a site depends on its folder. This is format 1's rule, and must not follow the product's."""
    (ledger,) = (each for each in state["checkpoint"]["latest"]["resources"] if each["type"].endswith(":Ledger"))
    (entry,) = ledger["inputs"]["sites"].values()
    return hashlib.sha256(json.dumps(entry, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:8]


def train(options, folder):
    """The loss at each step that the built-in trainer takes in the folder."""
    # PyTorch writes the checkpoint's path into it, so on Linux the folder goes by a name that is the same everywhere.
    output = "/proc/self/cwd" if sys.platform == "linux" else str(folder)
    words = [sys.executable, "-m", "trainstack_trainer", json.dumps(options | {"device": "cpu"})]
    environment = os.environ | {"TRAINSTACK_OUTPUT": output, "OMP_NUM_THREADS": "1"}
    subprocess.run(words, cwd=folder, env=environment, check=True)
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {str(line["step"]): line["loss"] for line in lines if "loss" in line}

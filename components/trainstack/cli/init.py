"""`init`: a new project, from the files in `template/`."""

import os
import re
import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from trainstack.cli.environment import activation, logged_in_backend
from trainstack.cli.schema import FILE_NAME, schema_text
from trainstack.common.errors import TrainstackError
from trainstack.common.names import slug

TEMPLATE = Path(__file__).with_name("template")
# Config in a namespace of a provider's name would become that provider's settings.
_PROVIDERS = ("trainstack", "kubernetes", "pulumi")


def init(arguments: Namespace) -> None:
    folder = Path(os.path.abspath(arguments.directory))
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - {".git", ".venv", ".DS_Store"}):
        raise TrainstackError(f"{folder} is not an empty folder, so nothing was written. Name a new or empty one.")
    name = slug(folder.name, 60)
    name = f"{name}-experiments" if name in _PROVIDERS else name
    for source in sorted(TEMPLATE.rglob("*.in")):
        destination = folder / str(source.relative_to(TEMPLATE).with_suffix("")).replace("dot-", ".")
        destination.parent.mkdir(parents=True, exist_ok=True)
        text = source.read_text().replace("@PROJECT@", f'"{name}"')
        if logged_in_backend():
            text = re.sub(r"^backend:.*\n", "", text, flags=re.MULTILINE)
        destination.write_text(text)
        if text.startswith("#!"):
            destination.chmod(0o755)
    (folder / FILE_NAME).write_text(schema_text(name))
    print(f"Made the project {name} in {folder}. To train:\n", *_next_steps(arguments.directory), sep="\n  ")


def _next_steps(directory: str) -> list[str]:
    tools = os.path.dirname(sys.executable)
    has_pulumi = shutil.which("pulumi") or shutil.which("pulumi", path=tools)
    return [
        f"cd {shlex.quote(directory)}",
        activation(),
        *([] if has_pulumi else ["trainstack install-pulumi"]),
        "pulumi stack init local",
        "pulumi up --policy-pack policy --policy-pack-config policy/limits.json",
    ]

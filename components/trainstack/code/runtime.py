"""The node launcher and the built-in workloads, as one file that Python can run."""

import functools
import io
import zipfile
from pathlib import Path

import trainstack_trainer

_MAIN = "from trainstack_trainer.node.launcher import main\n\nraise SystemExit(main())\n"


@functools.cache
def runtime_zip() -> bytes:
    package = Path(trainstack_trainer.__file__).parent
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in package.rglob("*.py")}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in sorted({"__main__.py": _MAIN.encode(), **files}.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return stream.getvalue()

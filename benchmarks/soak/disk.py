"""A small output disk that can be filled."""

import contextlib
import errno
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path


class Disk:
    """A tmpfs on a folder of ours, in the mount namespace of the process `holder`."""

    def __init__(self, folder: Path, holder: int) -> None:
        self.folder = folder
        self.path = Path(f"/proc/{holder}/root{folder}")
        self._enter = [] if holder == os.getpid() else ["nsenter", "--target", str(holder), "--mount", "--pid"]

    @contextlib.contextmanager
    def mounted(self) -> Iterator[None]:
        self.folder.mkdir()
        subprocess.run([*self._enter, "mount", "-t", "tmpfs", "-o", "size=32m", "soak", self.folder], check=True)
        try:
            yield
        finally:
            subprocess.run([*self._enter, "umount", "--lazy", self.folder], check=True)

    @contextlib.contextmanager
    def full(self) -> Iterator[None]:
        """Whatever is freed meanwhile is taken too."""
        path, over = self.path / "ballast", threading.Event()

        def keep_full() -> None:
            while not over.wait(0.005):
                _fill(path)

        _fill(path)
        filler = threading.Thread(target=keep_full)
        filler.start()
        try:
            yield
        finally:
            over.set()
            filler.join()
            path.unlink()


def _fill(path: Path) -> None:
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 16))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

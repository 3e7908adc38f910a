"""Makes git repositories and their files for tests."""

import os
import subprocess

_SETTINGS = ("user.name=Ada", "user.email=ada@example.com", "protocol.file.allow=always")


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *words):
    command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *map(str, words)]
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files):
    """Commits these files even if they are ignored, and returns the commit. The repository is made if need be."""
    write_files(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", "--force", *files)
    git(folder, "commit", "-qm", "A change")
    return git(folder, "rev-parse", "HEAD")

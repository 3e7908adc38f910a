import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from trainstack import RunSpec
from trainstack.archives import snapshot
from trainstack.archives.run_files import RunFileReader
from trainstack.common.errors import TrainstackError
from trainstack.common.files import mark_output


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(root, **keys):
    return RunFileReader(root).read(RunSpec(**({"module": "train", "code": "."} | keys)))


def packed(code):
    stream = io.BytesIO()
    snapshot.pack(Path(code.folder), code.files, code.digest, stream)
    return stream.getvalue()


def test_ignore_files_work_as_they_do_for_git(tmp_path):
    names = ["a.py", "a.log", "keep.log", "data/x", "src/data/y", "src/b.log", "src/b.tmp", "src/deep/c.py", "out/z.py"]
    make(tmp_path, dict.fromkeys(names, ""))
    make(
        tmp_path, {".gitignore": "*.log\r\n!keep.log\n/data\nout/\n!out/z.py\n\\\n", "src/.gitignore": "*.tmp\n!b.log"}
    )
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for folder in (".", "src"):
        listing = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
        expected = subprocess.run(listing, cwd=tmp_path / folder, capture_output=True, text=True).stdout.split()
        assert sorted(read(tmp_path, code=folder)[0].code.files) == sorted(expected)
    assert list(read(tmp_path, code="out")[0].code.files) == ["z.py"]


def test_our_ignore_file_has_the_last_word_and_our_own_files_stay_out(tmp_path):
    ours = [".pulumi/stacks/a.json", "stacks/Pulumi.dev.yaml", "home/passphrase", "env/pyvenv.cfg", "__pycache__/a.pyc"]
    make(tmp_path, dict.fromkeys(["a.py", "notes.md", "made.py", "results/model.pt", *ours], ""))
    make(tmp_path, {".gitignore": "made.py", ".trainstackignore": "*.md\n!made.py\n.*ignore"})
    mark_output(tmp_path / "results")
    assert sorted(read(tmp_path)[0].code.files) == ["a.py", "made.py"]


def test_a_snapshot_is_the_same_on_every_checkout(tmp_path):
    make(tmp_path / "a", {"train.py": "1", "lib/ü.py": "2"})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b" / "train.py", (0, 0))
    (tmp_path / "b" / "train.py").chmod(0o600)
    first, second = (read(tmp_path / name)[0].code for name in "ab")
    assert first.digest == second.digest and packed(first) == packed(second)
    (tmp_path / "b" / "train.py").chmod(0o700)
    assert read(tmp_path / "b")[0].code.digest != first.digest


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, {"src/a.py": "", "lib/b.py": "shared"})
    (tmp_path / "src" / "lib").symlink_to("../lib")
    (tmp_path / "src" / "again").symlink_to(".")
    with tarfile.open(fileobj=io.BytesIO(packed(read(tmp_path, code="src")[0].code))) as archive:
        assert archive.getnames() == ["a.py", "lib/b.py"] and archive.extractfile("lib/b.py").read() == b"shared"


def test_code_that_changes_after_planning_is_not_packed(tmp_path):
    make(tmp_path, {"a.py": "planned"})
    code = read(tmp_path)[0].code
    make(tmp_path, {"a.py": "edited"})
    with pytest.raises(TrainstackError, match="changed while Pulumi was running"):
        packed(code)


def test_too_large_a_folder_is_refused_with_its_largest_files(tmp_path):
    make(tmp_path, {"a.py": "", "data/big.bin": "", "bigger.pt": ""})
    os.truncate(tmp_path / "data" / "big.bin", 100 * 2**20)
    os.truncate(tmp_path / "bigger.pt", 200 * 2**20)
    (problem,) = read(tmp_path)[1]
    assert "holds 256.0 MiB. Largest: bigger.pt (200.0 MiB), data/big.bin (100.0 MiB)" in problem.message


def test_scripts_are_found_or_missed_at_planning(tmp_path):
    make(tmp_path, {"src/train.py": "", "src/other.py": "", "src/hidden.py": "", ".gitignore": "hidden.py"})
    for script in ("train.py", "./src/train.py"):
        assert read(tmp_path, module=None, code="src", script=script)[0].script == "train.py"
    alone = read(tmp_path, module=None, code=None, script="src/train.py")[0]
    assert (alone.script, list(alone.code.files)) == ("train.py", ["train.py"])
    assert "Did you mean `train.py`?" in read(tmp_path, module=None, code="src", script="trian.py")[1][0].message
    assert "it is ignored" in read(tmp_path, module=None, code="src", script="hidden.py")[1][0].message

import hashlib
import io
import tarfile

import pytest

from trainstack_trainer.node.code import tree_digest, unpack
from trainstack_trainer.node.errors import Failure


def snapshot(folder, files, kind=tarfile.REGTYPE):
    listing = {}
    with tarfile.open(folder / "code.tar.gz", "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.type, member.size, member.mode = kind, len(content), 0o755 if name.endswith(".sh") else 0o644
            tar.addfile(member, io.BytesIO(content))
            listing[name] = ("x" if name.endswith(".sh") else "-") + hashlib.sha256(content).hexdigest()
    return {"archive": str(folder / "code.tar.gz"), "digest": tree_digest(listing)}


def test_the_digest_s_definition():
    assert tree_digest({"b": "x22", "a/\udcff": "-11"}) == hashlib.sha256(b"a/\xff\0-11\nb\0x22\n").hexdigest()


def test_nodes_share_one_copy_that_keeps_what_they_write(run):
    files = {"go.sh": b'#!/bin/sh\necho "$PYTHONPATH" >>tries; exit 1', "é dir/a\nb": b""}
    code = snapshot(run.folder, files)
    run.set(code=code, nodes=3, entry={"kind": "command", "argv": ["./go.sh"]}, env={"PYTHONPATH": "/theirs"})
    assert [node.wait() for node in [run.start(node) for node in range(3)]] == [1, 1, 1]
    (run.folder / "code.tar.gz").unlink()
    run.finish()
    (folder,) = run.output.glob("*code-*")
    assert folder.name == f"code-{code['digest'][:12]}"
    assert (folder / "tries").read_text().count(f"{folder}:/theirs:") == 4


@pytest.mark.parametrize(
    ("name", "kind", "error"),
    [("../outside", tarfile.REGTYPE, "unsafe path"), ("link", tarfile.SYMTYPE, "not a regular file")],
)
def test_only_regular_files_inside_the_folder_are_accepted(tmp_path, name, kind, error):
    with pytest.raises(Failure, match=error):
        unpack(**snapshot(tmp_path, {name: b""}, kind), output=str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["code.tar.gz"]


def test_changed_or_damaged_code_is_refused(tmp_path):
    code = snapshot(tmp_path, {"a.py": b"previewed"})
    snapshot(tmp_path, {"a.py": b"changed"})
    with pytest.raises(Failure, match="has digest"):
        unpack(**code, output=str(tmp_path))
    (tmp_path / "code.tar.gz").write_bytes((tmp_path / "code.tar.gz").read_bytes()[:50])
    with pytest.raises(Failure, match="cannot unpack"):
        unpack(**code, output=str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["code.tar.gz"]

"""Writes the cluster's two images, and the base spec that fills them.

usage: ctr oci spec | images.py FOLDER TRAINER_IMAGE

The trainer image is a few links and a PATH. containerd's base spec mounts the machine's /usr and this Python
environment read-only in every container, so a pod needs no volume for them. The checkout's sources are left out on
purpose: a job must bring the launcher with it.
"""

import hashlib
import io
import json
import shutil
import sys
import tarfile
from pathlib import Path

# The environment is mounted here too, since a pod's own /tmp hides that of a checkout which is under /tmp.
ENVIRONMENT = "/opt/venv"


def entry(name, data=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def archive(entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def image(name, config, entries):
    """A one-layer archive for `ctr images import`."""
    layer = archive(entries)
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    documents = {
        "config.json": {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs},
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
    }
    return archive([entry("layer.tar", layer), *(entry(k, json.dumps(v).encode()) for k, v in documents.items())])


def main(folder, trainer_image):
    pause = [entry("pause", Path(shutil.which("catatonit")).read_bytes(), mode=0o755)]
    (folder / "pause.tar").write_bytes(image("localhost/pause:test", {"Entrypoint": ["/pause", "-P"]}, pause))

    trainer = [
        *(entry(name, type=tarfile.DIRTYPE, mode=0o755) for name in ("etc", "root", "usr")),
        entry("tmp", type=tarfile.DIRTYPE, mode=0o1777),
        *(entry(name, type=tarfile.SYMTYPE, linkname=f"usr/{name}") for name in ("bin", "sbin", "lib", "lib64")),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\n"),
    ]
    config = {"Env": [f"PATH={ENVIRONMENT}/bin:/usr/bin:/usr/sbin"], "Cmd": ["python"]}
    (folder / "trainer.tar").write_bytes(image(trainer_image, config, trainer))

    spec = json.load(sys.stdin)
    spec["process"].pop("rlimits", None)
    sources = {path: path for path in ("/usr", "/etc/alternatives", sys.base_prefix, sys.prefix)}
    for path, source in (sources | {ENVIRONMENT: sys.prefix}).items():
        spec["mounts"].append({"destination": path, "source": source, "type": "bind", "options": ["rbind", "ro"]})
    (folder / "base-spec.json").write_text(json.dumps(spec))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

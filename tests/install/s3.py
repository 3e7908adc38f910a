"""SeaweedFS, a real S3-compatible server, on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
import psutil
from botocore import config, exceptions

from tests.harness.waiting import eventually

_TESTBED = Path(__file__).parents[1] / "testbed" / "kubernetes"
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-access-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret-key"}
_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def _weed():
    """The test cluster's own, which is installed here if that has never been built."""
    version = re.search(r"^SEAWEEDFS=(.+)", (_TESTBED / "common.sh").read_text(), re.M)[1]
    cache = Path(os.environ.get("TRAINSTACK_TEST_CACHE") or Path.home() / ".cache" / "trainstack-testbed")
    prefix = cache / f"seaweedfs-{version}"
    if not (prefix / ".whole").exists():
        prefix.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "trainstack.cli.conda", prefix, f"seaweedfs=={version}"], check=True)
        (prefix / ".whole").touch()
    return prefix / "bin" / "weed"


def _free_ports(number):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(number)]


class S3Server:
    bucket = "state"

    def __init__(self, folder):
        self._folder, self._ports = folder, dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        settings = config.Config(s3={"addressing_style": "path"}, retries={"total_max_attempts": 1}, proxies={})
        session = boto3.Session(*KEYS.values(), region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint, config=settings)

    def __enter__(self):
        with contextlib.ExitStack() as opened:
            sockets = opened.enter_context(tempfile.TemporaryDirectory())  # A socket's path must be short.
            log = opened.enter_context((self._folder / "log").open("w"))
            self._process = subprocess.Popen(self._command(sockets), cwd=self._folder, env=KEYS, stdout=log, stderr=log)
            opened.enter_context(self._process)
            opened.callback(self._process.kill)
            eventually(self._takes_objects, "the S3 server", pause=0.3)
            listening = [each for each in psutil.Process(self._process.pid).net_connections() if not each.raddr]
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *_):
        self._opened.close()

    def _command(self, sockets):
        return [
            *(_weed(), "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"),
            *("-volume.minFreeSpace=100MiB", "-s3", "-s3.port.iceberg=0"),
            *(f"-{part}.localSocket={sockets}/{part}" for part in ("filer", "s3")),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]

    def _takes_objects(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(exceptions.BotoCoreError, exceptions.ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"yes")
        return None

    def backend(self, prefix):
        return f"s3://{self.bucket}/{prefix}?endpoint={self.endpoint}&s3ForcePathStyle=true&region=us-east-1"

    def keys(self, prefix):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix)["Contents"]]

"""Starts a job's replicas as processes on this machine."""

import contextlib
import json
import random
import socket
import subprocess
import sys
from pathlib import Path

from tests.testbed.volcengine import catalogue
from tests.testbed.volcengine.protocol import now

HOST = "127.0.0.1"


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it before the job listens."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port


def job_environment(job):
    runtime = job["RuntimeConfig"]
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    variables |= {variable["Name"]: variable.get("Value", "") for variable in runtime.get("Envs", [])}
    variables |= {
        "MLP_TASK_ID": job["Id"],
        "MLP_TASK_NAME": job["Name"],
        "MLP_TASK_OWNER": job["CreatedBy"],
        "MLP_TASK_IMAGE": runtime["Image"]["Url"],
        "MLP_HOST": HOST,
        "MLP_PRIMARY_HOST": HOST,
        "MLP_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for role in job["ResourceConfig"]["Roles"]:
        claim, count = catalogue.claim(role["Resource"]), role["Replicas"]
        values = {"NUM": count, "GPU": int(claim["GpuCount"]), "CPU": int(claim["Cpu"])}
        values |= {"MEM": int(claim["MemoryGiB"] * 1024)}
        values |= dict.fromkeys(["ALL_HOSTS", "ALL_PRIMARY_HOSTS"], ",".join([HOST] * count))
        for index in range(count):
            values |= {f"{index}_HOST": HOST, f"{index}_PRIMARY_HOST": HOST, f"{index}_PORT": free_port()}
        variables |= {f"MLP_{role['Name'].upper()}_{key}": str(value) for key, value in values.items()}
    return variables


class Replica:
    def __init__(self, job, role, index, environment, scratch):
        name = f"{job['Id']}-{role['Name']}-{index}"
        folder = scratch / name
        own = {"HOME": folder / "home", "TMPDIR": folder / "tmp", "MLP_LOG_PATH": folder / "logs"}
        for path in own.values():
            path.mkdir(parents=True)
        environment = {key: str(path) for key, path in own.items()} | environment
        environment |= {"MLP_ROLE": role["Name"], "MLP_ROLE_INDEX": str(index)}
        spec, self.output = folder / "spec.json", folder / "output"
        spec.write_text(json.dumps({"command": job["RuntimeConfig"]["Command"], "environment": environment}))
        with self.output.open("wb") as output:
            self._container = subprocess.Popen(
                [sys.executable, "-I", Path(__file__).with_name("container.py"), spec],
                env={},
                cwd=own["HOME"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )
        self.document = {
            "Id": name,
            "Name": f"{role['Name']}-{index}",
            "Index": str(index),
            "Ips": {"HostIp": HOST, "PrimaryIp": HOST},
            "ResourceClaim": role["Resource"],
            "CreateTime": now(),
            "Status": {"State": "Running", "StartTime": now()},
        }

    def poll(self):
        code = self._container.poll()
        if code is not None and not self._container.stdin.closed:
            self._container.stdin.close()
            self.document["Status"].update(State="Failed" if code else "Completed", ExitCode=code, EndTime=now())
        return code

    def terminate(self):
        self._send(b"T")

    def kill(self):
        self._send(b"K")
        self._container.wait()
        self.poll()

    def _send(self, order):
        if self.poll() is None:
            with contextlib.suppress(BrokenPipeError):
                self._container.stdin.write(order)


def launch(job, scratch):
    for storage in job.get("StorageConfig", {}).get("Storages", []):
        if storage["Type"] == "Vepfs":
            Path(storage["MountPath"]).mkdir(parents=True, exist_ok=True)
    environment = job_environment(job)
    for role in job["ResourceConfig"]["Roles"]:
        for index in range(role["Replicas"]):
            yield Replica(job, role, index, environment, scratch)

"""A Slurm controller in memory, for what the real one cannot be made to do on cue."""

import json
import time

from trainstack.planning.connection import Connection
from trainstack.runs.model import JobDefinition, Scheduling

CONNECTION = Connection({"kind": "slurm", "host": "", "ssh_config": "", "python": "python3"})


class Controller:
    """Answers the agent's commands."""

    def __init__(self):
        self.jobs, self.accounts, self.next_id = {}, [], 40
        self.cancels_to_lose, self.comeback = 0, None
        self.calls, self.first_state = [], "RUNNING"

    def run(self, words, script="", secrets=None, hold=None):
        self.calls.append(words[0])
        if "--test-only" in words or words[0] in ("sinfo", "scontrol", "sacctmgr"):
            return 0, "", ""
        if words[0] == "sbatch":
            self.environment = secrets
        return 0, getattr(self, words[0])(*words[1:]) or "", ""

    def sbatch(self, *flags):
        given = dict(flag[2:].split("=", 1) for flag in flags if "=" in flag)
        self.jobs[str(self.next_id)] = [self.first_state, "None", given["job-name"], given["comment"]]
        self.next_id += 1
        return str(self.next_id - 1)

    def scancel(self, *words):
        self.cancels_to_lose -= 1
        for job in (self.jobs[word] for word in words if word in self.jobs):
            if self.cancels_to_lose < 0 and ("--state=PENDING" not in words or job[0] == "PENDING"):
                job[0] = "CANCELLED"

    def squeue(self, *_):
        if self.comeback and time.monotonic() > self.comeback:
            self.jobs["40"][0], self.comeback = "PENDING", None
        return "\n".join("|".join([number, *job]) for number, job in self.jobs.items())

    def sacct(self, *_):
        return "\n".join(self.accounts)

    def live(self):
        return [number for number, job in self.jobs.items() if job[0] != "CANCELLED"]


def definition(folder, run="a"):
    identity = CONNECTION, "stack", f"test-{run}", run, "f" * 32, str(folder)
    request, scheduling = json.dumps({"manifest": {"code": None}}), Scheduling({"retries": 0, "suspend": False})
    return JobDefinition(*identity, scheduling=scheduling, ledger="ledger", request=request, script="")

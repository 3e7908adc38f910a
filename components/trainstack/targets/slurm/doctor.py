"""Checks the login node, the controller and the accounting."""

import re
from collections.abc import Iterator

from trainstack.common.checks import Caution, Check
from trainstack.common.errors import TrainstackError, suggest
from trainstack.planning.stack import StackPlan
from trainstack.targets.slurm.accounting import rows
from trainstack.targets.slurm.scheduler import SlurmScheduler
from trainstack.targets.slurm.shell import Shell
from trainstack.targets.slurm.site import Site, python_fault
from trainstack.targets.slurm.target import SlurmTarget

_OLDEST_TESTED = "22.05"


def checks(target: SlurmTarget, stack: StackPlan) -> Iterator[Check]:
    shell = Shell(target.connection())
    makes_queues = any(not queue.spec.existing for queue in stack.queues.values())
    yield Check("login", lambda: f"{shell.call('user')} on {target.host or 'this machine'}")
    yield Check("version", lambda: _version(shell), needs=("login",))
    yield Check("launcher", lambda: _python(target, shell), needs=("login",))
    yield Check("scheduler", lambda: _controller(target, shell), needs=("login",))
    yield Check("accounting", lambda: _accounting(shell, makes_queues), needs=("scheduler",))


def _version(shell: Shell) -> str:
    _, printed, errors = shell.run("sbatch", "--version")
    if not (found := re.search(r"(\d\d\.\d\d)\S*", printed)):
        raise TrainstackError(f"`sbatch --version` says: {errors or printed}. Use a login node, or `target.host`.")
    if found[1] < _OLDEST_TESTED:
        raise Caution(f"Slurm {found[0]} is older than {_OLDEST_TESTED}, the oldest tested. Try a short run first.")
    return f"Slurm {found[0]}"


def _python(target: SlurmTarget, shell: Shell) -> str:
    if fault := python_fault(shell, target.python):
        raise Caution(fault)
    return f"`{target.python}` can start it"


def _controller(target: SlurmTarget, shell: Shell) -> str:
    SlurmScheduler(target.connection()).prepare()
    site = Site(shell, target.cluster or shell.call("usual_options").get("clusters", ""))
    if not (partitions := list(site.partitions)) and site.cluster:
        raise TrainstackError(f"Cluster {site.cluster} shows no partitions. `sacctmgr show clusters` lists the names.")
    for name in (target.partition or "").split(","):
        if name and name not in partitions:
            hint = suggest(name, partitions, "partitions")
            raise TrainstackError(f"There is no partition {name}. Mend `target.partition`. {hint}")
    answer = f"the controller answers, with the partitions {', '.join(partitions)}"
    kill_wait = site.config.get("KillWait")
    return f"{answer}; at a time limit, workers have {kill_wait} to save (KillWait)" if kill_wait else answer


def _accounting(shell: Shell, makes_queues: bool) -> str:
    user = shell.call("user")
    found = rows(shell, "user", user, fields=["DefaultAccount", "AdminLevel"])
    if found is None and makes_queues:
        raise TrainstackError("A queue is a QOS or an account, and this cluster has no accounting. Remove `queues`.")
    if found is None:
        return "none on this cluster"
    if not found:
        raise Caution(f"{user} has no account. If Slurm refuses your jobs, ask an administrator for one.")
    if makes_queues and user != "root" and found[0]["AdminLevel"] == "None":
        raise Caution(f"{user} is no administrator, and may be refused new queues. Name yours with `existing`.")
    return f"{user} has the account {found[0]['DefaultAccount']}"

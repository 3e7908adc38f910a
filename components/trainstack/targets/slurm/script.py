"""The sbatch script. It names no folder, so that it is the same for every checkout and needs no quoting of paths."""

import math
import re
import shlex

from trainstack.planning.plan import RunPlan
from trainstack.planning.target import host_path
from trainstack.spec.parsing import options
from trainstack.targets.slurm.options import Cluster, QueueOptions, RunOptions

_START = """\
TRAINSTACK_MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Below the ports that the kernel gives to outgoing connections, and different for each job on a node.
TRAINSTACK_MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000))
while (: <"/dev/tcp/127.0.0.1/$TRAINSTACK_MASTER_PORT") 2>/dev/null; do ((TRAINSTACK_MASTER_PORT += 1)); done
export TRAINSTACK_MASTER_ADDR TRAINSTACK_MASTER_PORT

stopping=
trap 'stopping=1; echo "$SECONDS" >"$TRAINSTACK_FILES/stopped-$SLURM_JOB_ID"' TERM
"""
_CONTINUE = """\
# Shortly before the time limit: let the workers save, and go on in a further allocation.
trap '((${{SLURM_RESTART_COUNT:-0}} < {times})) && stopping=requeue && scancel --signal=TERM "$SLURM_JOB_ID"' USR1
"""
_LOOP = """
for ((failures = 0; ; failures++)); do
  export TRAINSTACK_RESTART=$((${{SLURM_RESTART_COUNT:-0}} + failures))
  srun --ntasks-per-node=1 --cpus-per-task={cpus} --kill-on-bad-exit=1 \\
    {launch} "$TRAINSTACK_FILES/runtime.zip" "$TRAINSTACK_FILES/manifest.json" &
  while wait "$!"; code=$?; kill -0 "$!" 2>/dev/null; do :; done
  ((code == 0)) && exit 0
  [[ $stopping == requeue ]] && exec scontrol requeue "$SLURM_JOB_ID"
  [[ $stopping ]] || ((failures >= $(<"$TRAINSTACK_FILES/retries"))) && exit "$code"
done
"""


def minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)


def directives(cluster: Cluster, run: RunPlan) -> dict[str, str]:
    """The options of sbatch, by their long names. One with an empty value is a switch."""
    spec, chosen = run.spec, options(RunOptions, run.spec.slurm)
    placed = {key: getattr(chosen, key) or getattr(cluster, key) for key in ("partition", "account", "qos")}
    if run.queue:
        placed[options(QueueOptions, run.queue.spec.slurm).kind] = run.queue.name
    gpus = ":".join(filter(None, ["gpu" if cluster.gpu_flag == "gres" else "", run.gpu_type, str(spec.node_gpus)]))
    limit = spec.time_limit and minutes(spec.time_limit.total_seconds())
    found = {
        **placed,
        "nodes": spec.node_count,
        "ntasks-per-node": 1,  # One launcher a node, which sees all of the node's GPUs.
        "cpus-per-task": math.ceil(spec.cpus_per_node or spec.node_processes),
        cluster.gpu_flag: spec.node_gpus and gpus,
        "mem": spec.memory_per_node and f"{math.ceil(spec.memory_per_node / 2**20)}M",
        "time": limit and f"{limit // 1440}-{limit // 60 % 24:02}:{limit % 60:02}:00",
        "nice": -run.priority if isinstance(run.priority, int) else None,
        "constraint": chosen.constraint,
        "exclude": ",".join(chosen.exclude),
        "nodelist": ",".join(chosen.nodelist),
        "reservation": chosen.reservation,
        "exclusive": chosen.exclusive,
        "mail-user": chosen.mail,
        "mail-type": chosen.mail and chosen.mail_on,
        "signal": chosen.continuations and f"B:USR1@{chosen.warning_seconds}",
        "requeue": "no-requeue" not in chosen.directives,
        "open-mode": "append",
        **{name: {"true": True, "false": False}.get(value, value) for name, value in chosen.directives.items()},
    }
    other = chosen.directives.get("gres", "none")
    if cluster.gpu_flag == "gres" and spec.node_gpus and other != "none" and not re.search(r"\bgpu\b", other):
        found["gres"] = f"{gpus},{other}"
    return {name: "" if value is True else str(value) for name, value in found.items() if value}


def script(cluster: Cluster, run: RunPlan) -> str:
    chosen, asked = options(RunOptions, run.spec.slurm), directives(cluster, run)
    lines = ["#!/bin/bash", *(_directive(name, value) for name, value in asked.items()), ""]
    lines += [': "${TRAINSTACK_FILES:?names the folder of this script, and is set at submission}"']
    lines += [f"module load {shlex.join(chosen.modules)} || exit"] if chosen.modules else []
    further = _CONTINUE.format(times=chosen.continuations) if chosen.continuations else ""
    return (
        "\n".join([*lines, _START]) + further + _LOOP.format(cpus=asked["cpus-per-task"], launch=_launch(cluster, run))
    )


def _directive(name: str, value: str) -> str:
    quoted = f'"{value}"' if set(value) & set(" #'") else value
    return f"#SBATCH --{name}{'=' if value else ''}{quoted}"


def _launch(cluster: Cluster, run: RunPlan) -> str:
    if not (cluster.container and run.spec.image):
        return shlex.quote(cluster.python)
    binds = "".join(
        f",{host_path(mount.spec)}:{mount.mount}{':ro' if mount.spec.read_only else ''}" for mount in run.mounts
    )
    mounts = '"$TRAINSTACK_OUTPUT:$TRAINSTACK_OUTPUT"' + (shlex.quote(binds) if binds else "")
    image, python = run.spec.image, shlex.quote(run.spec.launcher_python)
    if cluster.container == "pyxis":
        named = re.sub(r"^(\w[\w-]*[.:][^/#]+)/", r"\1#", image)  # Enroot parts the registry from the rest with a #.
        return f"--container-image={shlex.quote(named)} --container-mounts={mounts} \\\n    {python}"
    source = image if image.startswith("/") or "://" in image else f"docker://{image}"
    gpus = " --nv" if run.spec.node_gpus else ""
    return f"apptainer exec{gpus} --bind {mounts} {shlex.quote(source)} \\\n    {python}"

"""Mistakes in how a run's processes are started: a launcher inside a launcher, and two runs pinned to one GPU."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainstack.common.errors import Problem
from trainstack.planning.plan import RunPlan
from trainstack_trainer.node.process_list import SHELLS

_LAUNCHER_MODULES = (
    r"torch\.distributed\.(?:run|launch)|accelerate\.commands\.launch|deepspeed\.launcher\.(?:runner|launch)"
)
# A launcher as a command's program, perhaps after variables and after programs that only run another.
_LAUNCHER = re.compile(
    r"\s*(?:(?:\w+=\S*|exec|env|time|nohup|(?:uv|poetry|pdm|pixi) run) +)*(?:\S*/)?"
    rf"(?:(torchrun|accelerate launch|deepspeed)|python[\d.]* (?:-u )?-m ({_LAUNCHER_MODULES}))(?=\s|$)"
)
_LARGEST_SCRIPT_BYTES = 64 * 1024
_DEVICE = re.compile(r"\d+|(?:GPU|MIG)-[\w/-]+")


def nested_launcher(plan: RunPlan) -> Iterator[Problem]:
    """Refuses an entry that starts ranks, where the run's launcher would start that entry several times on a node."""
    spec = plan.spec
    if spec.started_by == "none" or spec.node_processes == 1 or not (spec.command or spec.module):
        return
    words = [*spec.command, *spec.args] if spec.command else ["python", "-m", str(spec.module)]
    text = _shell_text(words, plan.run_files.code.folder if plan.run_files.code else None)
    if found := _LAUNCHER.match(" ".join(words)) or _launcher_in(text):
        cause = f"`{found[1] or found[2]}` starts ranks itself, and it would be started {spec.node_processes} times"
        fix = "Set `launcher: none`, or give only the training program as the run's `script` or `module`."
        yield Problem.on_start((spec.entry,), f"{cause} on each node, so the run would train as many times. {fix}")


@functools.lru_cache(16)  # The points of a sweep mostly share one script.
def _launcher_in(shell_text: str) -> re.Match[str] | None:
    if "LOCAL_RANK" in shell_text:  # It may start its launcher only when it has not been started by one.
        return None
    commands = re.split(r"[;&|(\n]", re.sub(r"(?m)(^|\s)#.*", "", shell_text))
    return next(filter(None, map(_LAUNCHER.match, commands)), None)


def _shell_text(words: Sequence[str], code_folder: str | None) -> str:
    """What a command has a shell run: the text after `-c`, or that of a script in the run's code."""
    by_shell = posixpath.basename(words[0]) in SHELLS and len(words) > 1
    if by_shell and re.fullmatch(r"-\w*c", words[1]):
        return "".join(words[2:3])
    if code_folder and (by_shell or words[0].endswith(".sh")):
        script = Path(code_folder, words[1] if by_shell else words[0])
        with contextlib.suppress(OSError, ValueError):
            if script.is_file() and script.stat().st_size <= _LARGEST_SCRIPT_BYTES:
                return script.read_text(errors="replace")
    return ""


class PinnedGpus:
    """The GPUs that the runs on one machine name in `env`. The local scheduler does not keep such runs apart."""

    def __init__(self) -> None:
        self._holders: dict[str, str] = {}
        """By device, the key of a run that names it."""
        self._earlier: dict[str, frozenset[str]] = {}
        """By a run's key, the names of the runs and sweeps that complete before it starts."""
        self._keys: dict[str, frozenset[str]] = {}
        """By such a name, the keys of its runs."""

    def add(self, plan: RunPlan) -> Iterator[Problem]:
        """Warns if a run that was added before names one of this run's GPUs, and may run beside it."""
        earlier = frozenset(plan.after)
        for name, runs in plan.after.items():
            if name not in self._keys:
                self._keys[name] = frozenset(run.key for run in runs)
            earlier = earlier.union(*(self._earlier.get(run.key, ()) for run in runs[:1]))
        if earlier:
            self._earlier[plan.key] = earlier
        if plan.spec.suspend or plan.spec.max_parallel == 1:
            return
        named = map(str.strip, plan.spec.env.get("CUDA_VISIBLE_DEVICES", "").split(","))
        for device in filter(_DEVICE.fullmatch, named):
            other = self._holders.get(device, plan.key)
            if other != plan.key and not any(other in self._keys[name] for name in earlier):
                cause = f"run `{other}` names GPU {device} too, so both may train on it at once"
                fix = "Remove this variable, and each run is given as many free GPUs as its `gpus` asks for."
                yield Problem(("env", "CUDA_VISIBLE_DEVICES"), f"{cause}. {fix}", warning=True)
                return
            self._holders[device] = plan.key

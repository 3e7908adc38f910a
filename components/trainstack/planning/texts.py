"""Checks a run's arguments, variables and other text for the operating system's size limits, and for typos."""

import functools
import json
import re
from collections.abc import Iterator

from trainstack.common.errors import Location, Problem
from trainstack.common.limits import MAX_RUN_TEXT_BYTES, MAX_TEXT_BYTES
from trainstack.planning.manifest import known_values
from trainstack.planning.plan import RunPlan
from trainstack.spec.run import RunSpec
from trainstack.spec.template import NODE_NAMES, substitute

_NAME_BYTES = 1000  # Room for a variable's name.
_NAME = "|".join(NODE_NAMES)
_MISSPELT = (
    re.compile(rf"(?<!\$)\{{\{{ *({_NAME}) *\}}\}}|\$\{{({_NAME})\}}|\$\{{\{{ *({_NAME})\b(?! *\}}\}})"),
    "this is passed as it is. A substitution is written as in ${{ output }}.",
)
_JOINED = (re.compile(r"\A--?[A-Za-z][\w.-]* \S"), "this is passed as one argument. Write [--name, value].")
_TYPESET = (
    re.compile(r"\A[\u2013\u2014\u201c\u2018]-?[A-Za-z]\S*\Z|\A--[\w-]+[\u00a0\u3000]"),
    "this has a typographic dash, quote or space, as from a document. Type it again.",
)
_SHELLS = (
    re.compile(r"\A(--[\w-]+=)?(\$\{?[A-Z_]{2,}\}?(/|\Z)|~/)"),
    "no shell reads this, so it is passed as it is. Write the value out.",
)
_UNEXPANDED = (
    re.compile(r"(\A|[:/])\$(\{[A-Z_][A-Z0-9_]+(\}|:-)|[A-Z_][A-Z0-9_]+([/:]|\Z))"),
    "no shell reads this, so it is passed as it is. To use another variable, write `export NAME=...` in `setup`.",
)
_TILDE = (
    re.compile(r"(\A|:)~(/|\Z)"),
    "no shell reads this, so `~` is passed as it is. Write the path out, or `export NAME=~/...` in `setup`.",
)
_BRACES = (
    re.compile(r"\{[^{}]*,[^{}]*\}"),
    "a glob has no `{a,b}`, so this is taken as it is. Use `*`, `?` or `[ab]`.",
)
_STARTS_AS_IN_A_SHELL = (
    re.compile(r"\A(~/|\$(?!\{\{))"),
    "no shell reads this, so it is taken as it is. Write the folder out, or ${{ output }}.",
)
_VARIABLE_IN_PATH = re.compile(r"(?<![^/_-])\$(\{[A-Za-z_][^{}]*\}|[A-Za-z_]\w*)")
_SEVERAL = (re.compile(r"\A\w\S*(?<![;@=<>~]),? +[A-Za-z]"), "pip gets this as one name. Write [first, second].")
_TYPOS = {
    "command": (_MISSPELT, _JOINED, _TYPESET, _SHELLS),
    "args": (_MISSPELT, _JOINED, _TYPESET, _SHELLS),
    "packages": (_JOINED, _SEVERAL),
}


def texts(plan: RunPlan) -> Iterator[tuple[str, str]]:
    """Each text that the run's processes get, with its key. Storages and other runs' folders are substituted."""
    spec, known = plan.spec, known_values(plan)
    for key in ("command", "args"):
        yield from ((key, word) for word in substitute(getattr(spec, key) or (), known))
    if spec.resume:
        yield from (("resume", word) for word in substitute(spec.resume.args, known))
    for name, value in spec.env.items():
        yield "env", substitute(f"{name}={value}", known)
    for key in ("setup", "packages"):
        yield from ((key, line) for line in getattr(spec, key))
    if spec.params:
        yield "params", json.dumps(substitute(spec.params, known), ensure_ascii=False)
    if data := getattr(spec.trainer, "data", None):  # The workload gets all its options in one argument.
        yield "trainer", json.dumps(substitute(data, known))


def size_problems(plan: RunPlan) -> Iterator[Problem]:
    total = 0
    for key, text in texts(plan):
        size = len(text.encode(errors="replace"))
        total += size
        if size > MAX_TEXT_BYTES + _NAME_BYTES and key != "params":
            cause = f"this comes to {size:,} bytes, and one argument or variable holds {MAX_TEXT_BYTES:,}"
            yield Problem((key,), f"{cause}. Name a folder, or pass a sweep's folders as an argument of their own.")
            return
        if total > MAX_RUN_TEXT_BYTES:
            cause = f"the run's arguments, variables and parameters are more than {MAX_RUN_TEXT_BYTES:,} bytes"
            yield Problem((key,), f"{cause}. Put them in a file in `code`.")
            return


def likely_typos(spec: RunSpec) -> Iterator[Problem]:
    """Warnings about text that looks like a mistake. They are not errors, since a program may want any text."""
    if spec.command and len(spec.command) == 1 and re.match(r"[\w.-]+ ", spec.command[0]):
        message = "all of this is taken for the program's name. Write [program, argument], or leave the brackets out."
        yield Problem(("command",), message, spec.command, warning=True)
    for key, kinds in _TYPOS.items():
        for index, word in enumerate(getattr(spec, key) or ()):
            yield from _typo((key, index), word, kinds)
    if spec.resume:
        yield from _typo(("resume", "if_exists"), spec.resume.if_exists, (_MISSPELT, _STARTS_AS_IN_A_SHELL, _BRACES))
        for index, word in enumerate(spec.resume.args):
            yield from _typo(("resume", "args", index), word, _TYPOS["args"])
    for name, value in spec.env.items():
        yield from _typo(("env", name), value, (_MISSPELT, _UNEXPANDED, _TILDE))


def variables_in_paths(spec: RunSpec, root: str | None) -> Iterator[Problem]:
    """Finds a shell's variables in the run's folders. `root` is the target's, which a run without `output` uses.

    An output folder that starts with one is refused, since the checkpoints would go to a quite different disk.
    """
    paths = {"output": spec.output or root, "workdir": spec.workdir, "python": spec.python}
    for key, path in paths.items():
        if not (path and (found := _VARIABLE_IN_PATH.search(path))):
            continue
        is_root = key == "output" and not spec.output
        cause = f"no shell reads {'`target.root`' if is_root else 'this'}, so `{found[0]}` stays in the path as it is."
        fix = "Write the path out"
        if key == "output":
            setting = "target.root" if is_root else "runs.NAME.output"
            fix += f', or have your shell do so: `pulumi config set --path {setting} "{path}"`'
        make = Problem.on_start if key == "output" and found.start() == 0 else functools.partial(Problem, warning=True)
        yield make((), f"{cause} {fix}.") if is_root else make((key,), f"{cause} {fix}.", path)


def _typo(path: Location, text: str, kinds: tuple[tuple[re.Pattern[str], str], ...]) -> Iterator[Problem]:
    """A warning for the first pattern that matches. It does not show the text, which may be a misplaced secret."""
    if message := next((message for pattern, message in kinds if pattern.search(text)), None):
        yield Problem(path, message, warning=True)

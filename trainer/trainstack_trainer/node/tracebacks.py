"""Finds the exception that ended a process in its last lines, and the line of the user's code that raised it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence

_MESSAGE_CHARACTERS = 200
# A traceback that was only logged explains an exit if no more lines than these follow it.
_NEAR_LINES = 10
_ABORT_LINES = 60
_MESSAGE_LINES = 6
# Python exits with 1 after an uncaught exception, unless a library crashes while it shuts down.
_UNCAUGHT_CODES = (1, 128 + signal.SIGABRT, 128 + signal.SIGSEGV)
_KILLED_CODES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# torch's prefix, and the margin of an exception group.
_MARGIN = re.compile(r"\A(\[rank\d+\]: ?)?( +\| ?)?")
_HEADER = re.compile(r"Traceback \(most recent call last\)(:$| [─-])")
_FRAME = re.compile(r'  File "(.+)", line (\d+)(?:, in (.+))?$')
_RICH_FRAME = re.compile(r"(.+?):(\d+) ?in ?(\S+)$")
_EXCEPTION = re.compile(r"(?:(?:[\w<>]+\.)+(\w+)|(_?[A-Z]\w*[a-z]\w*))(?::(?: (.*))?)?$")
_SYNTAX_ERRORS = ("SyntaxError", "IndentationError", "TabError")
_JOINS = re.compile(r"(During handling of the above|The above exception was|-- Process \d+ terminated| +\+[-+]+ \d)")
_IGNORED = ("Exception ignored", "Error in atexit", "--- Logging error ---")
_ERROR_LINE = re.compile(r"(?:\S+: )?error: (.+)")
_HYDRA_START, _HYDRA_END = "Error executing job with overrides", "Set the environment variable HYDRA_FULL_ERROR"
# What gloo, NCCL and the store say when another rank has gone, or has not joined a collective in time.
_LOST_CONTACT = re.compile(
    r"gloo.*(Connection (closed|reset)|Broken pipe|Read error|Socket (unexpectedly )?closed|Timed out waiting)"
    r"|Connection closed by (remote )?peer|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|collective operation timeout|[Ff]ailed to recv, got 0 bytes|failed to pass monitoredBarrier"
    r"|Dist(Network|Store|Backend)Error: .*(Connection (reset|was likely closed)|Broken pipe|[Tt]ime(d )?out)"
    r"|Rendezvous(Connection|Closed|Timeout)Error"
)
_OUTERMOST = ("<module>", "_run_module_as_main", None)
# Frames of Python, of installed packages and their commands, and of ours.
_INSTALLED = re.compile(
    r"\A<|/(site|dist)-packages/|/lib(64)?/python\d|/bin/[\w-]+\Z|\.pyx\Z|/trainstack_(trainer/|(function|agent)\.py)"
)


@dataclasses.dataclass(frozen=True)
class _Frame:
    file: str
    line: str
    function: str | None


@dataclasses.dataclass
class _Traceback:
    frames: list[_Frame]
    before: str = ""
    """The last line with any text that precedes it."""
    is_joined: bool = False
    """Whether Python or torch printed it as a part of the previous one."""
    exception: str = ""
    text: str = ""
    """The exception's first lines as they were printed."""
    end: int = 0
    """The index of the exception's line."""


def exception_in(output: Iterable[str], exit_code: int, folder: str) -> str | None:
    """Such as `KeyError: 'lr' (train.py, line 12)`, or None. `folder` is the working folder, with the user's code."""
    if exit_code in _KILLED_CODES:
        return None
    lines = _plain(output)
    if not (chain := _fatal_chain(lines, exit_code)):
        return _hydra_message(lines) or _error_line(lines)
    place = _place(chain, folder)
    return chain[-1].exception + (f" ({place})" if place else "")


def last_words(output: Iterable[str], exit_code: int) -> str:
    """The uncut messages of the exception that ended a process and of its causes. Without one, its last lines."""
    if exit_code in _KILLED_CODES:
        return ""
    lines = _plain(output)
    chain = _fatal_chain(lines, exit_code)
    return "\n".join([each.text for each in chain] if chain else _last_lines(lines, exit_code))


def is_lost_contact(output: Iterable[str], exit_code: int) -> bool:
    """Whether a process failed only because another rank had gone or did not answer."""
    if exit_code in _KILLED_CODES:
        return False
    lines = _plain(output)
    if chain := _fatal_chain(lines, exit_code):
        return _begins_with_lost_contact(chain)
    return any(map(_LOST_CONTACT.search, _last_lines(lines, exit_code)))


def ends_in_exception(output: Iterable[str]) -> bool:
    """Whether an uncaught exception is about the last thing that a process has printed."""
    lines = _plain(output)
    chain = _fatal_chain(lines, 1)
    return bool(chain) and _ends_a_process(chain) and len(lines) - chain[-1].end - 1 <= _NEAR_LINES


def _plain(output: Iterable[str]) -> list[str]:
    return [_MARGIN.sub("", _COLOUR.sub("", line)) for line in output]


def _last_lines(lines: Sequence[str], exit_code: int) -> Sequence[str]:
    """A library that aborts prints its own stack below its message."""
    return lines[-(_ABORT_LINES if exit_code == 128 + signal.SIGABRT else _NEAR_LINES) :]


def _fatal_chain(lines: Sequence[str], exit_code: int) -> list[_Traceback]:
    """The exception that explains the exit, with its causes. It is empty if there is none."""
    chains = [chain for chain in _chains(lines) if not chain[0].before.startswith(_IGNORED)]
    uncaught = [chain for chain in chains if exit_code in _UNCAUGHT_CODES and _ends_a_process(chain)]
    near = [chain for chain in chains if len(lines) - chain[-1].end - 1 <= _NEAR_LINES]
    # A wrapper such as torchrun follows its ranks' tracebacks with its own, which has none of the user's code.
    of_ranks = [chain for chain in uncaught if not chain[-1].exception.startswith("ChildFailedError")]
    found = [chain for chain in uncaught if _has_own_code(chain)] or of_ranks or uncaught or near
    found = [chain for chain in found if not _begins_with_lost_contact(chain)] or found
    return found[-1] if found else []


def _has_own_code(chain: Sequence[_Traceback]) -> bool:
    return any(not _INSTALLED.search(frame.file) for each in chain for frame in each.frames)


def _begins_with_lost_contact(chain: Sequence[_Traceback]) -> bool:
    """The first exception counts, since a rank's clean-up after an error of its own may find its peers gone."""
    return bool(_LOST_CONTACT.search(chain[0].text))


def _ends_a_process(chain: Sequence[_Traceback]) -> bool:
    """Whether the exception got as far as the main module, or as Hydra, which leaves out the outer frames."""
    is_outermost = any(each.frames and each.frames[0].function in _OUTERMOST for each in chain)
    return is_outermost or chain[0].before.startswith(_HYDRA_START)


def _chains(lines: Sequence[str]) -> list[list[_Traceback]]:
    """The tracebacks, grouped with their causes, and with those of the worker processes that they came from."""
    chains: list[list[_Traceback]] = []
    for each in _tracebacks(lines):
        if each.is_joined and chains:
            chains[-1].append(each)
        else:
            chains.append([each])
    return chains


def _tracebacks(lines: Sequence[str]) -> Iterator[_Traceback]:
    current, has_header, before, boxed = _Traceback([]), False, "", ""
    for index, line in enumerate(lines):
        if _HEADER.search(line):
            is_joined = line.startswith("Original Traceback") or bool(_JOINS.match(before))
            current, has_header, boxed = _Traceback([], before, is_joined), True, ""
        elif frame := _FRAME.match(line):
            current.frames.append(_Frame(frame[1], frame[2], frame[3]))
        elif has_header and line.startswith("│"):
            # rich draws a box, and folds a long path over several of its rows.
            row = line.strip("│ ")
            boxed = boxed + row if row and (boxed or line[2:3] != " ") else ""
            if frame := _RICH_FRAME.match(boxed):
                current.frames.append(_Frame(frame[1], frame[2], frame[3]))
                boxed = ""
        elif current.frames and (raised := _EXCEPTION.match(line)):
            name = raised[1] or raised[2]
            # A script that does not compile gets no header.
            if has_header or name in _SYNTAX_ERRORS:
                message = _message([raised[3] or "", *lines[index + 1 : index + 4]])
                following = lines[index + 1 : index + _MESSAGE_LINES]
                text = "\n".join([line, *itertools.takewhile(lambda each: not _HEADER.search(each), following)])
                exception = f"{name}: {message}" if message else name
                yield dataclasses.replace(current, exception=exception, text=text, end=index)
            current, has_header = _Traceback([]), False
        before = line if line.strip() else before


def _message(lines: Sequence[str]) -> str:
    """The first line of a message, with the next if it leads into that: it ends in a colon, or was wrapped."""
    text = lines[0]
    for line in lines[1:]:
        if not text.endswith((":", " ")) or _HEADER.search(line):
            break
        text += f" {line.lstrip()}"
    text = " ".join(text.split())
    return text if len(text) <= _MESSAGE_CHARACTERS else text[: _MESSAGE_CHARACTERS - 3] + "..."


def _hydra_message(lines: Sequence[str]) -> str | None:
    """Hydra prints its own errors, such as a target that cannot be instantiated, without a traceback."""
    starts = [index for index, line in enumerate(lines[:-1]) if line.startswith(_HYDRA_START)]
    if starts and any(line.startswith(_HYDRA_END) for line in lines[starts[-1] :]):
        return _message(lines[starts[-1] + 1 :])
    return None


def _error_line(lines: Sequence[str]) -> str | None:
    """argparse and the built-in trainer end with a line such as `train.py: error: ...`, and no traceback."""
    last = next((line for line in reversed(lines) if line.strip()), "")
    found = _ERROR_LINE.fullmatch(last)
    return _message([found[1]]) if found else None


def _place(chain: Sequence[_Traceback], folder: str) -> str | None:
    """The deepest frame in the user's code."""
    # A pool of processes raises its worker's exception again, with the worker's traceback as the cause.
    same = [each for each in chain if each.exception == chain[-1].exception]
    root = os.path.realpath(folder) + os.sep
    for each in [*same, *reversed(chain)]:
        own = [frame for frame in reversed(each.frames) if not _INSTALLED.search(frame.file)]
        for frame in own:
            path = os.path.join(os.path.realpath(os.path.join(root, os.path.dirname(frame.file))), "")
            if path.startswith(root):
                return f"{path[len(root) :]}{os.path.basename(frame.file)}, line {frame.line}"
        if own:
            return f"{os.path.basename(own[0].file)}, line {own[0].line}"
    return None

"""What is added to the lines of `setup` before the shell reads them.

Nothing that is added has a line break, so the line numbers in the shell's messages stay the user's.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_RETURN = "_trainstack_return"
_MATTERS = "_trainstack_matters"
_DEFINITION = f'{_RETURN}() {{ return "$1"; }}; '

_CONDITION = re.compile(
    r"""(\A|\|)[({\s]*(\[\[?|!|test|true|false|command\s+-[vV]|which|type|hash|[efp]?grep|cmp|mountpoint)(\s|\Z)
    | \A\(\( | \A"?\$\{?\w+(:?-\w*)?\}?"?\s*\Z
    | [2&]>\s*/dev/null | >\s*/dev/null\s+2>&1""",
    re.VERBOSE,
)
_PLAIN_UV_VENV = re.compile(r"(\S*/)?uv +venv(?!\S)(?!.*(clear|allow-existing|\s-[qv]*c))", re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\\\n) | (?P<comment>(?<![^\s;&|(])\#[^\n]*)
    | <<< | <<-?[ \t]*(?P<heredoc>(?:'[^']*'|"[^"]*"|[^\s;&|<>()])+)
    | \\. | \$'(?:\\.|[^'\\])*' | '[^']*' | `(?:\\.|[^`\\])*`
    | \$?\(\( | \$[({] | && | \|\| | [<>|]& | &> | [^\s;&|<>()'"`\\$}]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED_TOKEN = re.compile(r"\\.|`(?:\\.|[^`\\])*`|\$\(\(|\$[({]|.", re.DOTALL)
_OPENERS = {'"': ['"'], "(": [")"], "$(": [")"], "((": [")", "))"], "$((": [")", "))"], "${": ["}"]}
_COMPOUNDS = {"{": "}", "if": "fi", "for": "done", "while": "done", "until": "done", "case": "esac"}
_LEADING_WORDS = ("{", "if", "then", "elif", "else", "while", "until", "do")
_SEPARATORS = ("\n", ";", "&", "&&", "||", ")")


def with_checked_lists(script: str) -> str:
    """Makes a failing `a && b` end the script, unless what failed is a condition.

    Under `set -e` a shell goes on when any command of such a list fails, other than the last. So the list is followed
    by a command that returns its status, and `set -e` acts on that. It still does not after `set +e`, or in an `if`.
    """
    additions: list[tuple[int, str]] = []
    for commands in _lists(script):
        matters = [not _CONDITION.search(script[start:end]) for start, end in commands]
        if not any(matters[:-1]):
            continue
        if all(matters[:-1]):
            additions.append((commands[-1][1], f"; {_RETURN} $?"))
            continue
        # The list has conditions too, so a variable notes which kind of command ran last.
        for index, (start, _) in enumerate(commands[:-1]):
            if index == 0 or matters[index] != matters[index - 1]:
                additions.append((start, f"{_MATTERS}={int(matters[index])} && "))
        additions.append((commands[-1][1], f"; {_RETURN} $(($? * {_MATTERS}))"))
    for position, text in reversed(additions):
        script = script[:position] + text + script[position:]
    return _DEFINITION + script if additions else script


def with_reusable_venvs(script: str) -> str:
    """Lets a plain `uv venv` keep the environment that another node or an earlier try has made, as `-m venv` does.

    uv refuses one that exists, and its only variable for this deletes it.
    """
    for start, end in reversed([span for commands in _lists(script) for span in commands]):
        if found := _PLAIN_UV_VENV.match(script, start, end):
            script = f"{script[: found.end()]} --allow-existing{script[found.end() :]}"
    return script


def _lists(script: str) -> Iterator[list[tuple[int, int]]]:
    """Each list that only `&&` joins and that runs in the foreground, as the spans of its commands."""
    commands: list[tuple[int, int]] = []
    span, has_or = None, False
    for token, start, end in _outer_tokens(script):
        if token not in _SEPARATORS:
            if span or token not in _LEADING_WORDS:
                span = (span[0] if span else start, end)
        elif span:
            commands.append(span)
            span, has_or = None, has_or or token == "||"
            if token not in ("&&", "||"):
                if token in ("\n", ";") and not has_or:
                    yield commands
                commands, has_or = [], False


def _outer_tokens(script: str) -> Iterator[tuple[str, int, int]]:
    """The tokens with their spans. One inside quotes, brackets, or a block that follows `&&`, is given as empty."""
    closers: list[str] = []
    heredocs: list[str] = []
    position, previous, starts_command = 0, "\n", True
    while found := (_QUOTED_TOKEN if closers[-1:] == ['"'] else _TOKEN).match(script, position):
        token, position = found[0], found.end()
        if found.lastgroup in ("space", "comment") or (token == "\n" and previous == "|"):
            continue
        closer = closers[-1] if closers else ""
        in_block = bool(closers) or previous in ("&&", "||", "|")
        is_hidden = bool(closers)
        if (closer == "))" and token == ")") or (
            token == closer and (starts_command or token not in ("fi", "done", "esac"))
        ):
            closers.pop()
        elif token in _OPENERS and (closer != '"' or token.startswith("$")):
            closers += _OPENERS[token]
        elif closer not in ('"', "))"):
            if starts_command and (token == "[[" or (in_block and token in _COMPOUNDS)):
                closers.append(_COMPOUNDS.get(token, "]]"))
            elif found["heredoc"]:
                heredocs.append(re.sub(r"""['"\\]""", "", found["heredoc"]))
            while token == "\n" and heredocs:
                last = re.compile(rf"^\t*{re.escape(heredocs.pop(0))}$\n?", re.MULTILINE).search(script, position)
                position = last.end() if last else len(script)
        yield ("" if is_hidden or closers else token), found.start(), found.end()
        starts_command = token in (*_SEPARATORS, "|", "(", "$(") or (starts_command and token in _LEADING_WORDS)
        previous = previous if token == "\n" and previous in ("&&", "||") else token

"""What is added to the lines of `setup` before the shell reads them.

Nothing that is added has a line break, so the line numbers in the shell's messages stay the user's.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

# The first goes around a command before `&&` and notes its failure. The second follows the list: it fails in a way that
# `set -e` acts on if a failure was noted, and otherwise keeps the list's status. bash 3 ignores a failing `(exit 1)`.
_NOTE = ("{ ", " || ! _trainstack_failed=$?; }")
_CHECK = (
    '; case $?:${_trainstack_failed-} in 0:*) ;; *:) /bin/sh -c "exit $?" && :;; '
    '*) _trainstack_status=$_trainstack_failed _trainstack_failed=; /bin/sh -c "exit $_trainstack_status";; esac'
)

_CONDITION = re.compile(
    r"""(\A|\|) [({\s]* (\w+=\S*\s+|sudo\s+)* (\S*/)?
      ( \[\[? | ! | test | true | false | command\s+-[vV] | which | type | hash | [efp]?grep | cmp | diff | mountpoint
      | ls | stat | id | nvidia-smi | rocm-smi | python[\d.]*\s+-c | pip3?\s+show | git\s+(diff|rev-parse)
      # These fail if another node or an earlier try has already made the thing.
      | mkdir(?!.*\s(-\w*p|--parents)) | ln | git\s+clone
      ) (\s|\Z)
    | \A\(\( | \A"?\$\{?\w+(:?-\w*)?\}?"?\s*\Z
    | [2&]>\s*(/dev/null|&-) | >\s*/dev/null\s+2>&1""",
    re.VERBOSE,
)
# Text before `&&` that also opens or closes a block, or has a pattern of `case`, cannot be put in braces.
_PART_OF_A_BLOCK = re.compile(
    r"(fi|done|esac|\}|case|for|select|function|coproc|time)(?![\w./-])|[^\s=$]+\s*\(\s*\)|\(.*[^)]\Z", re.DOTALL
)
_FUNCTION = re.compile(r"\bfunction\s+([\w:.-]+)(?:\s*\(\s*\))?|(?<![\w:.-])([\w:.-]+)\s*\(\s*\)")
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
    by a command that fails too, and `set -e` acts on that. It still does not after `set +e`, or in an `if`.
    """
    functions = {first or second for first, second in _FUNCTION.findall(script)}

    def must_succeed(command: str) -> bool:
        is_condition = _CONDITION.search(command) or command.partition(" ")[0] in functions
        return not (is_condition or _PART_OF_A_BLOCK.match(command))

    additions: list[tuple[int, str]] = []
    for commands in _lists(script):
        if checked := [(start, end) for start, end in commands[:-1] if must_succeed(script[start:end])]:
            additions += [pair for span in checked for pair in zip(span, _NOTE)]
            additions.append((commands[-1][1], _CHECK))
    for position, text in reversed(additions):
        script = script[:position] + text + script[position:]
    return script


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
        if token == "{" and span and not commands and _FUNCTION.fullmatch(script, *span):
            span = None
        elif token not in _SEPARATORS:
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
        if starts_command and token in ("time", "!"):
            continue
        starts_command = token in (*_SEPARATORS, "|", "(", "$(") or (starts_command and token in _LEADING_WORDS)
        previous = previous if token == "\n" and previous in ("&&", "||") else token

"""Cuts a Python function out of its file, with the imports, constants and definitions that it uses.

Source travels instead of a pickle: it can be read in a diff, and does not depend on either side's Python version.
"""

import ast
import inspect
import symtable
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from trainstack.common.errors import TrainstackError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_STAYS_HERE = ("pulumi", "trainstack")


def function_source(function: Callable[..., Any]) -> str:
    """A module that defines the function under its own name."""
    plain = inspect.unwrap(function)
    if not inspect.isfunction(plain) or plain.__name__ == "<lambda>":
        raise TrainstackError("only a function written with `def` can be shipped. Pass its values in `params`.")
    if captured := plain.__code__.co_freevars:
        raise TrainstackError(f"it uses {', '.join(captured)} of the function around it. Pass that in `params`.")
    try:
        text = "".join(inspect.findsource(plain)[0])
    except OSError:
        raise TrainstackError("its source cannot be found. Define it in a file.") from None
    tree = ast.parse(text)
    own = next(
        node
        for node in ast.walk(tree)
        if isinstance(node, _DEFINITIONS) and _first_line(node) == plain.__code__.co_firstlineno
    )
    lines = text.split("\n")
    statements = [part for node in tree.body for part in _split_import(node)]
    chosen = _needed(own, statements)
    futures = [node for node in statements if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    ordered = [node for node in statements if node in chosen or node in futures]
    return "\n".join(_source(node, lines) for node in (ordered if own in ordered else [*ordered, own])) + "\n"


def _needed(own: ast.stmt, statements: list[ast.stmt]) -> set[ast.stmt]:
    chosen, pending = {own}, [own]
    while pending:
        used = _globals_read(pending.pop())
        for node in statements:
            if node not in chosen and (used | {"*"}) & _bound(node):
                _refuse_program_parts(node)
                chosen.add(node)
                pending.append(node)
    return chosen


def _refuse_program_parts(node: ast.stmt) -> None:
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = (node.names[0].name if isinstance(node, ast.Import) else node.module or "").partition(".")[0]
        if module in _STAYS_HERE or module.startswith("pulumi_"):
            raise TrainstackError(f"it depends on `{ast.unparse(node)}`, which no node has. Pass values in `params`.")


def _globals_read(node: ast.stmt) -> set[str]:
    tables, names = [symtable.symtable(ast.unparse(node), "function", "exec")], set()
    while tables:
        table = tables.pop()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
        tables += table.get_children()
    return names


def _bound(node: ast.AST) -> set[str]:
    """The module's names that a statement sets, or changes by `name[key] = ...` or `name.method(...)`."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return _base(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        return _base(node.value.func)
    if isinstance(node, ast.expr) and not isinstance(node, ast.Tuple | ast.List | ast.Starred):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _base(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _split_import(node: ast.stmt) -> Iterator[ast.stmt]:
    """One statement a name, so that `import os, pulumi` can bring `os` alone."""
    if isinstance(node, ast.Import):
        yield from (ast.Import([alias]) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
    else:
        yield node


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _source(node: ast.stmt, lines: list[str]) -> str:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return ast.unparse(node)
    text = textwrap.dedent("\n".join(lines[_first_line(node) - 1 : node.end_lineno]))
    try:
        faithful = ast.dump(ast.parse(text)) == ast.dump(ast.Module([node], []))
    except SyntaxError:
        faithful = False
    # Dedenting can reach into a string, and a line can hold a second statement.
    return text if faithful else ast.unparse(node)

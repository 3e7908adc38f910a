"""Cuts a Python function out of its file, with the imports, constants and definitions that it uses.

Source travels instead of a pickle: it can be read in a diff, and does not depend on either side's Python version.

In IPython and Jupyter a function's "file" is its cell. What it uses from other cells is rebuilt from the session's
current values, so the result does not depend on the order in which cells were run, or on how often.
"""

import __future__

import ast
import builtins
import inspect
import math
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from trainstack.common.errors import TrainstackError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_NOT_ON_NODES = ("pulumi", "trainstack")
_LAZY_ANNOTATIONS = "from __future__ import annotations"


def function_source(function: Callable[..., Any]) -> str:
    """The source of a module that defines the function under its own name."""
    plain = inspect.unwrap(function)
    if not inspect.isfunction(plain) or plain.__name__ == "<lambda>":
        raise TrainstackError("only a function written with `def` can be shipped. Pass its values in `params`.")
    if captured := plain.__code__.co_freevars:
        raise TrainstackError(f"it uses {', '.join(captured)} of the function around it. Pass that in `params`.")
    try:
        text = "".join(inspect.findsource(plain)[0])
    except OSError:
        raise TrainstackError("its source cannot be found. Define it in a file.") from None
    tree, lines = ast.parse(text), text.split("\n")
    own = next(
        node
        for node in ast.walk(tree)
        if isinstance(node, _DEFINITIONS) and _first_line(node) == plain.__code__.co_firstlineno
    )
    statements = [part for node in tree.body for part in _split_import(node)]
    chosen = _needed(own, statements)
    futures = [node for node in statements if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    ordered = [node for node in statements if node in chosen or node in futures]
    if own not in ordered:
        ordered.append(own)
    pieces = [_source(node, lines) for node in ordered]
    if "__file__" not in plain.__globals__ or "get_ipython" in plain.__globals__:
        # Imports from __future__ must stay first.
        pieces[len(futures) : len(futures)] = _OtherCells(plain).source_for(ordered)
    return "\n".join(pieces) + "\n"


class _OtherCells:
    """Writes the statements that define what a function uses from the rest of an interactive session."""

    def __init__(self, function: Any) -> None:
        self._session: dict[str, Any] = function.__globals__
        # IPython applies an import from __future__ to all later cells.
        self._lazy_annotations = bool(function.__code__.co_flags & __future__.annotations.compiler_flag)
        self._seen = {function.__name__}
        self._statements: list[str] = []
        self._missing: list[str] = []

    def source_for(self, cell: list[ast.stmt]) -> list[str]:
        """The statements that must come before those that were taken from the function's own cell."""
        defined = {name for node in cell for name in _defined(node)}
        changed = {name for node in cell for name in _bound(node)}
        for node in cell:
            for name in sorted(self._reads(node) - defined):
                if name in changed and name in self._session and _is_literal(self._session[name]):
                    self._missing.append(name)  # Its value has the cell's change already, which would be made twice.
                else:
                    self._define(name)
            self._import_submodules(node)
        if self._missing:
            names = ", ".join(f"`{name}`" for name in sorted(set(self._missing)))
            fix = "Define that in the function's own cell, or pass it in `params`."
            raise TrainstackError(f"it uses {names}, which its cell does not define and which cannot be shipped. {fix}")
        statements = list(dict.fromkeys(self._statements))
        if statements and self._lazy_annotations and _LAZY_ANNOTATIONS not in map(ast.unparse, cell):
            statements.insert(0, _LAZY_ANNOTATIONS)
        return statements

    def _reads(self, node: ast.stmt) -> set[str]:
        names = _globals_read(node, lazy_annotations=self._lazy_annotations)
        return names | _base(node.target) if isinstance(node, ast.AugAssign) else names

    def _define(self, name: str) -> None:
        if name in self._seen or name.startswith("__"):
            return
        self._seen.add(name)
        if name not in self._session:
            if not hasattr(builtins, name):
                self._missing.append(name)
        elif _is_literal(value := self._session[name]):
            self._statements.append(f"{name} = {value!r}")
        elif imported := self._import_of(name, value):
            _refuse_program_parts(imported)
            self._statements.append(ast.unparse(imported))
        elif found := self._definition_of(name, value):
            node, lines = found
            for used in sorted(self._reads(node)):
                self._define(used)
            self._import_submodules(node)
            self._statements.append(_source(node, lines))
        else:
            self._missing.append(name)

    def _import_of(self, name: str, value: Any) -> ast.stmt | None:
        """The import that binds the name, if the value is a module or a module's function or class."""
        if inspect.ismodule(value):
            return ast.Import([ast.alias(value.__name__, None if value.__name__ == name else name)])
        module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", name)
        if not isinstance(module, str) or not isinstance(own_name, str) or module == self._session.get("__name__"):
            return None
        if getattr(sys.modules.get(module), own_name, None) is not value:
            return None
        return ast.ImportFrom(module, [ast.alias(own_name, None if own_name == name else name)], 0)

    def _definition_of(self, name: str, value: Any) -> tuple[ast.stmt, list[str]] | None:
        """A function's or a class's statement, and its cell's lines. Python knows a class's cell only by a method."""
        for member in vars(value).values() if inspect.isclass(value) else [value]:
            function = inspect.unwrap(member) if callable(member) else None
            if not inspect.isfunction(function) or function.__globals__ is not self._session:
                continue
            try:
                text = "".join(inspect.findsource(function)[0])
            except OSError:  # A generated method, such as a dataclass's __init__.
                continue
            for node in ast.parse(text).body:
                holds_it = _first_line(node) <= function.__code__.co_firstlineno <= (node.end_lineno or 0)
                if holds_it and isinstance(node, _DEFINITIONS) and node.name == name:
                    return node, text.split("\n")
        return None

    def _import_submodules(self, node: ast.stmt) -> None:
        """`import xml.etree` binds only `xml`, so the submodules are found by the attributes that the code reads."""
        for path in sorted({ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Attribute)}):
            package = path.partition(".")[0]
            if path in sys.modules and f"import {package}" in self._statements:
                self._statements.append(f"import {path}")


def _is_literal(value: Any, depth: int = 20) -> bool:
    """Whether `repr` gives source for the value. A set is left out, since its order differs between processes."""
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_literal(item, depth - 1) for item in items)
    return value is None or type(value) in (bool, int, str, bytes) or (type(value) is float and math.isfinite(value))


def _defined(node: ast.stmt) -> set[str]:
    """The names that a statement gives a value. Unlike `_bound`, it leaves out those that are only changed."""
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        module = sys.modules.get(node.module or "")
        return set(getattr(module, "__all__", dir(module)))
    if isinstance(node, ast.AugAssign):
        return set()
    symbols = symtable.symtable(ast.unparse(node), "function", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def _needed(own: ast.stmt, statements: list[ast.stmt]) -> set[ast.stmt]:
    """The function's own statement, and every top-level statement that it depends on, directly or not."""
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
    """Raises if the statement imports Pulumi or trainstack, which are not installed on the nodes."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = (node.names[0].name if isinstance(node, ast.Import) else node.module or "").partition(".")[0]
        if module in _NOT_ON_NODES or module.startswith("pulumi_"):
            raise TrainstackError(f"it depends on `{ast.unparse(node)}`, which no node has. Pass values in `params`.")


def _globals_read(node: ast.stmt, *, lazy_annotations: bool = False) -> set[str]:
    text = f"{_LAZY_ANNOTATIONS}\n{ast.unparse(node)}" if lazy_annotations else ast.unparse(node)
    tables, names = [symtable.symtable(text, "function", "exec")], set()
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
    """Splits an import into one statement per name, so that `os` can be shipped from `import os, pulumi`."""
    if isinstance(node, ast.Import):
        yield from (ast.Import([alias]) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
    else:
        yield node


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _source(node: ast.stmt, lines: list[str]) -> str:
    """A statement's source, as the user wrote it where possible, so that its comments are kept."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return ast.unparse(node)
    text = textwrap.dedent("\n".join(lines[_first_line(node) - 1 : node.end_lineno]))
    try:
        faithful = ast.dump(ast.parse(text)) == ast.dump(ast.Module([node], []))
    except SyntaxError:
        faithful = False
    # The lines may differ from the statement: dedenting can change a multi-line string, and `;` can add a statement.
    return text if faithful else ast.unparse(node)

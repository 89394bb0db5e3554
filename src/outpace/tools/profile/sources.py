"""Find statements and calls in a script's source."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache

from outpace_worker.profiler.lines import calls_at


def calls_within(file: str, function: str) -> list[str]:
    """Return the dotted names that a function of this name calls."""
    return [
        call
        for node in ast.walk(_parse(file))
        if isinstance(node, ast.FunctionDef) and node.name == function
        for line in lines_of(node)
        for call in calls_at(file, line)
    ]


def statements_around(file: str, line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    """Yield each statement that contains a line, outermost first, as a body and an index in it."""
    return _enclosing(_parse(file), line)


def lines_of(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _enclosing(node: ast.AST, line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    for _, value in ast.iter_fields(node):
        for index, child in enumerate(value if isinstance(value, list) else ()):
            if isinstance(child, ast.stmt) and line in lines_of(child):
                yield value, index
                yield from _enclosing(child, line)
            elif isinstance(child, ast.ExceptHandler | ast.match_case):
                yield from _enclosing(child, line)


@lru_cache(maxsize=64)
def _parse(file: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # The script may need a newer Python.
            return ast.parse("")

"""Find the parts of a hand-written loop, from where it steps, runs a network and takes gradients.

The **loop** is every call on the way to an env's step. A statement of the loop that leads to a
gradient and to no step is the **update**, with the tensor work that prepares it. Any other that
leads to a forward pass is **acting**.
"""

from __future__ import annotations

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from outpace.profiling.marks import is_own
from outpace_worker.profiling.stacks import Stack

# A function of the loop, as reached by one chain of calls: that chain, and its file and name.
_Context = tuple[Stack, str, str]
_Lines = dict[_Context, set[int]]


class Scopes:
    def __init__(self, stepping: Iterable[Stack]) -> None:
        self._steps: _Lines = defaultdict(set)
        for stack in stepping:
            for depth in range(len(stack)):
                self._steps[_context(stack, depth)].add(stack[depth][3])
        self.functions = {context[1:] for context in self._steps}
        self._update = self._acting = _Scope({}, [])

    def find_work(
        self, gradients: list[Stack], forwards: list[Stack], tensors: list[Stack]
    ) -> None:
        forward_lines, tensor_lines = self._branches(forwards), self._branches(tensors)
        update: _Lines = defaultdict(set)
        for context, lines in self._branches(gradients).items():
            for line in lines:
                around = _Around(context, line, self._steps[context])
                early = forward_lines[context] | (
                    tensor_lines[context] if around.follows_a_loop else set()
                )
                first = min(
                    (each for each in early if each in around.approach), default=around.start
                )
                update[context].update(range(first, around.end + 1))
        self._update = _Scope(update, gradients)
        forwards = [stack for stack in forwards if not self.is_update(stack, True)]
        acting: _Lines = defaultdict(set)
        for context, lines in self._branches(forwards).items():
            for line in lines:
                around = _Around(context, line, self._steps[context] | update[context])
                acting[context].update(range(around.start, around.end + 1))
                if not is_own("", context[1]):  # From there to the step, a trainer fits the action.
                    steps = [each for each in self._steps[context] if each > line]
                    acting[context].update(range(line, min(steps, default=line)))
        self._acting = _Scope(acting, forwards)

    def depth_of(self, stack: Stack) -> int:
        """How many of its frames are at calls that lead to a step."""
        for depth, site in enumerate(stack):
            if site[3] not in self._steps.get(_context(stack, depth), ()):
                return depth
        return len(stack)

    def is_update(self, stack: Stack, has_tensors: bool) -> bool:
        return self._update.holds(stack, self._branch_of(stack), has_tensors)

    def is_acting(self, stack: Stack, has_tensors: bool) -> bool:
        return self._acting.holds(stack, self._branch_of(stack), has_tensors)

    def _branch_of(self, stack: Stack) -> int | None:
        """The depth of the frame that is in a function of the loop, but not at its way on."""
        depth = self.depth_of(stack)
        return depth if depth < len(stack) and _context(stack, depth) in self._steps else None

    def _branches(self, stacks: list[Stack]) -> _Lines:
        lines: _Lines = defaultdict(set)
        for stack in stacks:
            if (depth := self._branch_of(stack)) is not None:
                lines[_context(stack, depth)].add(stack[depth][3])
        return lines


class _Scope:
    def __init__(self, lines: _Lines, anchors: list[Stack]) -> None:
        self._lines = lines
        self._last_anchor: dict[_Context, int] = {}
        for stack in anchors:
            for depth, site in enumerate(stack):
                context = _context(stack, depth)
                self._last_anchor[context] = max(site[3], self._last_anchor.get(context, 0))

    def holds(self, stack: Stack, branch: int | None, has_tensors: bool) -> bool:
        if branch is None or stack[branch][3] not in self._lines.get(_context(stack, branch), ()):
            return False
        # Once the work is done, a call to another of the user's functions is something else.
        return has_tensors or not any(
            stack[depth][3] > self._last_anchor.get(_context(stack, depth), stack[depth][3])
            and is_own(*stack[depth + 1][:2])
            and not stack[depth + 1][2].startswith("<")
            for depth in range(branch, len(stack) - 1)
        )


class _Around:
    """The largest statement around a line that has none of the barring lines, and its approach:
    the statements since the last that has one. Without the source, it is that line alone."""

    def __init__(self, context: _Context, line: int, barring: set[int]) -> None:
        self.start = self.end = line
        self.approach, self.follows_a_loop = range(0), False

        def is_barred(statement: ast.stmt) -> bool:
            return any(each in _lines_of(statement) for each in barring)

        for body, index in _enclosing(_parsed(context[1]), line):
            statement = body[index]
            if not is_barred(statement):
                self.start, self.end = statement.lineno, _lines_of(statement)[-1]
                if before := next(filter(is_barred, reversed(body[:index])), None):
                    self.approach = range(_lines_of(before)[-1] + 1, self.start)
                    self.follows_a_loop = isinstance(before, ast.For | ast.While)
                return


def _enclosing(node: ast.AST | None, line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    """The statements around a line, from the outermost in, each by its place in a body."""
    for _, value in ast.iter_fields(node) if node else ():
        for index, child in enumerate(value if isinstance(value, list) else ()):
            if isinstance(child, ast.stmt) and line in _lines_of(child):
                yield value, index
                yield from _enclosing(child, line)
            elif isinstance(child, ast.ExceptHandler | ast.match_case):
                yield from _enclosing(child, line)


def _lines_of(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


@lru_cache(maxsize=64)
def _parsed(file: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # It may be for a newer Python.
            return None


def _context(stack: Stack, depth: int) -> _Context:
    return stack[:depth], stack[depth][1], stack[depth][2]

"""Find the parts of a hand-written loop, from where it steps, runs a network and takes gradients.

The **loop** is every call on the way to an env's step. A statement of the loop that leads to a
gradient and to no step is the **update**, with the tensor work that prepares it. Any other that
leads to a forward pass is **acting**.
"""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterable

from outpace.tools.profile.frames import is_own
from outpace.tools.profile.sources import lines_of, statements_around
from outpace_worker.profiler.libraries import UPDATE_HELPERS
from outpace_worker.profiler.stacks import Stack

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
        self,
        gradients: list[Stack],
        forwards: list[Stack],
        tensors: list[Stack],
        syncs: list[Stack],
    ) -> None:
        forward_lines, tensor_lines, sync_lines = map(self._branches, (forwards, tensors, syncs))
        update: _Lines = defaultdict(set)
        for context, lines in self._branches(gradients).items():
            for line in lines:
                steps = self._steps[context]
                around = _Around(context, line, steps)
                early = forward_lines[context].copy()
                early |= tensor_lines[context] if around.follows_a_loop else set()
                first = min(early.intersection(around.approach), default=around.start)
                next_step = min((each for each in steps if each > line), default=math.inf)
                last = max([around.end, *(x for x in sync_lines[context] if x < next_step)])
                update[context].update(range(first, last + 1))
        self._update = _Scope(update, gradients)
        forwards = [stack for stack in forwards if not self.is_update(stack, True)]
        acting: _Lines = defaultdict(set)
        for context, lines in self._branches(forwards).items():
            for line in lines:
                around = _Around(context, line, self._steps[context] | update[context])
                acting[context].update(range(around.start, around.end + 1))
                if not is_own("", context[1]):  # From there to the step, a trainer fits the action.
                    later = [each for each in self._steps[context] if each > line]
                    acting[context].update(range(line, min(later, default=line)))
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

    def comes_before_a_step(self, stack: Stack) -> bool:
        branch = self._branch_of(stack)
        return branch is None or stack[branch][3] < max(self._steps[_context(stack, branch)])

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
        self._anchors: _Lines = defaultdict(set)
        self._workplaces: set[_Context] = set()  # The user's functions that do the work themselves.
        for stack in anchors:
            for depth, site in enumerate(stack):
                self._anchors[_context(stack, depth)].add(site[3])
            own = [depth for depth, site in enumerate(stack) if is_own(*site[:2])]
            self._workplaces.update(_context(stack, depth) for depth in own[-1:])

    def holds(self, stack: Stack, branch: int | None, has_tensors: bool) -> bool:
        if branch is None or stack[branch][3] not in self._lines.get(_context(stack, branch), ()):
            return False
        return has_tensors or not any(
            self._calls_something_else(stack, depth, is_in_the_loop=depth == branch)
            for depth in range(branch, len(stack) - 1)
        )

    def _calls_something_else(self, stack: Stack, depth: int, is_in_the_loop: bool) -> bool:
        """Another of the user's functions: beside the work in the loop, or after it further in."""
        context, line, callee = _context(stack, depth), stack[depth][3], stack[depth + 1]
        anchors = self._anchors.get(context, set())
        if line in anchors or not is_own(*callee[:2]) or callee[2].startswith("<"):
            return False
        if re.fullmatch(UPDATE_HELPERS, callee[2]):
            return False
        is_after = line > max(anchors, default=line) and context not in self._workplaces
        return is_in_the_loop or is_after


class _Around:
    """The largest statement around a line that has none of the barring lines, and its approach:
    the statements since the last that has one. Without the source, it is that line alone."""

    def __init__(self, context: _Context, line: int, barring: set[int]) -> None:
        self.start = self.end = line
        self.approach, self.follows_a_loop = range(0), False

        def is_barred(statement: ast.stmt) -> bool:
            return any(each in lines_of(statement) for each in barring)

        for body, index in statements_around(context[1], line):
            statement = body[index]
            if not is_barred(statement):
                self.start, self.end = statement.lineno, lines_of(statement)[-1]
                if before := next(filter(is_barred, reversed(body[:index])), None):
                    self.approach = range(lines_of(before)[-1] + 1, self.start)
                    self.follows_a_loop = isinstance(before, ast.For | ast.While)
                return


def _context(stack: Stack, depth: int) -> _Context:
    return stack[:depth], stack[depth][1], stack[depth][2]

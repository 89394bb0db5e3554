"""Find the parts of a hand-written training loop from sampled stacks and the script's source.

The **loop** is every function on the path to an env's step. In those functions, a statement that
leads to a gradient and to no step is the **update**, with the tensor work that prepares it. Any
other statement that leads to a forward pass is **acting**.
"""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from outpace.tools.profile.sources import lines_of, statements_around
from outpace.tools.profile.stacks import Stack, is_user_code
from outpace_worker.profiler.libraries import UPDATE_HELPERS


class _CallPath(NamedTuple):
    """A function, together with the calls that led to it."""

    callers: Stack
    file: str
    function: str


_Lines = dict[_CallPath, set[int]]


class LoopStructure:
    def __init__(
        self,
        steps: Iterable[Stack],
        gradients: list[Stack],
        forwards: list[Stack],
        tensor_ops: list[Stack],
        weight_copies: list[Stack],
    ) -> None:
        """Each argument has the stacks that were seen to lead to that kind of call."""
        self._step_lines = _lines_on(steps)
        self.functions = {(path.file, path.function) for path in self._step_lines}
        update_lines = self._find_update(gradients, forwards, tensor_ops, weight_copies)
        self._update = _LoopPart(update_lines, gradients)
        acting = [stack for stack in forwards if not self.is_update(stack, has_tensors=True)]
        self._acting = _LoopPart(self._find_acting(acting, update_lines), acting)

    def depth_of(self, stack: Stack) -> int:
        """Return how many outer frames of the stack are on the path to a step."""
        for depth, frame in enumerate(stack):
            if frame.line not in self._step_lines.get(_call_path(stack, depth), ()):
                return depth
        return len(stack)

    def is_update(self, stack: Stack, has_tensors: bool) -> bool:
        return self._update.contains(stack, self._branch_depth(stack), has_tensors)

    def is_acting(self, stack: Stack, has_tensors: bool) -> bool:
        return self._acting.contains(stack, self._branch_depth(stack), has_tensors)

    def comes_before_a_step(self, stack: Stack) -> bool:
        depth = self._branch_depth(stack)
        return depth is None or stack[depth].line < max(self._step_lines[_call_path(stack, depth)])

    def _find_update(
        self,
        gradients: list[Stack],
        forwards: list[Stack],
        tensor_ops: list[Stack],
        weight_copies: list[Stack],
    ) -> _Lines:
        forward_lines = self._branch_lines(forwards)
        tensor_lines = self._branch_lines(tensor_ops)
        copy_lines = self._branch_lines(weight_copies)
        update: _Lines = defaultdict(set)
        for path, lines in self._branch_lines(gradients).items():
            step_lines = self._step_lines[path]
            for line in lines:
                block = _largest_statement(path.file, line, without=step_lines)
                preparing = set(forward_lines[path])
                if block.follows_a_loop:  # The rollout is over, so this must be for the update.
                    preparing |= tensor_lines[path]
                first = min(preparing.intersection(block.lead_in), default=block.lines.start)
                next_step = min((each for each in step_lines if each > line), default=math.inf)
                copies = [each for each in copy_lines[path] if each < next_step]
                update[path].update(range(first, max([block.lines[-1], *copies]) + 1))
        return update

    def _find_acting(self, forwards: list[Stack], update: _Lines) -> _Lines:
        acting: _Lines = defaultdict(set)
        for path, lines in self._branch_lines(forwards).items():
            step_lines = self._step_lines[path]
            for line in lines:
                block = _largest_statement(path.file, line, without=step_lines | update[path])
                acting[path].update(block.lines)
                if not is_user_code("", path.file):  # A library then converts and clips the action.
                    next_step = min((each for each in step_lines if each > line), default=line)
                    acting[path].update(range(line, next_step))
        return acting

    def _branch_depth(self, stack: Stack) -> int | None:
        """Return the depth at which a function of the loop leaves the path to a step."""
        depth = self.depth_of(stack)
        is_in_loop = depth < len(stack) and _call_path(stack, depth) in self._step_lines
        return depth if is_in_loop else None

    def _branch_lines(self, stacks: list[Stack]) -> _Lines:
        lines: _Lines = defaultdict(set)
        for stack in stacks:
            if (depth := self._branch_depth(stack)) is not None:
                lines[_call_path(stack, depth)].add(stack[depth].line)
        return lines


class _LoopPart:
    """The update, or acting: its lines in the loop, and the stacks that showed its work."""

    def __init__(self, lines: _Lines, work: list[Stack]) -> None:
        self._lines = lines
        self._work_lines = _lines_on(work)
        self._work_functions: set[_CallPath] = set()  # The innermost user code of each stack.
        for stack in work:
            user_depths = [depth for depth, frame in enumerate(stack) if frame.is_user_code]
            self._work_functions.update(_call_path(stack, depth) for depth in user_depths[-1:])

    def contains(self, stack: Stack, branch: int | None, has_tensors: bool) -> bool:
        if branch is None:
            return False
        if stack[branch].line not in self._lines.get(_call_path(stack, branch), ()):
            return False
        return has_tensors or not any(
            self._is_unrelated_call(stack, depth, is_in_loop=depth == branch)
            for depth in range(branch, len(stack) - 1)
        )

    def _is_unrelated_call(self, stack: Stack, depth: int, is_in_loop: bool) -> bool:
        """Return whether a frame calls a user's function that has nothing to do with the work.

        In the loop, any such call is unrelated. Deeper in, only a call after the work is.
        """
        path, line, callee = _call_path(stack, depth), stack[depth].line, stack[depth + 1]
        work_lines = self._work_lines.get(path, set())
        if line in work_lines or not callee.is_user_code or callee.function.startswith("<"):
            return False
        if re.fullmatch(UPDATE_HELPERS, callee.function):
            return False
        is_after_work = line > max(work_lines, default=line) and path not in self._work_functions
        return is_in_loop or is_after_work


class _SourceBlock(NamedTuple):
    lines: range
    lead_in: range = range(0)  # The lines between it and the last excluded statement before it.
    follows_a_loop: bool = False  # Whether that excluded statement is a loop.


def _largest_statement(file: str, line: int, without: set[int]) -> _SourceBlock:
    """Return the largest statement around `line` that has none of the lines in `without`."""

    def is_excluded(statement: ast.stmt) -> bool:
        return not without.isdisjoint(lines_of(statement))

    for body, index in statements_around(file, line):
        if is_excluded(body[index]):
            continue
        lines = lines_of(body[index])
        if before := next(filter(is_excluded, reversed(body[:index])), None):
            lead_in = range(lines_of(before).stop, lines.start)
            return _SourceBlock(lines, lead_in, isinstance(before, ast.For | ast.While))
        return _SourceBlock(lines)
    return _SourceBlock(range(line, line + 1))  # The source may be missing.


def _lines_on(stacks: Iterable[Stack]) -> _Lines:
    lines: _Lines = defaultdict(set)
    for stack in stacks:
        for depth, frame in enumerate(stack):
            lines[_call_path(stack, depth)].add(frame.line)
    return lines


def _call_path(stack: Stack, depth: int) -> _CallPath:
    return _CallPath(stack[:depth], stack[depth].file, stack[depth].function)

"""Opponents for PettingZoo's tic-tac-toe and Connect Four, which share no code with Outpace."""

import math
import random
from functools import cache

import numpy as np

_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_HEIGHT, _WIDTH = 6, 7
_SIMULATIONS, _EXPLORATION = 100, 2.0  # As OpenSpiel's example has it.


def losing_lines(act, against_any_move: bool) -> int:
    """Play every game of tic-tac-toe that minimax could play, on both sides, and count losses."""

    @cache
    def ours(mine: frozenset, theirs: frozenset) -> int:
        if _has_won(theirs) or not _free(mine, theirs):
            return int(_has_won(theirs))
        planes = np.array([[cell in mine, cell in theirs] for cell in range(9)], np.int8)
        obs = {"observation": planes.reshape(3, 3, 2), "action_mask": 1 - planes.sum(1)}
        return others(theirs, mine | {int(act(obs))})

    def others(mine: frozenset, theirs: frozenset) -> int:
        moves = [] if _has_won(theirs) else _free(mine, theirs)
        values = {cell: -_value(theirs, mine | {cell}) for cell in moves}
        chosen = [c for c in moves if against_any_move or values[c] == max(values.values())]
        return sum(ours(theirs, mine | {cell}) for cell in chosen)

    return ours(frozenset(), frozenset()) + others(frozenset(), frozenset())


def _has_won(cells: frozenset) -> bool:
    return any(cells.issuperset(line) for line in _LINES)


def _free(mine: frozenset, theirs: frozenset) -> list[int]:
    return [cell for cell in range(9) if cell not in mine and cell not in theirs]


@cache
def _value(mine: frozenset, theirs: frozenset) -> int:
    if _has_won(theirs):
        return -1
    return max((-_value(theirs, mine | {cell}) for cell in _free(mine, theirs)), default=0)


def mcts(obs) -> int:
    """Connect Four by UCT, with one random rollout for each simulation. It backs up proofs."""
    planes = obs["observation"][::-1]
    mine, theirs = (
        sum(1 << int(column * (_HEIGHT + 1) + row) for row, column in np.argwhere(planes[..., k]))
        for k in (0, 1)
    )
    root = _Node(mine, theirs)
    for _ in range(_SIMULATIONS):
        root.simulate()
    return max(root.children, key=lambda column: root.children[column].rank)


class _Node:
    """A board is a bit for each cell. Values are for the player who has just moved."""

    def __init__(self, mover: int, waiter: int) -> None:
        self.mover, self.waiter, self.children = mover, waiter, {}
        self.visits = self.total = 0
        self.proof = 1 if _has_four(waiter) else None if _columns(mover | waiter) else 0

    @property
    def rank(self) -> tuple:
        return self.proof or 0, self.visits, self.total

    def simulate(self) -> int:
        if self.proof is not None:
            value = self.proof
        elif not self.visits:
            value = -_rollout(self.mover, self.waiter)
        else:
            value = -max(self._expanded(), key=self._priority).simulate()
            proofs = [child.proof for child in self.children.values()]
            if 1 in proofs or None not in proofs:
                self.proof = -max(proof for proof in proofs if proof is not None)
        self.visits, self.total = self.visits + 1, self.total + value
        return value

    def _expanded(self) -> list["_Node"]:
        if not self.children:
            columns = _columns(self.mover | self.waiter)
            for column in random.sample(columns, len(columns)):
                moved = _drop(self.mover, self.waiter, column)
                self.children[column] = _Node(self.waiter, moved)
        return list(self.children.values())

    def _priority(self, child: "_Node") -> float:
        if not child.visits:
            return math.inf
        if child.proof is not None:
            return child.proof
        bonus = _EXPLORATION * math.sqrt(math.log(self.visits) / child.visits)
        return child.total / child.visits + bonus


def _columns(taken: int) -> list[int]:
    return [c for c in range(_WIDTH) if not taken >> (c * (_HEIGHT + 1) + _HEIGHT - 1) & 1]


def _drop(mover: int, waiter: int, column: int) -> int:
    taken = mover | waiter
    return mover | (taken + (1 << column * (_HEIGHT + 1))) & ~taken


def _has_four(board: int) -> bool:
    pairs = ((board & board >> shift, shift) for shift in (1, _HEIGHT, _HEIGHT + 1, _HEIGHT + 2))
    return any(pair & pair >> 2 * shift for pair, shift in pairs)


def _rollout(mover: int, waiter: int) -> int:
    """For the player who is to move."""
    sign = 1
    while columns := _columns(mover | waiter):
        mover, waiter = waiter, _drop(mover, waiter, random.choice(columns))
        if _has_four(waiter):
            return sign
        sign = -sign
    return 0

"""Distributions of returns over fixed, evenly spaced values, which are called atoms (C51).

`compiled/atoms.py` is the compiled form. Tensors are typed `Any`, since acting needs no PyTorch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace.utils.jit import Array


def expected(logits: Array, support: Array) -> Array:
    """The mean of each distribution. The last axis has the atoms."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    # A matrix product might round equal rows differently, and so break a tie.
    return np.asarray((odds * support).sum(axis=-1) / odds.sum(axis=-1))


def project(probs: Any, returns: Any, end: float) -> Any:
    """Split each return's probability between the two atoms around it. They span -end to end."""
    atoms = probs.shape[1]
    position = (returns.clamp(-end, end) + end) * ((atoms - 1) / (2 * end))
    lower = position.floor().clamp(max=atoms - 2)
    upper_probs = probs * (position - lower)
    result = probs.new_zeros(probs.shape).scatter_add_(1, lower.long(), probs - upper_probs)
    return result.scatter_add_(1, lower.long() + 1, upper_probs)

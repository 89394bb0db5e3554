"""Train an actor as if its inputs had a mean of zero.

A CNN's features are all positive, so every weight that reads them can push an action up in all
states at once. A policy then settles on one action for everywhere, after a lucky episode, before it
has learnt to tell the states apart. With centred features only the bias can do that, and slowly.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def centered(weight: Any, bias: Any, d_weight: Any, d_bias: Any, mean: Any) -> Iterator[None]:
    """Wrap an optimiser's step for a linear layer, in arrays or tensors, outputs by inputs."""
    d_weight -= d_bias[:, None] * mean
    before = weight * 1
    yield
    bias -= (weight - before) @ mean

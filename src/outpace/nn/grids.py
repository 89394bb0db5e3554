"""Find the grids in the observation vector, such as a board or MiniGrid's view.

A grid gets a CNN, and the MLP still reads its cells too. So an array that only has the shape of a
grid costs time, and loses nothing.
"""

from __future__ import annotations

import numpy as np

from outpace.data.normalize import field_width, input_size
from outpace.utils.jit import Array
from outpace_worker.spec import CATEGORY, Field, Spec

_MIN_SIDE = 5  # In a smaller grid, one patch would be most of it.


def grid_columns(spec: Spec) -> list[Array]:
    """For each grid, the column in the network's inputs of each frame, row, column and channel."""
    frames, grids, start = np.arange(input_size(spec)).reshape(spec.frame_stack, -1), [], 0
    for field in spec.vectors:
        own = frames[:, start : (start := start + field_width(field))]
        if is_grid(field):
            grids.append(np.stack([_channels_last(each.reshape(field.shape)) for each in own]))
    return grids


def is_grid(field: Field) -> bool:
    """Two axes of floats are more likely a table, or a time series."""
    has_grid_axes = len(field.shape) == 3 or (len(field.shape) == 2 and "float" not in field.dtype)
    if field.kind == CATEGORY or not has_grid_axes:
        return False
    return bool(min(_channels_last(np.empty(field.shape)).shape[:2]) >= _MIN_SIDE)


def _channels_last(grid: Array) -> Array:
    """Two equal axes are the sides. Without those, the shorter end has the channels."""
    first, middle, last = (grid := np.atleast_3d(grid)).shape
    is_channels_first = first != middle and (middle == last or first < last)
    return grid.transpose(1, 2, 0) if is_channels_first else grid

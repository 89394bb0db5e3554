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
        if _is_grid(field):
            grids.append(own[:, _channels_last(field)])
    return grids


def _is_grid(field: Field) -> bool:
    """Two axes of floats are more likely a table, or a time series."""
    if field.kind == CATEGORY:
        has_grid_axes = len(field.shape) == 2 and len(set(field.choices)) == 1
    else:
        has_grid_axes = len(field.shape) in ((3,) if "float" in field.dtype else (2, 3))
    return has_grid_axes and field.size > 0 and min(_channels_last(field).shape[:2]) >= _MIN_SIDE


def _channels_last(field: Field) -> Array:
    """The index of each of the field's inputs. A one-hot cell has a channel for each value."""
    grid = np.arange(field_width(field)).reshape(*field.shape[:2], -1)
    first, middle, last = grid.shape
    is_channels_first = first != middle and (middle == last or first < _MIN_SIDE)
    return grid.transpose(1, 2, 0) if is_channels_first and len(field.shape) == 3 else grid

"""Convert an image to its stored form: height, width, channels."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Sequence

import numpy as np

from outpace_worker.spec import Field

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_OPENCV_CHANNELS = 4  # OpenCV's area resize takes at most this many channels.
_MAX_CHANNELS_COPIED_SINGLY = 8


def to_stored(image: np.ndarray[Any, Any], field: Field) -> np.ndarray[Any, Any]:
    """Reorder and resize an image that has the field's shape and stored dtype."""
    if field.axes == "HW":
        image = image[:, :, None]
    elif field.axes != "HWC":
        image = image.transpose([field.axes.index(axis) for axis in "HWSC" if axis in field.axes])
        image = image.reshape(*image.shape[:2], -1)
    return resize(image, *field.resize) if field.resize else image


def copy_image(target: np.ndarray[Any, Any], image: np.ndarray[Any, Any]) -> None:
    """Copy an image. NumPy interleaves a few channels much faster if it copies one at a time."""
    if image.shape[2] <= _MAX_CHANNELS_COPIED_SINGLY and image.strides[2] != image.itemsize:
        for channel in range(image.shape[2]):
            target[:, :, channel] = image[:, :, channel]
    else:
        target[...] = image


def from_screen(screen: np.ndarray[Any, Any], field: Field) -> np.ndarray[Any, Any]:
    """Convert an RGB screen to the small grey frame that the policy was trained on."""
    grey = np.rint(screen @ LUMA).astype(np.uint8)
    return resize(grey[:, :, None], *field.shape)[:, :, 0]


def resize(image: np.ndarray[Any, Any], height: int, width: int) -> np.ndarray[Any, Any]:
    """Resize by averaging the area that each new pixel covers, so that thin lines remain."""
    cv2 = _opencv()
    if cv2 is None:
        return resize_with_numpy(image, height, width)
    parts = [
        cv2.resize(
            image[:, :, first : first + _OPENCV_CHANNELS],
            (width, height),
            interpolation=cv2.INTER_AREA,
        ).reshape(height, width, -1)
        for first in range(0, image.shape[2], _OPENCV_CHANNELS)
    ]
    return np.concatenate(parts, axis=2)


def resizing_matrices(old: Sequence[int], new: Sequence[int]) -> list[np.ndarray[Any, Any]]:
    """Return the two matrices, for rows and for columns, that are equivalent to `resize`."""
    matrices = []
    for axis in range(2):
        matrix = np.zeros((new[axis], old[axis]), np.float32)
        for line in range(old[axis]):
            image = np.zeros((*old, 1), np.float32)
            image.swapaxes(0, axis)[line] = 1
            matrix[:, line] = resize(image, *new).swapaxes(0, axis)[:, 0, 0]
        matrices.append(matrix)
    return matrices


def resize_with_numpy(image: np.ndarray[Any, Any], height: int, width: int) -> np.ndarray[Any, Any]:
    rows = np.tensordot(_coverage(image.shape[0], height), image.astype(np.float32), axes=1)
    resized: np.ndarray[Any, Any] = _coverage(image.shape[1], width) @ rows
    return np.rint(resized).astype(np.uint8) if image.dtype == np.uint8 else resized


@lru_cache(maxsize=None)
def _coverage(old: int, new: int) -> np.ndarray[Any, Any]:
    """Return the weight of each old pixel (columns) in each new pixel (rows)."""
    edges = np.arange(new + 1) * (old / new)
    pixels = np.arange(old)
    overlap = np.minimum(edges[1:, None], pixels + 1) - np.maximum(edges[:-1, None], pixels)
    return np.asarray(overlap.clip(min=0) * (new / old), np.float32)


@lru_cache(maxsize=None)
def _opencv() -> Any:
    try:
        import cv2
    except ImportError:
        return None
    return cv2

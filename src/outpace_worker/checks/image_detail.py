"""Measure whether an env's images would lose much detail if they were made smaller."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from outpace_worker.checks.determinism import step_all
from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.images import resize
from outpace_worker.envs.slots import READY
from outpace_worker.ipc import protocol

_EPISODES, _STEPS = 3, 5
# The shares of variance to keep. The second is low because most of what changes in a 3D view is
# moving texture.
_MIN_FRAME_VARIANCE, _MIN_CHANGE_VARIANCE = 0.5, 0.15
_TILE = 4  # The side of a tile, in pixels of the small image.
# A tile loses its pattern if its contrast is above this share of the range, and resizing keeps less
# than this share of its variance.
_CONTRAST, _MIN_TILE_VARIANCE = 0.2, 0.1


def first_safe_size(
    env_factory: EnvFactory, sizes: list[tuple[int, int]], heartbeat: Callable[[bytes], None]
) -> tuple[int, int] | None:
    """Return the first of these sizes at which frames from random steps lose little detail."""
    samples = _sample_frames(env_factory, heartbeat)
    for size in sizes:
        heartbeat(protocol.RUNNING)
        if not any(loses_detail(frames, size) for frames in samples):
            return size
    return None


def loses_detail(frames: list[np.ndarray[Any, Any]], size: tuple[int, int]) -> bool:
    """Test the frames, and also their differences, which a large background could hide."""
    mean = sum(frame.astype(np.float32) for frame in frames) / np.float32(len(frames))
    span = float(max(map(np.max, frames))) - float(min(map(np.min, frames)))
    for background, min_share in (
        (np.float32(0), _MIN_FRAME_VARIANCE),
        (mean, _MIN_CHANGE_VARIANCE),
    ):
        total = kept = 0.0
        for frame in frames:
            image = frame.astype(np.float32) - background
            small = resize(image, *size)
            tiles = size[0] // _TILE, size[1] // _TILE
            before, after = _variances(image, tiles), _variances(small, tiles)
            if np.any((before > (_CONTRAST * span) ** 2) & (after < _MIN_TILE_VARIANCE * before)):
                return True
            total += float(_variances(image, (1, 1)).sum())
            kept += float(_variances(small, (1, 1)).sum())
        if span and kept < min_share * total - 1e-9 * span**2:
            return True
    return False


def _variances(image: np.ndarray[Any, Any], tiles: tuple[int, int]) -> np.ndarray[Any, Any]:
    """Return the variance of each channel within each tile."""
    variances: np.ndarray[Any, Any] = resize(image * image, *tiles) - resize(image, *tiles) ** 2
    return variances


def _sample_frames(
    env_factory: EnvFactory, heartbeat: Callable[[bytes], None]
) -> list[list[np.ndarray[Any, Any]]]:
    """Return some frames for each image field of the observation."""
    envs = env_factory.first_runner()
    rows = random_rows(env_factory.spec.actions, _EPISODES * _STEPS, seed=3)
    samples: list[list[np.ndarray[Any, Any]]] = [[] for _ in env_factory.spec.images]
    for step, row in enumerate(rows):
        if step % _STEPS == 0:
            heartbeat(protocol.FIRST_RESET)
            envs.reset(step)
        else:
            heartbeat(protocol.RUNNING)
            step_all(envs, row)
        trajectory = np.argmax(envs.slots.status & READY)
        for frames, images in zip(samples, envs.slots.current.images):
            frames.append(np.nan_to_num(images[trajectory], posinf=0, neginf=0))
    return samples

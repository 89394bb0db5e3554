"""Measure whether an env's images would lose much if they were shrunk."""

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
# The least shares of variance to keep. Textures that move are most of what changes in a 3D scene.
_OF_FRAMES, _OF_CHANGES = 0.5, 0.15
_TILE = 4  # Its side, in pixels of the small image.
# A tile's pattern is erased if its contrast is over this share of the range, and so little is kept.
_CONTRAST, _KEPT = 0.2, 0.1


def first_harmless_size(
    env_factory: EnvFactory, sizes: list[tuple[int, int]], show_life: Callable[[bytes], None]
) -> tuple[int, int] | None:
    """The first of these sizes at which frames of random play lose little."""
    samples = _frames(env_factory, show_life)
    for size in sizes:
        show_life(protocol.RUNNING)
        if not any(loses_much(frames, size) for frames in samples):
            return size
    return None


def loses_much(frames: list[np.ndarray[Any, Any]], size: tuple[int, int]) -> bool:
    """Either the frames or what differs among them, which a large background could hide."""
    mean = sum(frame.astype(np.float32) for frame in frames) / np.float32(len(frames))
    span = float(max(map(np.max, frames))) - float(min(map(np.min, frames)))
    for background, least in ((np.float32(0), _OF_FRAMES), (mean, _OF_CHANGES)):
        whole = kept = 0.0
        for frame in frames:
            image = frame.astype(np.float32) - background
            small = resize(image, *size)
            tiles = size[0] // _TILE, size[1] // _TILE
            before, after = _variances(image, tiles), _variances(small, tiles)
            if np.any((before > (_CONTRAST * span) ** 2) & (after < _KEPT * before)):
                return True
            whole += float(_variances(image, (1, 1)).sum())
            kept += float(_variances(small, (1, 1)).sum())
        if span and kept < least * whole - 1e-9 * span**2:
            return True
    return False


def _variances(image: np.ndarray[Any, Any], tiles: tuple[int, int]) -> np.ndarray[Any, Any]:
    """Of each channel within each tile."""
    variances: np.ndarray[Any, Any] = resize(image * image, *tiles) - resize(image, *tiles) ** 2
    return variances


def _frames(
    env_factory: EnvFactory, show_life: Callable[[bytes], None]
) -> list[list[np.ndarray[Any, Any]]]:
    """For each image of the observation."""
    envs, rows = (
        env_factory.over(slice(1)),
        random_rows(env_factory.spec.actions, _EPISODES * _STEPS, 3),
    )
    samples: list[list[np.ndarray[Any, Any]]] = [[] for _ in env_factory.spec.images]
    for step, row in enumerate(rows):
        if step % _STEPS == 0:
            show_life(protocol.FIRST_RESET)
            envs.reset(step)
        else:
            show_life(protocol.RUNNING)
            step_all(envs, row)
        trajectory = np.argmax(envs.slots.status & READY)
        for frames, images in zip(samples, envs.slots.current.images):
            frames.append(np.nan_to_num(images[trajectory], posinf=0, neginf=0))
    return samples

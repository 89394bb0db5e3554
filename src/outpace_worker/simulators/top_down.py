"""A picture of an Animal-AI arena from above."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Iterable

import numpy as np

from outpace_worker.simulators.arena_file import SIDE, Arena, Item

PIXELS = 240
_FLOOR, _AGENT, _GREY = (222, 205, 170), (30, 90, 230), (150, 150, 150)
# The first key that is part of the item's name gives the colour.
_COLOURS = {
    "BadGoal": (220, 40, 40),
    "Decoy": (120, 120, 120),
    "GoodGoalMulti": (240, 200, 30),
    "GoodGoal": (40, 180, 60),
    "Goal": (160, 90, 200),
    "DeathZone": (200, 60, 60),
    "HotZone": (245, 150, 50),
    "Transparent": (190, 220, 235),
    "Ramp": (230, 60, 230),
}


def draw(arena: Arena, positions: Iterable[Any]) -> np.ndarray[Any, Any]:
    """Draw the arena and its agents, with x to the right and z upward."""
    frame = _background(arena).copy()
    for x, _, z in positions:
        frame[_pixels_of(Item("Agent", x, z, 1.5, 1.5, 0.0, None), is_round=True)] = _AGENT
    return frame


@lru_cache(maxsize=16)
def _background(arena: Arena) -> np.ndarray[Any, Any]:
    frame = np.full((PIXELS, PIXELS, 3), _FLOOR, np.uint8)
    for item in sorted(
        arena.items, key=lambda item: ("Zone" not in item.name, "Goal" in item.name)
    ):
        default = next((colour for part, colour in _COLOURS.items() if part in item.name), _GREY)
        frame[_pixels_of(item, is_round="Goal" in item.name)] = item.colour or default
    return frame


def _pixels_of(item: Item, is_round: bool) -> np.ndarray[Any, Any]:
    pixel = SIDE / PIXELS
    centres = (np.arange(PIXELS) + 0.5) * pixel
    right, up = centres[None] - item.x, centres[::-1, None] - item.z
    half_width, half_depth = (max(side, 1.5 * pixel) / 2 for side in (item.width, item.depth))
    if is_round:
        return np.asarray(right**2 + up**2 <= half_width**2)
    cos, sin = math.cos(math.radians(item.degrees)), math.sin(math.radians(item.degrees))
    across, along = right * cos - up * sin, right * sin + up * cos
    return np.asarray((np.abs(across) <= half_width) & (np.abs(along) <= half_depth))

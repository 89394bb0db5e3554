"""`arena`: find the food in a walled room, from a first-person view."""

import math
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, MultiDiscrete

_VIEW, _MAP, _HALF_ROOM, _STEPS = 84, 160, 5.0, 100
_STRIDE, _TURN, _FIELD_OF_VIEW, _FOOD_RADIUS = 0.5, 0.3, math.pi / 2, 0.6
_SKY, _FLOOR, _WALL = (120, 160, 220), (150, 130, 100), (90, 90, 90)
_FOOD, _AGENT = (40, 220, 40), (30, 60, 220)


class Arena(gymnasium.Env):
    """Actions are (still, forward, back) and (straight, left, right). `render` looks from above.

    The food gives 1, and every step costs 1/100.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, render_mode: str = "rgb_array") -> None:
        self.render_mode = render_mode
        self.observation_space = Box(0, 255, (_VIEW, _VIEW, 3), np.uint8)
        self.action_space = MultiDiscrete([3, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Positions are complex numbers, so that a turn is a multiplication.
        heading, bearing = np.exp(1j * self.np_random.uniform(0, math.tau, 2))
        self.position, self.heading = 0j, heading
        self.food = bearing * self.np_random.uniform(3, 4)
        self.steps = 0
        return self._view(), {}

    def step(self, action):
        self.heading *= np.exp(1j * _TURN * (0, 1, -1)[action[1]])
        moved = self.position + self.heading * _STRIDE * (0, 1, -1)[action[0]]
        limit = _HALF_ROOM - 0.3
        self.position = complex(*np.clip((moved.real, moved.imag), -limit, limit))
        self.steps += 1
        found_food = bool(abs(self.food - self.position) < _FOOD_RADIUS + 0.4)
        return (
            self._view(),
            found_food - 1 / _STEPS,
            found_food,
            self.steps >= _STEPS,
            {"success": found_food},
        )

    def render(self) -> np.ndarray:
        axis = np.linspace(-_HALF_ROOM, _HALF_ROOM, _MAP)
        positions = axis[None, :] - 1j * axis[:, None]
        image = np.full((_MAP, _MAP, 3), _FLOOR, np.uint8)
        image[abs(positions - self.food) < _FOOD_RADIUS] = _FOOD
        image[abs(positions - self.position) < 0.3] = _AGENT
        image[abs(positions - self.position - 0.35 * self.heading) < 0.12] = _AGENT
        return image

    def _view(self) -> np.ndarray:
        angles = np.linspace(_FIELD_OF_VIEW / 2, -_FIELD_OF_VIEW / 2, _VIEW)
        rays = self.heading * np.exp(1j * angles)
        to_wall = np.minimum(
            (_HALF_ROOM - np.sign(rays.real) * self.position.real) / (abs(rays.real) + 1e-9),
            (_HALF_ROOM - np.sign(rays.imag) * self.position.imag) / (abs(rays.imag) + 1e-9),
        )
        food = (self.food - self.position) / rays  # Along each ray, and across it.
        sees_food = (food.real > 0) & (abs(food.imag) < _FOOD_RADIUS)
        heights = abs(np.linspace(-1, 1, _VIEW))[:, None]
        image = np.empty((_VIEW, _VIEW, 3), np.uint8)
        image[: _VIEW // 2], image[_VIEW // 2 :] = _SKY, _FLOOR
        image[heights * to_wall * np.cos(angles) < 1] = _WALL
        image[sees_food & (heights * food.real < 1)] = _FOOD
        return image

"""Scripted experts, and envs that also observe their true state, for `benchmarks.imitation`."""

import heapq

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from benchmarks.workloads.camera_server import SIDE

_ACROSS = np.linspace(-1, 1, SIDE)
_PIXELS = np.add.outer(np.arange(36) - 17.5, 1j * (np.arange(36) - 17.5))
_LEFT, _RIGHT, _FORWARD, _PICK_UP, _TOGGLE = 0, 1, 2, 3, 5
_AHEAD = (1, 0), (0, 1), (-1, 0), (0, -1)


def drive(obs):
    """For `camera`. It reads the car's offset and the bend from two rows of the image."""
    near, far = obs["camera"][-1, :, 0] == 240, obs["camera"][32, :, 1] != 150
    offset = -_ACROSS[near].mean() / 0.6 if near.any() else 0.0
    bend = (_ACROSS[far].mean() + 0.06 * offset) / 0.486
    return (0.15 * bend - 0.3 * offset) / 0.25, 1.0


def walk_to_the_goal(env):
    """For MiniGrid's rooms. It sees the whole grid, fetches any key, and opens doors."""
    world = env.unwrapped
    has_key = any(cell and cell.type == "key" for cell in world.grid.grid)
    wanted = "key" if has_key else "goal"
    paths, seen = [(0, (*map(int, world.agent_pos), int(world.agent_dir)), ())], set()
    while True:
        length, (x, y, facing), actions = heapq.heappop(paths)
        if (x, y, facing) in seen:
            continue
        seen.add((x, y, facing))
        ahead = x + _AHEAD[facing][0], y + _AHEAD[facing][1]
        cell = world.grid.get(*ahead)
        if cell and cell.type == wanted:
            return (*actions, _PICK_UP if has_key else _FORWARD)[0]
        moves = {_LEFT: (x, y, (facing - 1) % 4), _RIGHT: (x, y, (facing + 1) % 4)}
        if cell is None or (cell.type == "door" and not has_key):
            moves[_TOGGLE if cell and not cell.is_open else _FORWARD] = *ahead, facing
        for action, state in moves.items():
            heapq.heappush(paths, (length + 1, state, actions or (action,)))


class PendulumFromPixels(gymnasium.ObservationWrapper):
    """Gymnasium's Pendulum as a 36x36 image, and if asked for, its usual observation too."""

    def __init__(self, has_state: bool) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))
        parts = {"view": Box(0, 255, (*_PIXELS.shape, 1), np.uint8)}
        if has_state:
            parts["state"] = self.env.observation_space
        self.observation_space = Dict(parts)

    def observation(self, observation):
        turned = _PIXELS * complex(observation[0], -observation[1])
        distance = np.abs(turned - turned.real.clip(0, 15))
        view = (255 * (2.5 - distance).clip(0, 1)).astype(np.uint8)[..., None]
        parts = {"view": view, "state": observation}
        return {key: parts[key] for key in self.observation_space}

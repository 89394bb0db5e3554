"""Public first-person tasks, each of which observes only a screen of 60x80."""

from functools import partial

import gymnasium
import numpy as np

SCREEN = (60, 80)  # As in ViZDoom's example for SB3, and MiniWorld's default.
FRAME_SKIP = 4  # As in ViZDoom's own examples.


class SmallScreen(gymnasium.ObservationWrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 255, (*SCREEN, 3), np.uint8)

    def observation(self, observation):
        import cv2

        return cv2.resize(observation["screen"], SCREEN[::-1], interpolation=cv2.INTER_AREA)


def doom(scenario: str) -> gymnasium.Env:
    name = f"vizdoom.gymnasium_wrapper:Vizdoom{scenario}-v1"
    return SmallScreen(gymnasium.make(name, frame_skip=FRAME_SKIP))


def hallway() -> gymnasium.Env:
    import pyglet

    pyglet.options["headless"] = True
    return gymnasium.make("miniworld:MiniWorld-Hallway-v0")


FIRST_PERSON = {
    "doom-basic": partial(doom, "Basic"),
    "doom-center": partial(doom, "DefendCenter"),
    "hallway": hallway,
}

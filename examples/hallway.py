"""Find the red box in a 3D hallway. It needs `pip install miniworld`, and on Linux EGL and GLU.

outpace train examples/hallway.py:make --until-return 0.97 --time 20m
"""

import sys

import gymnasium
import pyglet

pyglet.options["headless"] = sys.platform == "linux"  # Before MiniWorld opens a window.


def make(world: str = "MiniWorld-Hallway-v0") -> gymnasium.Env:
    return gymnasium.make(f"miniworld:{world}", render_mode="rgb_array")

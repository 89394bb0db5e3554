"""Walk to the monster and shoot it, from pixels. It needs `pip install vizdoom`.

outpace train examples/doom.py:make --until-return 70 --time 10m
"""

import gymnasium
import vizdoom.gymnasium_wrapper  # noqa: F401  The import registers the env ids.


def make(scenario: str = "VizdoomBasic-v1") -> gymnasium.Env:
    # The game's own frame skip is faster than action_repeat, since it draws only the last frame.
    return gymnasium.make(scenario, frame_skip=4, render_mode="rgb_array")

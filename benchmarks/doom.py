"""ViZDoom's Basic scenario from pixels, defaults against SB3's: `python -m benchmarks.doom`."""

from functools import partial

import cv2
import gymnasium
import numpy as np

from benchmarks.harness import alternating, main, spread, trial
from benchmarks.planner_trials import DOOM
from benchmarks.trials import sb3, to_a_return, train
from outpace.utils.machine import usable_cores

GOAL = 70  # Walking over and shooting once gives about 80, and random play about -170.
FRAME_SKIP = 4  # As in ViZDoom's own examples.
SMALL = (60, 80)
MAX_SECONDS = 240


def small_doom() -> gymnasium.Env:
    """Observe only the screen, at the size that ViZDoom's example for SB3 uses."""
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make(DOOM, frame_skip=FRAME_SKIP),
        lambda obs: cv2.resize(obs["screen"], SMALL[::-1], interpolation=cv2.INTER_AREA),
        gymnasium.spaces.Box(0, 255, (*SMALL, 3), np.uint8),
    )


def outpace_doom(seed: int, is_small: bool) -> dict:
    env, args = (small_doom, {}) if is_small else (DOOM, {"frame_skip": FRAME_SKIP})
    return to_a_return(train(env, env_arg=args, seed=seed, until_return=GOAL, steps=200_000)[0])


def sb3_doom(seed: int) -> dict:
    with small_doom() as env:
        settings = {"policy": "CnnPolicy"}
        return sb3(env, seed, usable_cores(), 10**6, GOAL, settings, MAX_SECONDS)


def basic() -> dict:
    """SB3 is stopped at its time limit, so the ratio is a lower bound if SB3 missed the goal."""
    runs = alternating(
        3,
        outpace=partial(trial, outpace_doom, is_small=True),
        sb3=partial(trial, sb3_doom),
        as_registered=partial(trial, outpace_doom, is_small=False),
    )
    pairs = zip(runs["sb3"], runs["outpace"], strict=True)
    figures = {"times sooner": spread(a["seconds"] / b["seconds"] for a, b in pairs)}
    for side, results in runs.items():
        figures |= {f"{side} {key}": spread(run[key] for run in results) for key in results[0]}
    return {"figures": figures, "runs": runs}


if __name__ == "__main__":
    from benchmarks import doom  # A trial finds its function by the module's name.

    main({"basic": doom.basic}, "doom", __doc__)

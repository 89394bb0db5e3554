"""ViZDoom's Basic scenario from pixels, defaults against SB3's: `python -m benchmarks.doom`."""

from functools import partial

from benchmarks.harness import alternating, main, spread, trial
from benchmarks.trials import sb3, to_a_return, train
from benchmarks.workloads.first_person import doom
from outpace.utils.machine import usable_cores

GOAL = 70  # Walking over and shooting once gives about 80, and random play about -170.
MAX_SECONDS = 240


def outpace_doom(seed: int) -> dict:
    return to_a_return(
        train(partial(doom, "Basic"), seed=seed, until_return=GOAL, steps=200_000)[0]
    )


def sb3_doom(seed: int) -> dict:
    with doom("Basic") as env:
        settings = {"policy": "CnnPolicy"}
        return sb3(env, seed, usable_cores(), 10**6, GOAL, settings, MAX_SECONDS)


def basic() -> dict:
    """SB3 is stopped at its time limit, so the ratio is a lower bound if SB3 missed the goal."""
    runs = alternating(
        3,
        outpace=partial(trial, outpace_doom),
        sb3=partial(trial, sb3_doom),
    )
    pairs = zip(runs["sb3"], runs["outpace"], strict=True)
    figures = {"times sooner": spread(a["seconds"] / b["seconds"] for a, b in pairs)}
    for side, results in runs.items():
        figures |= {f"{side} {key}": spread(run[key] for run in results) for key in results[0]}
    return {"figures": figures, "runs": runs}


if __name__ == "__main__":
    from benchmarks import doom as named  # A trial finds its function by the module's name.

    main({"basic": named.basic}, "doom", __doc__)

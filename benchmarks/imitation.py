"""Learning from an expert, demonstrations or the true state: `python -m benchmarks.imitation`.

Each row is one seed, with the defaults.
"""

from functools import partial

from benchmarks import imitation_trials as trials
from benchmarks.harness import main, one_run, trial

SEEDS = 5
SIDES = {
    "camera-expert": partial(trial, trials.camera),
    "hopper-expert": partial(trial, trials.hopper, has_expert=True),
    "hopper-alone": partial(trial, trials.hopper, has_expert=False),
    "sparse-demos": partial(trial, trials.sparse, has_demos=True),
    "sparse-alone": partial(trial, trials.sparse, has_demos=False),
    "pendulum-sac-privileged": partial(trial, trials.pendulum, algo="sac", is_privileged=True),
    "pendulum-sac-alone": partial(trial, trials.pendulum, algo="sac", is_privileged=False),
    "pendulum-ppo-privileged": partial(trial, trials.pendulum, algo="ppo", is_privileged=True),
    "pendulum-ppo-alone": partial(trial, trials.pendulum, algo="ppo", is_privileged=False),
}


def measure(side: str, seed: int) -> dict:
    return one_run(SIDES[side](seed=seed))


ROWS = {f"{side}-{s}": partial(measure, side, s) for s in range(SEEDS) for side in SIDES}

if __name__ == "__main__":
    main(ROWS, "imitation", __doc__)

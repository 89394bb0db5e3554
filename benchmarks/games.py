"""Self-play and several policies: `python -m benchmarks.games`.

Each row is one seed, with the defaults.
"""

from functools import partial

from benchmarks import games_trials as trials
from benchmarks.harness import main, one_run, trial
from benchmarks.peers import speaker_listener
from benchmarks.peers.environments import python_of

SEEDS = 3


def rllib(seed: int) -> dict:
    return trial(speaker_listener.with_rllib, python=python_of("rllib"), seed=seed)


SIDES = {
    "tic-tac-toe": partial(trial, trials.tic_tac_toe),
    "connect-four": partial(trial, trials.connect_four),
    **{name: partial(trial, trials.particles, name=name) for name in trials.PARTICLES},
    "race-outpace": partial(trial, speaker_listener.with_outpace),
    "race-rllib": rllib,
}


def measure(side: str, seed: int) -> dict:
    return one_run(SIDES[side](seed=seed))


ROWS = {f"{side}-{s}": partial(measure, side, s) for s in range(SEEDS) for side in SIDES}

if __name__ == "__main__":
    main(ROWS, "games", __doc__)

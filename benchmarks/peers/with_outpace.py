"""Outpace's side: its defaults where there is a goal, and the task's settings for equal work."""

from pathlib import Path

import outpace
from benchmarks.peers.side import TrialSetup

_EQUAL = ("envs", "rollout_steps", "minibatch", "epochs", "learning_rate", "gamma", "gae_lambda")


def train(setup: TrialSetup) -> None:
    task = setup.task
    if task.goal is not None:
        settings = {"until_return": 1.02 * task.goal}  # The stopwatch stops the run first.
    else:
        settings = {key: getattr(task, key) for key in _EQUAL}
        settings |= {"time": "10m", "lr_schedule": "constant"}
        settings |= {"cnn": "nature"} if task.has_images else {"hidden": task.hidden}
    out = Path(setup.folder, "run")
    outpace.train(setup.plain_env, seed=setup.seed, out=out, quiet=True, **settings)


if __name__ == "__main__":
    train(TrialSetup.from_argv())

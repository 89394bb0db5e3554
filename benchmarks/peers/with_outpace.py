"""Outpace's side: its defaults in a race, and the task's settings for equal work."""

from pathlib import Path

import outpace
from benchmarks.peers.side import Orders

_EQUAL = ("envs", "rollout_steps", "minibatch", "epochs", "learning_rate", "gamma", "gae_lambda")


def train(orders: Orders) -> None:
    task = orders.task
    if task.goal is not None:
        settings = {"until_return": 1.02 * task.goal}  # So that the stopwatch decides.
    else:
        settings = {key: getattr(task, key) for key in _EQUAL}
        settings |= {"time": "10m", "lr_schedule": "constant"}
        # The planner would shrink a picture that the learner cannot keep up with.
        settings |= {"image_size": 96} if task.has_images else {"hidden": task.hidden}
    out = Path(orders.folder, "run")
    outpace.train(orders.plain_env, seed=orders.seed, out=out, quiet=True, **settings)


if __name__ == "__main__":
    train(Orders.received())

"""Cause: RLlib's PPO goes over each batch 30 times, which is its default.

Fix: `num_epochs=4`.
"""

from benchmarks.scripts import loopback, stopwatch
from benchmarks.workloads import Bandit

BATCH = 128


def main():
    options = stopwatch.options(steps=3 * BATCH, cured_steps=8 * BATCH)
    settings = loopback.confine_ray()

    import ray
    import ray.dag  # Otherwise the first call to a worker imports it, while it is timed.
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.learner.learner_group import LearnerGroup
    from ray.rllib.utils.actor_manager import FaultTolerantActorManager
    from ray.tune import register_env

    torch.set_num_threads(1)
    ray.init(num_cpus=2, **settings)
    register_env("bandit", lambda _: Bandit())
    config = (
        PPOConfig()
        .environment("bandit")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=16)
        .training(train_batch_size_per_learner=BATCH)
        .debugging(seed=0)
    )
    if options.cured:
        config.training(num_epochs=4)
    algorithm = config.build_algo()
    stopwatch.ipc.wrap(FaultTolerantActorManager, "foreach_actor")
    stopwatch.ipc.wrap(FaultTolerantActorManager, "foreach_actor_async")
    stopwatch.ipc.wrap(FaultTolerantActorManager, "fetch_ready_async_reqs")
    stopwatch.ipc.wrap(ray, "put")
    stopwatch.learning.wrap(LearnerGroup, "update")
    steps = 0
    while steps < options.steps:
        steps = int(algorithm.train()["num_env_steps_sampled_lifetime"])
    stopwatch.finish(steps, options.truth)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main()

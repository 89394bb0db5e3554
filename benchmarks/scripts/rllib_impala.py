"""RLlib's IMPALA on `straggler`, for `benchmarks.cluster`: SEED RUNNERS NUM_ENVS SECONDS."""

import json
import sys
import time

from benchmarks.scripts import loopback
from benchmarks.workloads import Straggler

WARM_UP_SECONDS = 10


def main():
    seed, runners, num_envs = map(int, sys.argv[1:4])
    settings = loopback.confine_ray()

    import gymnasium
    import ray
    import torch
    from ray.rllib.algorithms.impala import IMPALAConfig
    from ray.tune import register_env

    torch.set_num_threads(1)
    ray.init(num_cpus=runners + 2, **settings)
    register_env("straggler", lambda _: Straggler())
    config = (
        IMPALAConfig()
        .environment("straggler")
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=num_envs // runners,
            gym_env_vectorize_mode=gymnasium.VectorizeMode.ASYNC,  # Step the envs in parallel.
            sample_timeout_s=600,
        )
        .learners(num_learners=0)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .reporting(min_time_s_per_iteration=2)
        .debugging(seed=seed)
    )
    algorithm = config.build_algo()

    def train_for(seconds: float) -> tuple[int, float]:
        """Train for `seconds`, then until a report has new steps, since steps arrive in batches."""
        began, steps = time.perf_counter(), [0]
        while time.perf_counter() - began < seconds or steps[-1] in steps[-2:-1]:
            steps.append(int(algorithm.train().get("num_env_steps_sampled_lifetime", 0)))
        return steps[-1], time.perf_counter()

    before, after = train_for(WARM_UP_SECONDS), train_for(float(sys.argv[4]))
    result = {"steps": after[0] - before[0], "seconds": after[1] - before[1], "runners": runners}
    print(json.dumps(result), flush=True)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main()

"""Race to a return on mpe2's simple_speaker_listener, with a policy for each of its two agents."""

import tempfile
from functools import partial

from benchmarks.peers.stopwatch import StepLog, StepWriter
from benchmarks.scripts.loopback import confine_ray

GOAL = -18.0  # Random play gets about -40, the best without messages -16, and with them -8.
_MAX_SECONDS = 600
_AGENTS = {"speaker_0", "listener_0"}


def make_env(folder: str):
    from mpe2 import simple_speaker_listener_v4
    from pettingzoo.utils import BaseParallelWrapper

    class Timed(BaseParallelWrapper):
        def step(self, actions):
            result = self.env.step(actions)
            writer.add_step(result[1]["listener_0"], has_ended=not self.env.agents)
            return result

        def reset(self, seed=None, options=None):
            writer.begin_episode()
            return self.env.reset(seed=seed, options=options)

    writer = StepWriter(folder)
    return Timed(simple_speaker_listener_v4.parallel_env())


def with_outpace(seed: int) -> dict:
    import outpace

    with tempfile.TemporaryDirectory() as folder:
        limits = {
            "until_return": GOAL + 1,
            "time": _MAX_SECONDS,
        }  # Its window is of other episodes.
        outpace.train(
            partial(make_env, folder), out=f"{folder}/run", seed=seed, quiet=True, **limits
        )
        return _result(folder)


def with_rllib(seed: int) -> dict:
    """PPO with its sampler in the driver, and with Outpace's network and rates."""
    confined = confine_ray()

    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune import register_env

    torch.set_num_threads(1)
    ray.init(**confined)
    with tempfile.TemporaryDirectory() as folder:
        register_env("task", lambda _: ParallelPettingZooEnv(make_env(folder)))
        algorithm = (
            PPOConfig()
            .environment("task", disable_env_checking=True)
            .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
            .multi_agent(policies=_AGENTS, policy_mapping_fn=lambda a, *_, **__: a)
            .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
            .training(
                train_batch_size_per_learner=1000, minibatch_size=250, num_epochs=8, lr=1e-3,
                lambda_=0.95, entropy_coeff=0.01, clip_param=0.2, use_kl_loss=False,
                vf_clip_param=1e6,
            )
            .debugging(seed=seed)
            .build_algo()
        )  # fmt: skip
        while True:
            algorithm.train()
            result = _result(folder)
            if result["reached"] or result["seconds"] > _MAX_SECONDS:
                ray.shutdown()
                return result


def _result(folder: str) -> dict:
    log = StepLog(folder)
    reached = log.first_at(GOAL)
    last = -1 if reached is None else reached
    seconds, steps = float(log.seconds[last]), int(log.steps[last])
    return {"seconds": seconds, "steps": steps, "reached": reached is not None}

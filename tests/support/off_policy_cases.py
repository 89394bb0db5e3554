"""An off-policy back end with perturbed weights, and a rollout for it to learn from."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from gymnasium.spaces import Box, Discrete

from envs import Anything
from helpers import collector_for, open_pool
from outpace.algorithms import factory, off_policy_torch
from outpace.algorithms.base import ImitationStage
from outpace.algorithms.rainbow.rainbow import Rainbow
from outpace.algorithms.sac.sac import SAC
from outpace.config import defaults
from outpace.nn.policy import NetworkSpec
from outpace.planner.synthetic import perturbed_snapshot
from outpace.utils.threads import Cores

ACTIONS = {"sac": Box(np.float32([1, -50]), np.float32([3, 10])), "rainbow": Discrete(4, start=-1)}
SMALL = {"hidden": [32, 32], "minibatch": 32, "learning_starts": 100, "learning_rate": 3e-3}


def make_case(algo, device="cpu", graphs=False, actions=None, observations=None, **given):
    env = partial(Anything, observations, actions or ACTIONS[algo])
    beside_env = {key: given[key] for key in ("expert", "critic_only") if key in given}
    pool = open_pool(env, 3, frame_stack=2, **beside_env)
    given = defaults.before_launch({"algo": algo, "seed": 0, "hidden": (16, 64), **given})
    config = defaults.resolve(given, pool.spec, None, False)
    network = NetworkSpec.of(pool.spec, config, None)
    model = (SAC if algo == "sac" else Rainbow)(network, device, 0)
    backend = off_policy_torch.OffPolicyTorchBackend(model, config.target_rate, Cores(1, 1), graphs)
    snapshot = perturbed_snapshot(backend.weights(), network, True)
    backend.restore(snapshot.weights, None)
    return SimpleNamespace(**locals(), rollout=collector_for(pool).collect(300))


def run_update(case, gradient_steps, imitation_weight=0.0):
    args = case.config, case.network, case.backend, case.rollout, gradient_steps
    learner = factory.learner_for_timing(*args)
    learner.imitate(ImitationStage(imitation_weight))
    return learner.step(1.0)

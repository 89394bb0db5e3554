"""The trials of `benchmarks.pixels`. Each function measures one side, once."""

import math
import tempfile
from contextlib import closing

from benchmarks.planner_trials import DOOM
from benchmarks.trials import to_a_return
from benchmarks.worker_trials import timed
from benchmarks.workloads import Arena, Camera
from benchmarks.workloads.catch import Catch
from benchmarks.workloads.first_person import FRAME_SKIP

_CAR_RACING = {"action_repeat": 4, "frame_stack": 2}  # As in the example's own command.
# By task: the env, the goal, the time limit and any other settings.
TASKS = {
    "catch": (Catch, 0.8, "2m", {}),
    "doom-240x320": (DOOM, 70, "4m", {"env_arg": {"frame_skip": FRAME_SKIP}}),
    "camera": (Camera, 60, "10m", {}),
    "pong": ("ALE/Pong-v5", 15, "1h", {}),
    "car-racing": ("examples/car_racing.py:make", 700, "30m", _CAR_RACING),
}
_EVALUATION_EPISODES = 10


def to_the_goal(seed: int, task: str) -> dict:
    import outpace

    env, goal, time, settings = TASKS[task]
    with tempfile.TemporaryDirectory() as folder:
        limits = {"until_return": goal, "time": time}
        run = outpace.train(env, seed=seed, out=folder, quiet=True, **limits, **settings)
        evaluation = outpace.evaluate(run, episodes=_EVALUATION_EPISODES, seed=1000)
    outcome = {"reached": run.stopped_by == "return", "evaluated": evaluation.mean_return}
    return to_a_return(run) | outcome | {"algo": run.algo}


def update(seed: int, cnn: str, seconds: float) -> dict:
    """Time PPO's whole update on `arena`'s spaces, on every core. A step is one sample of an epoch.

    Only the CNN's multiply-adds count as work done.
    """
    from outpace.algorithms import factory
    from outpace.config import defaults
    from outpace.config.plan import Plan
    from outpace.nn.policy import NetworkSpec
    from outpace.planner.synthetic import perturbed_snapshot, synthetic_collector
    from outpace.utils.machine import usable_cores
    from outpace_worker.envs.spaces import read_spec

    env, cores = Arena(), usable_cores()
    spec = read_spec(env.observation_space, env.action_space)
    settings = defaults.before_launch({"algo": "ppo", "seed": seed, "cnn": cnn})
    config = defaults.resolve(settings, spec, None, False)
    network, steps = NetworkSpec.of(spec, config, None), config.rollout_steps
    plan = Plan("inline", 8, 0, "cpu", "compiled", False, "cpu", "compiled", cores, cores)
    with (
        factory.tuned_libraries(plan, False) as usable,
        closing(factory.make_backend(config, network, plan, usable)) as backend,
    ):
        snapshot = perturbed_snapshot(backend.weights(), network, True)
        policy = factory.make_policy(network, "compiled", "cpu", 8, seed)
        policy.load(snapshot)
        rollout = synthetic_collector(spec, policy, 8, steps).collect(steps)
        learner = factory.learner_for_timing(config, network, backend, rollout, config.epochs)
        learner.restore(snapshot, None)

        def learn() -> None:
            rollout["version"][:] = learner.snapshot().version  # No lag.
            learner.step(1e-3)

        learn()
        result = timed(learn, seconds, steps * config.epochs)
    (layers,) = network.cnns
    first = math.prod(layers.convolutions[0].output_shape[:2]) * math.prod(layers.weight_shapes[0])
    # The pixels need no gradient, and one more forward pass for each update gives the values.
    return result | {
        "operations_per_step": 2 * ((3 + 1 / config.epochs) * layers.multiply_adds - first)
    }

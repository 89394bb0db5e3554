"""The trials of `benchmarks.expensive`. Each function measures one side, once.

A peer's trial runs in the peer's own Python, so Outpace is imported only where it is used.
"""

import statistics
import tempfile
import time
from itertools import pairwise

import gymnasium
import numpy as np

from benchmarks.trials import metrics_rows
from benchmarks.update_setup import compiled_learning
from benchmarks.worker_trials import timed
from benchmarks.workloads.waiting import Waiting, episodes

EVALUATION_EPISODES = 20
WINDOW = 10  # Training episodes in a mean return.
_CURVE_POINTS = 25
_UPDATE_ENV = "HalfCheetah-v5"
_GRADIENT_STEPS = 50  # In one call. SBX compiles a call's steps into one loop.


def outpace_run(seed: int, env: str, wait: float, goal: float | None = None, **settings) -> dict:
    """Train on one env instance, until the limit in `settings` or a mean return of `goal`."""
    import outpace

    with tempfile.TemporaryDirectory() as folder:
        log = f"{folder}/log"

        def stop_at_the_goal(update: outpace.Update) -> None:
            if _first_at(_mean_returns(log), goal):
                update.stop()

        run = outpace.train(
            Waiting, env_arg={"name": env, "wait": wait, "log": log}, envs=1, seed=seed,
            callback=None if goal is None else stop_at_the_goal, out=f"{folder}/run", quiet=True,
            **settings,
        )  # fmt: skip
        ratios = [float(row.get("update_ratio") or 0) for row in metrics_rows(run)]
        evaluation = outpace.evaluate(run, env, episodes=EVALUATION_EPISODES, seed=1000)
        means = _mean_returns(log)
        return {
            "algo": run.algo,
            "return": evaluation.mean_return,
            "steps": run.steps,
            "seconds": run.seconds,
            "seconds_to_goal": None if goal is None else _first_at(means, goal),
            "update_ratio": statistics.median(ratios),
            "share_waiting_for_updates": run.shares["learning"],
            "curve": _curve(means),
        }


def peer_run(seed: int, peer: str, env: str, steps: int) -> dict:
    """Train with the peer's defaults and no waits. It would do nothing during them."""
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    if peer == "crossq":
        from sbx import CrossQ
    with tempfile.TemporaryDirectory() as folder:
        log, algorithm = f"{folder}/log", CrossQ if peer == "crossq" else SAC
        model = algorithm("MlpPolicy", Waiting(env, 0, log), seed=seed, device="cpu")
        model.learn(steps)
        mean_return = evaluate_policy(model, gymnasium.make(env), EVALUATION_EPISODES)[0]
        return {"return": float(mean_return), "curve": _curve(_mean_returns(log))}


def _mean_returns(log: str) -> np.ndarray:
    """As `episodes`, but each return is the mean of the window that ends there."""
    rows = episodes(log)
    sums = np.cumsum([0, *rows[:, 2]])
    return np.column_stack([rows[WINDOW - 1 :, :2], (sums[WINDOW:] - sums[:-WINDOW]) / WINDOW])


def _first_at(means: np.ndarray, goal: float) -> float | None:
    return next((float(seconds) for seconds, _, mean in means if mean >= goal), None)


def _curve(means: np.ndarray) -> str:
    """Points of "seconds,steps,return", evenly spaced in steps."""
    if not len(means):
        return ""
    marks = np.linspace(0, means[-1, 1], _CURVE_POINTS + 1)[1:]
    points = means[np.unique(np.searchsorted(means[:, 1], marks))]
    return " ".join(f"{seconds:.1f},{steps:.0f},{mean:.0f}" for seconds, steps, mean in points)


def outpace_update(seed: int, hidden: list[int], minibatch: int, seconds: float) -> dict:
    """Time SAC's gradient steps on every core, with their sampling from the replay."""
    from outpace.algorithms import factory
    from outpace.nn.compiled.mlp import mlps_of

    settings = {"algo": "sac", "seed": seed, "hidden": tuple(hidden), "minibatch": minibatch}
    setup = compiled_learning(gymnasium.make(_UPDATE_ENV), settings, envs=1, steps=1000)
    with setup as (config, network, backend, rollout, snapshot):
        backend.restore(snapshot.weights, None)

        def learn() -> float:
            learner = factory.learner_for_timing(config, network, backend, rollout, _GRADIENT_STEPS)
            began = time.perf_counter()
            learner.step(0.1)
            return time.perf_counter() - began

        learn()
        calls = [learn()]
        while sum(calls) < seconds:
            calls.append(learn())
    operations = minibatch * _operations_per_row(*(mlp.sizes for mlp in mlps_of(network)))
    steps = len(calls) * _GRADIENT_STEPS
    return {"steps": steps, "seconds": sum(calls), "operations_per_step": operations}


def _operations_per_row(actor_sizes, critic_sizes) -> float:
    """Only matrix products count. The inputs of a network that is trained need no gradient."""
    from outpace.algorithms.sac import ACTOR_STRIDE

    actor, critic = ([2 * n * m for n, m in pairwise(s)] for s in (actor_sizes, critic_sizes))
    targets, critics = sum(actor) + 2 * sum(critic), 2 * (3 * sum(critic) - critic[0])
    return float(targets + critics + (3 * sum(actor) - actor[0] + 4 * sum(critic)) / ACTOR_STRIDE)


def sbx_update(seed: int, hidden: list[int], minibatch: int, seconds: float) -> dict:
    """The same hidden layers with layer norm, and as few samples for the actor."""
    from sbx import SAC

    model = SAC(
        "MlpPolicy", _UPDATE_ENV, policy_kwargs={"net_arch": hidden, "layer_norm": True},
        policy_delay=2, learning_starts=1000, seed=seed, device="cpu",
    )  # fmt: skip
    model.learn(1000)
    return timed(lambda: model.train(_GRADIENT_STEPS, minibatch), seconds, _GRADIENT_STEPS)

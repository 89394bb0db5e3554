"""The trials of `benchmarks.workers`. Each function measures one side, once."""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.trials import figures, sb3, train
from benchmarks.workloads import WORKLOADS, Camera, Rgbd, Straggler

PONG, PONG_STEPS = "ALE/Pong-v5", 3 * 1024
_LONG_WAIT = 0.1


def timed(step, seconds: float, steps_per_call: float = 1) -> dict:
    """Count the calls of `step` in `seconds`, after a warm-up a tenth as long."""
    for length in (seconds / 10, seconds):
        calls, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < length:
            step()
            calls += 1
    return {"steps": calls * steps_per_call, "seconds": elapsed}


def _random_actions(space, seed: int):
    """Yield actions that were sampled in advance, since sampling can cost as much as a step."""
    space.seed(seed)
    actions = [space.sample() for _ in range(256)]
    while True:
        yield from actions


def ceiling(seed: int, workload: str, seconds: float, instances: int | None = None) -> dict:
    """Step each env instance on its own thread, with no agent. This suits envs that only wait."""

    def run(index: int) -> float:
        with WORKLOADS[workload].make() as env:
            env.reset(seed=100 * seed + index)
            actions, steps, began = _random_actions(env.action_space, seed), 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds:
                if any(env.step(next(actions))[2:4]):
                    env.reset()
                steps += 1
        return steps / elapsed

    instances = instances or WORKLOADS[workload].instances
    with ThreadPoolExecutor(instances) as threads:
        return {"steps": sum(threads.map(run, range(instances))) * seconds, "seconds": seconds}


def bare_loop(seed: int, workload: str, instances: int, seconds: float) -> dict:
    envs = [WORKLOADS[workload].make() for _ in range(instances)]
    for index, env in enumerate(envs):
        env.reset(seed=seed + index)
    batches = _random_actions(
        gymnasium.vector.utils.batch_space(envs[0].action_space, instances), seed
    )

    def step() -> None:
        for env, action in zip(envs, next(batches), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return timed(step, seconds, instances)


def array_copy(seed: int, seconds: float) -> dict:
    """Time copying `rgbd`'s two images into existing arrays."""
    images = list(Rgbd().images.values())
    targets = [image.copy() for image in images]
    return timed(lambda: list(map(np.copyto, targets, images)), seconds)


def vector(seed: int, side: str, workload: str, instances: int, seconds: float, **options) -> dict:
    """Step a vector env with no agent. A next-step reset is not counted as a step."""
    import outpace

    env_fns = [WORKLOADS[workload].make] * instances
    if side == "sb3":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        envs = SubprocVecEnv(env_fns, start_method="fork")
        space = gymnasium.vector.utils.batch_space(envs.action_space, instances)
    else:
        make = outpace.vector if side == "outpace" else gymnasium.vector.AsyncVectorEnv
        envs = make(env_fns, **options)
        space = envs.action_space
    envs.reset()
    actions, outcomes = _random_actions(space, seed), []
    try:
        result = timed(lambda: outcomes.append(envs.step(next(actions))[2:4]), seconds, instances)
    finally:
        envs.close()
    if side != "sb3" and "autoreset_mode" not in options:
        result["steps"] *= 1 - float(np.any(outcomes, axis=1).mean())
    return result


def two_bare_loops(seed: int, workload: str, instances: int, seconds: float) -> dict:
    """Measure the ceiling of two cores: each steps half of the envs, with no communication."""
    with ProcessPoolExecutor(2) as pool:
        jobs = [pool.submit(bare_loop, seed, workload, instances // 2, seconds) for _ in range(2)]
        return {"steps": sum(job.result()["steps"] for job in jobs), "seconds": seconds}


def outpace_straggler(seed: int, seconds: float, workers: int | None) -> dict:
    instances = WORKLOADS["straggler"].instances
    run, _ = train(
        Straggler, seed=seed, plan="central", envs=instances, workers=workers, time=seconds
    )
    return figures(run)


class TimedCamera(Camera):
    """Records how long the simulator waits between an answer and the next request."""

    def __init__(self, log: str) -> None:
        super().__init__()
        self.log, self.waits, self.answered_at = log, [], None

    def _request(self, *request):
        if self.answered_at:
            self.waits.append(time.perf_counter() - self.answered_at)
        answer = super()._request(*request)
        self.answered_at = time.perf_counter()
        return answer

    def close(self) -> None:
        np.save(self.log, self.waits)
        super().close()


def outpace_camera(seed: int, action_delay: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "waits.npy")
        run, _ = train(
            TimedCamera, env_arg={"log": str(log)}, seed=seed, plan="central", envs=1, epochs=4,
            action_delay=action_delay, steps=50_000, until_return=WORKLOADS["camera"].goal,
        )  # fmt: skip
        waits = np.load(log)
    short = float(np.mean(waits < _LONG_WAIT))
    return figures(run) | {"short waits": short, "longest wait": float(waits.max())}


def sb3_camera(seed: int, threads: int, steps: int = 2048) -> dict:
    settings = {"policy": "MultiInputPolicy", "n_steps": 1024, "batch_size": 64, "n_epochs": 4}
    settings["policy_kwargs"] = {"features_extractor_kwargs": {"cnn_output_dim": 512}}
    with Camera() as env:
        return sb3(env, seed, threads, steps, None, settings)


def outpace_cheetah(seed: int, plan: str, cores: int) -> dict:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return figures(train("HalfCheetah-v5", seed=seed, plan=plan, steps=200_000)[0])


def outpace_pong(seed: int) -> dict:
    settings = {"envs": 8, "rollout_steps": 8 * 128, "minibatch": 256, "epochs": 4}
    run, _ = train(PONG, seed=seed, steps=PONG_STEPS, cnn="nature", **settings)
    return figures(run) | {"shares": run.shares}


def sb3_pong(seed: int, threads: int, steps: int = PONG_STEPS) -> dict:
    import ale_py
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    envs = make_atari_env(PONG, 8, seed, env_kwargs={"frameskip": 1})  # SB3's wrapper skips 4.
    settings = {"policy": "CnnPolicy", "n_steps": 128, "batch_size": 256, "n_epochs": 4}
    return sb3(VecFrameStack(envs, 4), seed, threads, steps, None, settings)

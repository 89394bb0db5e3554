"""`outpace.sb3_vector`: a replacement for Stable-Baselines3's `DummyVecEnv` or `SubprocVecEnv`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from outpace.tools.vector.client import VectorClient
from outpace_worker.errors import UsageError


def sb3_vector(
    env: Any,
    count: int | None = None,
    *,
    workers: int | None = None,
    env_arg: Mapping[str, Any] | Iterable[str] | None = None,
    step_timeout: float | str | None = None,
    check_copies: bool = True,
) -> Any:
    """Run `count` instances of an env in worker processes, as a Stable-Baselines3 `VecEnv`.

    The arguments are those of `outpace.vector`.
    """
    try:
        from outpace.tools.vector.sb3_env import WorkerVecEnv
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}. Run: pip install stable-baselines3") from None
    mode = AutoresetMode.SAME_STEP
    return WorkerVecEnv(
        VectorClient(env, count, workers, env_arg, step_timeout, mode, check_copies)
    )

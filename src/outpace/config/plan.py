"""How a run executes, and which plans the settings allow."""

from __future__ import annotations

from dataclasses import dataclass

from outpace.config.schema import Config, Settings
from outpace_worker.envs.resolve import is_instance
from outpace_worker.errors import UsageError

KINDS = ("inline", "central", "actors")
NEED_WORKERS = ("python", "workers", "step_timeout", "recycle_episodes", "recycle_memory")


@dataclass(frozen=True)
class Plan:
    kind: str
    envs: int
    workers: int
    device: str  # For learning, as is `backend`.
    backend: str
    overlap: bool  # Whether an update runs beside the next collection.
    act_device: str
    act_backend: str
    act_threads: int
    learn_threads: int  # The most beside collection. While that waits, it may use every core.
    env_threads: bool = False  # Whether each of a worker's env instances has a thread.
    cuda_graphs: bool = False
    mixed_precision: bool = False

    @property
    def instances_per_process(self) -> int:
        return -(-self.envs // max(1, self.workers))


def acting_only(
    kind: str, envs: int, workers: int, backend: str, env_threads: bool = False
) -> Plan:
    """For a collector that has no learner beside it, and acts on one core."""
    return Plan(
        kind, envs, workers, device="cpu", backend=backend, overlap=False, act_device="cpu",
        act_backend=backend, act_threads=1, learn_threads=1, env_threads=env_threads,
    )  # fmt: skip


def allowed_kinds(settings: Settings) -> tuple[str, ...]:
    """The kinds of plan that the settings allow, the simplest first."""
    kind = settings.plan
    needs = [key for key in NEED_WORKERS if getattr(settings, key)]
    if kind == "inline" and needs:
        raise UsageError(f"{needs[0]} needs workers, and plan=inline has none. Use --plan central.")
    wants_workers = kind in KINDS[1:] or bool(needs)
    if wants_workers and settings.workers == 0:
        wanting = needs[0] if kind == "auto" else f"plan={kind}"
        raise UsageError(f"{wanting} needs at least one worker. Leave --workers unset.")
    if wants_workers and is_instance(settings.env):
        raise UsageError(ALREADY_MADE)
    if kind == "actors" and settings.python:
        raise UsageError(
            "Actors run the policy beside the env, so they need Outpace's own interpreter. "
            "Use --plan central with --python."
        )
    if kind != "auto":
        return (kind,)
    if settings.workers == 0 or is_instance(settings.env):
        return ("inline",)
    if settings.python or settings.action_delay:
        return ("central",)
    return KINDS[1:] if needs else KINDS


def tries_native(config: Config) -> bool:
    """A native vector env hides its instances from the user's code, and its test needs a spare."""
    reaches_instances = config.callback or config.expert or config.curriculum
    return config.native_vector and not (reaches_instances or config.max_copies)


def workers_for(kind: str, envs: int, wanted: int | None, cores: int) -> int:
    if kind == "central":
        return count_workers(envs, wanted, cores)
    return 0 if kind == "inline" else wanted or min(envs, cores)


def check_workers(workers: int, envs: int, is_vector_env: bool) -> None:
    """`is_vector_env` when the instances come as one vector env, which cannot be shared out."""
    if workers > 1 and is_vector_env:
        raise UsageError(
            "A vector env stays whole, in one worker. Leave --workers unset, or give a function "
            "that makes one single env."
        )
    if workers > envs:
        raise UsageError(f"{workers} workers is more than the {envs} envs. Change one.")


ALREADY_MADE = "An env that is already made cannot move to a worker. Give a function that makes it."
MAX_WAITING_INSTANCES = 16  # Or one per core, if that is more. Each may be a whole simulator.


def count_workers(envs: int, wanted: int | None, cores: int) -> int:
    """One process for each instance, up to a limit, so that a crash or a stall affects no other."""
    return wanted or min(envs, max(cores, MAX_WAITING_INSTANCES))

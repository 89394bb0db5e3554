"""Decide how a run executes, and refuse one that cannot fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from outpace.collect import rows_needed
from outpace.config.schema import Config
from outpace.normalize import input_size
from outpace.policies.contract import Network
from outpace.rollout import Rollout
from outpace.workers.faults import ALREADY_MADE
from outpace.workers.site import count_workers
from outpace_worker.errors import UsageError
from outpace_worker.source import is_instance

_MEMORY_SHARE = 0.9  # Of what is free; the envs need some too.
_LEARNER_COLUMNS = 10  # Values, advantages, targets and the like, each a float64 for every row.
_WEIGHT_COPIES = 8  # Gradient, Adam's two, scratch, the policy's, the latest and best snapshots.
_ACTIVATION_COPIES = 5  # What a CNN keeps for its backward pass, against its input as floats.
_NEED_WORKERS = ("python", "workers", "step_timeout", "recycle_episodes", "recycle_memory")


@dataclass(frozen=True)
class Plan:
    kind: str
    envs: int
    workers: int
    device: str
    backend: str
    overlap: bool  # Whether an update runs beside the next collection.


@dataclass(frozen=True)
class Threads:
    """How the trainer's own process shares the cores that its workers leave."""

    acting: int
    learning: int  # While collection goes on. When it waits, the update takes every core.


def plan_kind(given: Mapping[str, Any]) -> str:
    """It is settled first, since it says where the first copy is made."""
    kind: str = given.get("plan", "auto")
    needs = [key for key in _NEED_WORKERS if given.get(key)]
    if kind == "auto":
        runs_ahead = given.get("action_delay") and not is_instance(given["env"])
        kind = "central" if needs or (runs_ahead and given.get("workers") != 0) else "inline"
    if kind == "inline" and needs:
        raise UsageError(f"{needs[0]} needs workers, and plan=inline has none. Use --plan central.")
    if kind != "inline" and given.get("workers") == 0:
        raise UsageError(f"plan={kind} needs at least one worker. Leave --workers unset.")
    if kind != "inline" and is_instance(given["env"]):
        raise UsageError(ALREADY_MADE)
    if kind == "actors" and given.get("python"):
        raise UsageError(
            "Actors run the policy beside the env, so they need Outpace's own interpreter. "
            "Use --plan central with --python."
        )
    return kind


def workers_for(kind: str, envs: int, wanted: int | None, cores: int) -> int:
    if kind == "central":
        return count_workers(envs, wanted, cores)
    return 0 if kind == "inline" else wanted or min(envs, cores)


def make_plan(config: Config, network: Network, kind: str, is_one_env: bool, cores: int) -> Plan:
    """`is_one_env` when the copies come as one vector env, which cannot be shared out."""
    workers = workers_for(kind, 1 if is_one_env else config.envs, config.workers, cores)
    if workers > 1 and is_one_env:
        raise UsageError(
            "A vector env stays whole, in one worker. Leave --workers unset, or give a function "
            "that makes one single env."
        )
    if workers > config.envs:
        raise UsageError(f"{workers} workers is more than the {config.envs} envs. Change one.")
    overlap = config.overlap
    if overlap is None:
        overlap = kind != "inline" and not config.deterministic
    can_compile = network.is_plain and config.device in ("auto", "cpu")
    if config.backend == "compiled" and not can_compile:
        raise UsageError(
            "backend=compiled serves plain MLPs on the CPU, with no images and no encoder. "
            "Leave backend unset."
        )
    if can_compile and config.backend != "torch":
        return Plan(kind, config.envs, workers, "cpu", "compiled", overlap)
    return Plan(kind, config.envs, workers, _torch_device(config.device), "torch", overlap)


def share_cores(plan: Plan, deterministic: bool, cores: int) -> Threads:
    if deterministic or not plan.overlap:  # The number of threads changes how sums round.
        return Threads(acting=cores, learning=cores)
    left = max(0, cores - plan.workers)
    acting = 1 + left // 4
    return Threads(acting, learning=max(1, left - acting))


def rollout_capacity(config: Config, network: Network, plan: Plan, free_bytes: int) -> int:
    """Rows to allocate: enough for an ending after every step, or else as many as fit."""
    spec, steps = network.spec, config.rollout_steps
    steps += steps // 2 if plan.kind == "actors" else 0  # A last piece may run over.
    inputs = input_size(spec)
    row = (
        (1 + plan.overlap) * Rollout.row_bytes(spec)
        + 4 * inputs
        + 8 * (_LEARNER_COLUMNS + 2 * config.epochs)
    )
    pixels = sum(h * w * c for h, w, c in (field.stored_shape for field in spec.images))
    minibatch = 4 * pixels * spec.frame_stack * config.minibatch * _ACTIVATION_COPIES
    weights = sum(n * m for n, m in pairwise((inputs, *network.hidden, network.outputs)))
    weights *= 2 * 4 * _WEIGHT_COPIES
    affordable = int(_MEMORY_SHARE * free_bytes - minibatch - weights) // row
    least = rows_needed(steps, config.envs, spec.frame_stack, endings=steps // 16)
    if affordable < least:
        raise UsageError(
            f"This run needs more than the {_gigabytes(free_bytes)} of memory that is free: "
            f"{_gigabytes(least * row)} for a rollout of {config.rollout_steps:,} steps and "
            f"{_gigabytes(minibatch + weights)} for the network. Lower rollout_steps"
            + (" and minibatch, or set image_size=84." if spec.images else " or hidden.")
        )
    return min(affordable, rows_needed(steps, config.envs, spec.frame_stack, endings=steps))


def _torch_device(wanted: str) -> str:
    import torch

    found = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    found += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    device = {"auto": found[0], "cuda": "cuda:0"}.get(wanted, wanted)
    if device not in found:
        raise UsageError(
            f"PyTorch {torch.__version__} sees no device {wanted!r}, only {', '.join(found)}. "
            "Use one of those, or install a PyTorch build for your GPU."
        )
    return device


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"

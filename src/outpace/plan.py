"""Decide how a run executes, and refuse one that cannot fit."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from outpace.collect import rows_needed
from outpace.config.schema import Config
from outpace.normalize import input_size
from outpace.policies.contract import Network
from outpace.rollout import Rollout
from outpace_worker.errors import UsageError

_MEMORY_SHARE = 0.9  # Of what is free; the envs need some too.
_LEARNER_COLUMNS = 10  # Values, advantages, targets and the like, each a float64 for every row.
_WEIGHT_COPIES = 8  # Gradient, Adam's two, scratch, the policy's, the latest and best snapshots.
_ACTIVATION_COPIES = 5  # What a CNN keeps for its backward pass, against its input as floats.


@dataclass(frozen=True)
class Plan:
    kind: str
    envs: int
    workers: int
    device: str
    backend: str


def make_plan(config: Config, network: Network) -> Plan:
    can_compile = network.is_plain and config.device in ("auto", "cpu")
    if config.backend == "compiled" and not can_compile:
        raise UsageError(
            "backend=compiled serves plain MLPs on the CPU, with no images and no encoder. "
            "Leave backend unset."
        )
    if can_compile and config.backend != "torch":
        return Plan("inline", config.envs, 0, "cpu", "compiled")
    return Plan("inline", config.envs, 0, _torch_device(config.device), "torch")


def rollout_capacity(config: Config, network: Network, free_bytes: int) -> int:
    """Rows to allocate: enough for an ending after every step, or else as many as fit."""
    spec, steps = network.spec, config.rollout_steps
    inputs = input_size(spec)
    row = Rollout.row_bytes(spec) + 4 * inputs + 8 * (_LEARNER_COLUMNS + 2 * config.epochs)
    pixels = sum(h * w * c for h, w, c in (field.stored_shape for field in spec.images))
    minibatch = 4 * pixels * spec.frame_stack * config.minibatch * _ACTIVATION_COPIES
    weights = sum(n * m for n, m in pairwise((inputs, *network.hidden, network.outputs)))
    weights *= 2 * 4 * _WEIGHT_COPIES
    affordable = int(_MEMORY_SHARE * free_bytes - minibatch - weights) // row
    least = rows_needed(steps, config.envs, spec.frame_stack, endings=steps // 16)
    if affordable < least:
        raise UsageError(
            f"This run needs more than the {_gigabytes(free_bytes)} of memory that is free: "
            f"{_gigabytes(least * row)} for a rollout of {steps:,} steps and "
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

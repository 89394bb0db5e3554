"""Estimate the memory of a run's rollouts, network and replay, and refuse what cannot fit."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from outpace.config.schema import Config
from outpace.data.normalize import input_size
from outpace.data.replay import Replay
from outpace.data.rollout import Rollout, rows_needed
from outpace.nn.policy import NetworkSpec
from outpace.planner.rules import learning_backend_on
from outpace.utils.format import size
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

_MEMORY_SHARE = 0.9  # Of what is free; the envs need some too.
_REPLAY_SHARE, _DEFAULT_REPLAY, _MIN_REPLAY = 0.5, 1_000_000, 1000
_LEARNER_COLUMNS = 10  # Values, advantages, targets and the like, each a float64 for every row.
_WEIGHT_COPIES = 8  # The gradient, Adam's moments, scratch space, the policy and snapshots.
_ACTIVATION_COPIES = 5  # What PyTorch keeps for a CNN's backward pass, in float inputs.


class MemoryNeeds(NamedTuple):
    network_bytes: int
    row_bytes: int
    min_rows: int
    max_rows: int  # Enough for an ending after every step.
    replay_bytes: int  # If the user has chosen its size.

    @property
    def min_bytes(self) -> int:
        return self.network_bytes + self.min_rows * self.row_bytes + self.replay_bytes


def needs(config: Config, network: NetworkSpec, kind: str, overlap: bool) -> MemoryNeeds:
    spec, steps = network.spec, config.rollout_steps
    trajectories = config.envs * spec.agents
    steps += steps // 2 if kind == "actors" else 0  # The last fragment may overshoot.
    inputs = input_size(spec)
    learner_bytes = 4 * inputs + 8 * (_LEARNER_COLUMNS + 2 * config.epochs)
    if config.kept_rollouts > 1:  # They are joined while the last update's are still held.
        learner_bytes += 2 * Rollout.row_bytes(spec, network.rnn_size)
        learner_bytes *= config.kept_rollouts
    pixels = sum(h * w * c for h, w, c in (field.stored_shape for field in spec.images))
    minibatch = 4 * pixels * spec.frame_stack * config.minibatch
    if learning_backend_on("cpu", config, network) == "torch":
        minibatch *= _ACTIVATION_COPIES
    weights = sum(
        n * m for n, m in pairwise((inputs, *network.hidden, network.head.layout.outputs))
    )
    return MemoryNeeds(
        network_bytes=minibatch + weights * 2 * 4 * _WEIGHT_COPIES,
        row_bytes=(2 if overlap else 1) * Rollout.row_bytes(spec, network.rnn_size) + learner_bytes,
        min_rows=rows_needed(steps, trajectories, spec.frame_stack, endings=steps // 16),
        max_rows=rows_needed(steps, trajectories, spec.frame_stack, endings=steps),
        replay_bytes=config.replay_size * Replay.row_bytes(spec) if config.replay_size else 0,
    )


def rollout_capacity(
    config: Config, network: NetworkSpec, kind: str, overlap: bool, free_bytes: int
) -> int:
    """Rows to allocate: as many as could be needed, or else as many as fit."""
    need = needs(config, network, kind, overlap)
    affordable = int(_MEMORY_SHARE * free_bytes - need.network_bytes) // need.row_bytes
    if need.replay_bytes > _MEMORY_SHARE * free_bytes:
        raise UsageError(
            f"A replay of {config.replay_size:,} observations needs {size(need.replay_bytes)} of "
            f"memory, and {size(free_bytes)} is free. Lower replay_size, or leave it unset."
        )
    if affordable < need.min_rows:
        raise UsageError(
            f"This run needs more than the {size(free_bytes)} of memory that is free: "
            f"{size(need.min_rows * need.row_bytes)} for a rollout of {config.rollout_steps:,} "
            f"steps and {size(need.network_bytes)} for the network. Lower rollout_steps"
            + (" and minibatch, or set image_size=84." if network.spec.images else " or hidden.")
        )
    return min(affordable, need.max_rows)


def default_replay_size(spec: Spec, room_bytes: int) -> int:
    return min(_DEFAULT_REPLAY, int(_REPLAY_SHARE * room_bytes / Replay.row_bytes(spec)))


def replay_capacity(
    config: Config, network: NetworkSpec, free_bytes: int, disk_bytes: int, stored: int = 0
) -> int:
    """How many observations the replay holds. By default, at least the `stored` ones."""
    row_bytes = Replay.row_bytes(network.spec)
    fitting = default_replay_size(network.spec, min(free_bytes, disk_bytes))
    wanted = config.replay_size or max(_MIN_REPLAY, stored, fitting)
    for place, room in (("memory", free_bytes), ("disk", disk_bytes)):
        if wanted * row_bytes > _MEMORY_SHARE * room:
            raise UsageError(
                f"A replay of {wanted:,} observations needs {size(wanted * row_bytes)} of {place}, "
                f"and {size(room)} is free. Make room, lower replay_size or image_size, or "
                "start a run with --algo ppo, which has no replay."
            )
    return wanted

"""The names, shapes and types that each format gives a policy's inputs and outputs."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from outpace.tools.export.graph import PolicyGraph, as_declared
from outpace.utils.format import counted
from outpace_worker.envs.masks import KEY, is_observed
from outpace_worker.spec import IMAGE, Field, spans

_UNITY_VERSION = 3
_ALMOST_ZERO = 1e-12


class Port(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]  # Without the batch axis.
    meaning: str = ""


class Signature(Protocol):
    graph: PolicyGraph
    opset: int
    inputs: list[Port]
    outputs: list[Port]
    constants: dict[str, list[Any]]
    usage: str

    def __call__(self, inputs: dict[str, Tensor]) -> list[Tensor]: ...


class OnnxSignature:
    """Observations and actions have the env's own shapes and types."""

    opset = 13

    def __init__(self, graph: PolicyGraph, has_masks: bool, reads_masks: bool) -> None:
        self.graph, spec = graph, graph.spec
        self._observed = _named("observation", spec.actor_observations)
        self._mask_is_observed = reads_masks and is_observed(spec)
        self.inputs = [
            Port(name, graph.input_dtype(f), f.screen or f.shape)
            for name, f in self._observed.items()
        ]
        self.outputs = [
            Port(name, f.dtype, f.shape) for name, f in _named("action", spec.actions).items()
        ]
        if has_masks and not self._mask_is_observed:
            self.inputs.append(Port(KEY, "bool", (sum(spec.branches),), "true where allowed"))
        if size := graph.state_size:
            meaning = "zeros at the start of an episode, and then next_state"
            self.inputs.append(Port("state", "float32", (size,), meaning))
            self.outputs.append(Port("next_state", "float32", (size,)))
        self.constants: dict[str, list[Any]] = {}
        self.usage = f"Take each action for {counted(spec.action_repeat, 'step')} of the env."

    def __call__(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        spec, allowed = self.graph.spec, inputs.get(KEY)
        if self._mask_is_observed:
            masks = {name: f for name, f in self._observed.items() if f.path[:1] == (KEY,)}
            allowed = torch.cat(
                [inputs[name].float().reshape(-1, f.size) for name, f in masks.items()], 1
            )
        observed = [inputs[name] for name in self._observed]
        row, _, state = self.graph(observed, allowed, inputs.get("state"))
        actions = [
            as_declared(f, row[:, s])
            for f, s in zip(spec.actions, spans(spec.actions), strict=True)
        ]
        return actions if state is None else [*actions, state]


class UnitySignature:
    """The inputs, outputs and constants that ML-Agents' `SentisModelParamLoader.cs` checks."""

    opset = 9

    def __init__(self, graph: PolicyGraph) -> None:
        self.graph, spec = graph, graph.spec
        keys = [str(field.path[0]) if field.path else "" for field in spec.actor_observations]
        is_from_unity = all(re.fullmatch(r"obs_\d+", key) for key in keys)
        self._names = keys if is_from_unity else [f"obs_{index}" for index in range(len(keys))]
        self.inputs = [
            Port(name, "float32", _sensor_shape(field), "" if is_from_unity else field.name())
            for name, field in zip(self._names, spec.actor_observations, strict=True)
        ]
        self.outputs: list[Port] = []
        self.constants: dict[str, list[Any]] = {
            "version_number": [_UNITY_VERSION],
            "memory_size": [graph.state_size],
        }
        if size := spec.continuous_size:
            self.outputs += _with_deterministic("continuous_actions", "float32", size)
            self.constants["continuous_action_output_shape"] = [size]
        if branches := spec.branches:
            self.inputs.append(Port("action_masks", "float32", (sum(branches),), "1 where allowed"))
            self.outputs += _with_deterministic("discrete_actions", "int64", len(branches))
            self.constants["discrete_action_output_shape"] = [branches]
        if graph.state_size:
            self.inputs.append(Port("recurrent_in", "float32", (1, graph.state_size)))
            self.outputs.append(Port("recurrent_out", "float32", (1, graph.state_size)))
        self.usage = (
            "Copy it into the project's Assets, drag it to Model in the agent's Behavior "
            "Parameters, and set Behavior Type to Inference Only."
        )
        if spec.action_repeat > 1:
            self.usage += f" Make the Decision Period {spec.action_repeat} times that of training."

    def __call__(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        graph, spec = self.graph, self.graph.spec
        observed = [
            _from_sensor(inputs[n], f)
            for n, f in zip(self._names, spec.actor_observations, strict=True)
        ]
        state = inputs["recurrent_in"].flatten(1) if graph.state_size else None
        row, greedy, state = graph(observed, inputs.get("action_masks"), state)
        size, outputs = spec.continuous_size, []
        if size:  # Multiplying by 1 gives the greedy output a node of its own in the graph.
            outputs += [row[:, :size], greedy[:, :size] * 1]
        if spec.branches:
            first = torch.tensor(spec.branch_lows)
            outputs += [(row[:, size:] - first).long(), (greedy[:, size:] * 1 - first).long()]
        if state is not None:
            state = _cleared_at_episode_end(
                state, [inputs[n] for n in (*self._names, "recurrent_in")]
            )
            outputs.append(state.reshape(-1, 1, graph.state_size))
        return outputs


def _cleared_at_episode_end(state: Tensor, inputs: list[Tensor]) -> Tensor:
    """Unity also runs the model at an episode's end, on all-zero observations and memory, and
    gives the resulting state to the next episode.

    The cleared state is not exactly zero, so that a next episode whose first observations
    really are zeros is not taken for another ending.
    """
    magnitude = torch.cat([x.flatten(1) for x in inputs], dim=1).abs().sum(1, keepdim=True)
    is_running = (magnitude > 0).float()
    return is_running * state + (1 - is_running) * _ALMOST_ZERO


def _named(root: str, fields: tuple[Field, ...]) -> dict[str, Field]:
    return {".".join(map(str, (root, *field.path))): field for field in fields}


def _with_deterministic(name: str, dtype: str, size: int) -> list[Port]:
    return [Port(each, dtype, (size,)) for each in (name, f"deterministic_{name}")]


def _sensor_shape(field: Field) -> tuple[int, ...]:
    """Unity's images have their channels first."""
    shape = field.screen or field.shape
    return (shape[2], *shape[:2]) if field.screen or field.axes == "HWC" else shape or (1,)


def _from_sensor(sensor: Tensor, field: Field) -> Tensor:
    if field.screen or field.axes == "HWC":
        sensor = sensor.permute(0, 2, 3, 1)
    is_byte_image = field.dtype == "uint8" and (field.kind == IMAGE or len(field.shape) == 3)
    return (sensor * 255 + 0.5).floor() if is_byte_image else sensor

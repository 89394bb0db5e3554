"""Everything that `Agent.act` does, as one PyTorch module that can be traced.

Unity runs only operators of ONNX's opset 9, and no recurrent one, so it uses no others.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from outpace.data.normalize import compressed, field_width
from outpace.data.snapshot import Snapshot
from outpace.nn.distribution import MASKED_LOGIT, action_parts
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchNetwork
from outpace_worker.envs import images
from outpace_worker.envs.actions import idle_action
from outpace_worker.spec import CATEGORY, FLOAT32_MAX, NUMBERS, Field, spans

_COARSEST_STEP = 0.25  # Between two neighbouring inputs, in standard deviations.


class PolicyGraph(nn.Module):
    """The state is all zeros at the start of an episode. It holds whichever of these the policy
    needs: a flag that the episode has started, earlier frames, the pending action and GRU state."""

    def __init__(self, network: NetworkSpec, snapshot: Snapshot, sample: bool) -> None:
        super().__init__()
        self._sample = sample
        self.spec = spec = network.spec
        self._head, self._normalizer = network.head, snapshot.normalizer
        self._centres_pixels = network.encoder is None
        self.net = TorchNetwork(network, "cpu").requires_grad_(False)
        self.net.load_weights(snapshot.greedy().for_acting().weights)
        frames = [sum(map(field_width, spec.vectors))]
        frames += [int(np.prod(field.stored_shape)) for field in spec.images]
        self._state_sizes = [
            int(spec.frame_stack > 1 or spec.action_delay),
            *((spec.frame_stack - 1) * size for size in frames),
            spec.action_delay * spec.action_size,
            network.rnn_size,
        ]
        self.state_size = sum(self._state_sizes)

    def forward(
        self, obs: Sequence[Tensor], allowed: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Take a tensor for each observation field that the actor sees.

        Return the flat action, the flat greedy action, and the next state.
        """
        spec, edges = self.spec, np.cumsum([0, *self._state_sizes]).tolist()
        has_started, *earlier, pending, rnn_state = (
            state[:, start:stop] if state is not None and stop > start else None
            for start, stop in pairwise(edges)
        )
        raw = dict(zip(spec.actor_observations, obs, strict=True))
        first = spec.actor_observations[0]
        column = obs[0].float().reshape(-1, int(np.prod(first.screen or first.shape)))[:, :1] * 0
        for field in spec.observations:
            if field.is_critic_only:  # The actor's weights for these are zero.
                raw[field] = (column + torch.zeros(field.size)).reshape(-1, *field.shape)
        vectors = [raw[field].reshape(-1, field.size) for field in spec.env_vectors]
        vectors += [column + torch.zeros(spec.team_inputs)] if spec.team_inputs else []
        if pending is not None and has_started is not None:
            pending = has_started * pending + (1 - has_started) * _constant(idle_action(spec))
            vectors += [pending[:, span] for span in spans(spec.actions)]
        frames = [
            self._vector(vectors),
            *(self._image(i, raw[f]) for i, f in enumerate(spec.images)),
        ]
        vector, *image_stacks = stacks = [
            now if now is None else self._stacked(now, history, has_started)
            for now, history in zip(frames, earlier, strict=True)
        ]
        image_stacks = [
            self._unflattened(x, f) for x, f in zip(image_stacks, spec.images, strict=True)
        ]
        features = self.net.encoder(torch.zeros(1, 0) if vector is None else vector, image_stacks)
        if rnn_state is not None:
            rnn_state = self._gru_step(features, rnn_state)
            features = torch.cat([features, rnn_state], dim=1)
        outputs = self.net.outputs(features)
        greedy = self._action(outputs, allowed, sample=False)
        action = self._action(outputs, allowed, sample=True) if self._sample else greedy
        kept = [None if has_started is None else has_started * 0 + 1]
        kept += [
            None if stack is None or history is None else stack[:, -size:]
            for stack, history, size in zip(stacks, earlier, self._state_sizes[1:], strict=False)
        ]
        kept += [None if pending is None else action, rnn_state]
        parts = [part for part in kept if part is not None]
        if pending is not None:
            action = greedy = pending
        return action, greedy, torch.cat(parts, dim=1) if parts else None

    def input_dtype(self, field: Field) -> str:
        """The declared type, or float64 if float32 is too coarse for the values in training."""
        if field.kind != NUMBERS or field.dtype != "float32":
            return field.dtype
        fields = self.spec.vectors
        transforms = self._normalizer.transforms[spans(fields)[fields.index(field)]]
        steps = np.spacing(np.abs(transforms["shift"]).astype(np.float32)) * transforms["scale"]
        return "float64" if (steps > _COARSEST_STEP).any() else field.dtype

    def _vector(self, parts: list[Tensor]) -> Tensor | None:
        inputs, fields = [], self.spec.vectors
        for field, span, x in zip(fields, spans(fields), parts, strict=True):
            transforms = self._normalizer.transforms[span]
            x = _centred(x, transforms["shift"])
            if field.kind == CATEGORY:
                for column, choices in enumerate(field.choices):
                    distance = x[:, column : column + 1] - _constant(np.arange(choices))
                    inputs.append((1 - distance.abs()).relu())
            elif field.is_standardised and self._normalizer.enabled:
                inputs.append(compressed(x * _constant(transforms["scale"]), self._normalizer.tail))
            else:
                inputs.append(x)
        return torch.cat(inputs, dim=1) if inputs else None

    def _image(self, index: int, image: Tensor) -> Tensor:
        """The image resized, normalised, with its channels first, and flattened."""
        field, image = self.spec.images[index], image.float()
        if field.screen:
            grey = _rounded((image * _constant(images.LUMA)).sum(3))
            image = _resized(grey[:, None], field.screen[:2], field.shape, is_bytes=True)
        else:
            order = [1 + field.axes.index(axis) for axis in "SCHW" if axis in field.axes]
            size = [field.shape[field.axes.index(axis)] for axis in "HW"]
            image = image.permute(0, *order).reshape(-1, field.stored_shape[2], *size)
            if field.resize:
                image = _resized(image, size, field.resize, field.stored_dtype == "uint8")
        shift, scale = (
            _constant(np.broadcast_to(each, field.stored_shape).transpose(2, 0, 1))
            for each in self._normalizer.image_scale(index, self._centres_pixels)
        )
        image = (image - shift) * scale
        if field.stored_dtype != "uint8" and self._normalizer.enabled:
            image = compressed(image, self._normalizer.tail)
        return image.flatten(1)

    def _stacked(self, now: Tensor, history: Tensor | None, has_started: Tensor | None) -> Tensor:
        if history is None or has_started is None:
            return now
        filled = torch.cat([now] * (self.spec.frame_stack - 1), dim=1)
        return torch.cat([has_started * history + (1 - has_started) * filled, now], dim=1)

    def _unflattened(self, stack: Any, field: Field) -> Any:
        height, width, channels = field.stored_shape
        return stack.reshape(-1, channels * self.spec.frame_stack, height, width)

    def _gru_step(self, features: Tensor, state: Tensor) -> Tensor:
        gru: Any = self.net.memory
        width = self.net.memory_size
        new = linear(features, gru.weight_ih_l0, gru.bias_ih_l0)
        old = linear(state, gru.weight_hh_l0, gru.bias_hh_l0)
        gates = (new[:, : 2 * width] + old[:, : 2 * width]).sigmoid()
        reset, keep = gates[:, :width], gates[:, width:]
        return (
            keep * state + (1 - keep) * (new[:, 2 * width :] + reset * old[:, 2 * width :]).tanh()
        )

    def _action(self, outputs: Tensor, allowed: Tensor | None, sample: bool) -> Tensor:
        continuous, logits = self._head.export(self.net.log_std, outputs, allowed, sample)
        chosen = [continuous] if self.spec.continuous_size else []
        if self.spec.branches:
            if sample:  # The argmax of logits plus Gumbel noise is a sample from their softmax.
                logits = logits - (-torch.rand_like(logits).clamp(1e-20, 1 - 1e-7).log()).log()
            if allowed is not None:
                logits = logits + (1 - allowed.float()) * MASKED_LOGIT
            for start, stop in pairwise(np.cumsum([0, *self.spec.branches]).tolist()):
                chosen.append(logits[:, start:stop].argmax(1, keepdim=True).float())
        parts = action_parts(self.spec)
        scaled = torch.cat(chosen, dim=1) * _constant(parts["half_range"])
        scaled = scaled + _constant(parts["centre"])
        return torch.min(torch.max(scaled, _constant(parts["low"])), _constant(parts["high"]))


def as_declared(field: Field, columns: Tensor) -> Tensor:
    """An action's part, in the shape and type that the env takes."""
    is_integer = not field.dtype.startswith("float")
    columns = (columns + 0.5).floor() if is_integer and field.kind == NUMBERS else columns
    return columns.to(getattr(torch, field.dtype)).reshape(-1, *field.shape)


def _constant(values: Any) -> Tensor:
    return torch.tensor(np.clip(values, -FLOAT32_MAX, FLOAT32_MAX), dtype=torch.float32)


def _centred(x: Tensor, shift: Any) -> Tensor:
    """Subtract `shift` without losing the detail of a value that is far from zero."""
    if x.dtype in (torch.float64, torch.int64, torch.int32):
        return (x.double() - torch.tensor(shift.copy())).float()
    coarse = shift.astype(np.float32)
    return x.float() - _constant(coarse) - _constant(shift - coarse)


def _resized(image: Tensor, old: Sequence[int], new: Sequence[int], is_bytes: bool) -> Tensor:
    rows, columns = images.resizing_matrices(old, new)
    resized = _constant(rows) @ image @ _constant(columns.T)
    if not is_bytes:
        return resized
    is_halved = tuple(old) == (2 * new[0], 2 * new[1])  # Only then does OpenCV round halves up.
    return (resized + 0.5).floor() if is_halved else _rounded(resized)


def _rounded(x: Tensor) -> Tensor:
    """Round halves to even. At 2**23 float32 has no fractions, so the addition rounds."""
    return x + 2.0**23 - 2.0**23

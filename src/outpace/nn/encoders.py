"""PyTorch modules that turn observations into one vector of features."""

from __future__ import annotations

import copy
import inspect
import math
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from outpace.data.normalize import field_width, input_size
from outpace.nn.cnn import CnnLayers
from outpace.nn.compiled.mlp import NORM_EPSILON
from outpace.nn.conditioning import Conditioning
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace_worker.envs.compat import parameters_of
from outpace_worker.errors import OutpaceError, UsageError
from outpace_worker.spec import Field, Spec

_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel, stride.
_NATURE_SMALLEST = 36
_SMALL_LAYERS = ((32, 4, 2), (64, 3, 1))
_MAX_CELLS = 144  # In the last feature map; each costs 32,768 weights in the layer after it.
_FEATURES, _COMPACT_FEATURES = 512, 50


class Cnn(nn.Module):
    """The CNN of `compiled/cnn.py`, in PyTorch."""

    def __init__(self, shapes: CnnLayers) -> None:
        super().__init__()
        self._shapes = shapes.convolutions
        self.layers = nn.ModuleList(
            nn.Conv2d(each.input_shape[2], each.channels, each.size, each.stride)
            for each in self._shapes
        )
        self.layers.append(nn.Linear(shapes.weight_shapes[-1][1], shapes.features))
        self._features, self._flatten = shapes.features, _FlattenChannelsLast()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        for each, layer in zip(self._shapes, self.layers, strict=False):
            below, right, _ = np.subtract(each.padded_shape, each.input_shape).tolist()
            x = layer(pad(x, (0, right, 0, below)) if below or right else x).relu()
        sums = self.layers[-1](self._flatten(x))
        return layer_norm(sums, (self._features,), eps=NORM_EPSILON).relu()


class DefaultEncoder(nn.Module):
    """A CNN for each image and grid. The observation vector is passed through."""

    def __init__(self, network: NetworkSpec, is_new: bool) -> None:
        """The Nature CNN's orthogonal weights are slow to make, so only `is_new` makes them."""
        super().__init__()
        spec, is_compact = network.spec, network.head.layout.compact_features
        self.cnns = nn.ModuleList(
            [Cnn(shapes) for shapes in network.cnns]
            or [_nature_cnn(*_stacked_shape(f, spec), is_compact, is_new) for f in spec.images]
        )
        self._grids = nn.ModuleList(map(_Grid, network.grids))
        self.conditioning: nn.Module = nn.Identity()
        if network.is_conditioned:
            of_nature_cnns = len(spec.images) * (_COMPACT_FEATURES if is_compact else _FEATURES)
            of_cnns = sum(cnn.features for cnn in network.cnns) or of_nature_cnns
            self.conditioning = Conditioning(network, input_size(spec) + of_cnns)

    def forward(self, vector: Tensor, images: list[Tensor]) -> Tensor:
        images = images + [grid(vector) for grid in self._grids]
        image_features = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        joined = torch.cat([vector, *image_features] if vector.shape[1] else image_features, dim=1)
        features: Tensor = self.conditioning(joined)
        return features


class UserEncoder(nn.Module):
    """Wraps the user's module, which gets one tensor, or a dict if the observation has parts.

    The parts that only the critic sees go past it.
    """

    def __init__(self, spec: Spec, encoder: Any) -> None:
        super().__init__()
        self._spec = spec
        self._widths = [field_width(field) for field in spec.vectors]
        seen = [field for field in spec.vectors if not field.is_critic_only]
        self._keys = [field.key for field in seen + spec.images]
        if len(self._keys) > 1:  # With action_delay, even a plain observation has two parts.
            self._keys = [key or "observation" for key in self._keys]
        self._shapes = [_vector_shape(field, spec) for field in seen]
        self._channels_last = True
        self.module = self._build(encoder)

    def forward(self, vector: Tensor, images: list[Tensor]) -> Tensor:
        # This uses `shape`, because an export would turn `len` into a constant.
        frames = vector.reshape(vector.shape[0], self._spec.frame_stack, sum(self._widths))
        split = frames.split(self._widths, dim=2) if self._widths else ()
        by_field = list(zip(self._spec.vectors, split, strict=True))
        parts = [part for field, part in by_field if not field.is_critic_only]
        shaped = [part.reshape(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True)]
        if not self._channels_last:
            images = [image.clone(memory_format=torch.contiguous_format) for image in images]
        tensors = [*shaped, *images]
        given = tensors[0] if self._keys == [""] else dict(zip(self._keys, tensors, strict=True))
        try:
            features = self.module(given)
        except Exception as error:
            if images and self._channels_last:  # That layout is faster, but `view` refuses it.
                self._channels_last = False
                return self.forward(vector, images)
            shapes = {key: tuple(t.shape) for key, t in zip(self._keys, tensors, strict=True)}
            raise OutpaceError(
                f"The encoder raised {type(error).__name__}: {error}\n"
                f"It was given float32 input of shape {shapes.get('', shapes)}."
            ) from error
        if not isinstance(features, Tensor):
            raise UsageError(
                f"The encoder returned a {type(features).__name__}. "
                "Return one tensor, with a row of features for each observation."
            )
        features = features.reshape(tensors[0].shape[0], -1).float()
        critics = [part.flatten(1) for field, part in by_field if field.is_critic_only]
        return torch.cat([*critics, features], dim=1) if critics else features

    def _build(self, encoder: Any) -> nn.Module:
        if isinstance(encoder, nn.Module):
            return copy.deepcopy(encoder)
        module = None
        if callable(encoder):
            wants_space = any(
                p.default is inspect.Parameter.empty and p.kind is p.POSITIONAL_OR_KEYWORD
                for p in parameters_of(encoder).values()
            )
            try:
                module = encoder(self._space()) if wants_space else encoder()
            except Exception as error:
                message = f"Making the encoder raised {type(error).__name__}: {error}"
                raise OutpaceError(message) from error
        if not isinstance(module, nn.Module):
            raise UsageError(
                "The encoder must be a torch.nn.Module, or a class or function that makes one."
            )
        return copy.deepcopy(module)

    def _space(self) -> gymnasium.Space[Any]:
        shapes = [*self._shapes, *(_stacked_shape(f, self._spec) for f in self._spec.images)]
        boxes: list[gymnasium.Space[Any]] = [
            gymnasium.spaces.Box(-np.inf, np.inf, shape) for shape in shapes
        ]
        if self._keys == [""]:
            return boxes[0]
        return gymnasium.spaces.Dict(dict(zip(self._keys, boxes, strict=True)))


class _Grid(nn.Module):
    """Takes a grid out of the vector, with its frames stacked as channels."""

    columns: Tensor

    def __init__(self, columns: Array) -> None:
        super().__init__()
        stacked = np.concatenate(columns, axis=2)
        self._shape = stacked.shape
        self.register_buffer("columns", torch.from_numpy(stacked.ravel()), persistent=False)

    def forward(self, vector: Tensor) -> Tensor:
        return vector.index_select(1, self.columns).reshape(-1, *self._shape).permute(0, 3, 1, 2)


class _FlattenChannelsLast(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)  # This is the order in memory, so no copy.


def _stacked_shape(field: Field, spec: Spec) -> tuple[int, int, int]:
    height, width, channels = field.stored_shape
    return channels * spec.frame_stack, height, width


def _vector_shape(field: Field, spec: Spec) -> tuple[int, ...]:
    if len(field.shape) > 1 and field_width(field) == field.size:
        return (spec.frame_stack * field.shape[0], *field.shape[1:])
    return (spec.frame_stack * field_width(field),)


def _nature_cnn(
    channels: int, height: int, width: int, is_compact: bool, is_new: bool
) -> nn.Sequential:
    """A compact one gives a few bounded features, which do not swamp a Q critic's action."""
    convolutions = list(_NATURE_LAYERS if min(height, width) >= _NATURE_SMALLEST else _SMALL_LAYERS)
    layers: list[nn.Module] = []
    while convolutions or height * width > _MAX_CELLS:
        outputs, size, stride = convolutions.pop(0) if convolutions else (channels, 3, 2)
        size_h, size_w = min(size, height), min(size, width)
        layers += [nn.Conv2d(channels, outputs, (size_h, size_w), stride), nn.ReLU(inplace=True)]
        channels = outputs
        height, width = (height - size_h) // stride + 1, (width - size_w) // stride + 1
    features = _COMPACT_FEATURES if is_compact else _FEATURES
    layers += [_FlattenChannelsLast(), nn.Linear(channels * height * width, features)]
    layers += [nn.LayerNorm(features), nn.Tanh()] if is_compact else [nn.ReLU(inplace=True)]
    for layer in layers if is_new else ():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
    cnn = nn.Sequential(*layers)
    cnn.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return cnn

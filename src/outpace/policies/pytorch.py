"""The policy for images, the user's own encoder, and GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outpace.jit import Array
from outpace.normalize import INPUT_LIMIT, Normalizer, input_size
from outpace.policies.contract import Network, Snapshot
from outpace.policies.cuda import GraphedForward, downloaded
from outpace.policies.distribution import Sampler
from outpace.policies.encoders import DefaultEncoder, UsersEncoder
from outpace.policies.mlp import actor_and_critic
from outpace.rollout import Rollout
from outpace_worker.errors import UsageError


class TorchNetwork(nn.Module):
    """Always in eval mode: dropout or batch statistics would make acting and learning differ."""

    def __init__(self, network: Network, device: str, seed: int = 0) -> None:
        super().__init__()
        spec = self.spec = network.spec
        self.device = torch.device(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            own = network.encoder
            self.encoder = DefaultEncoder(spec) if own is None else UsersEncoder(spec, own)
            self.encoder.eval().cpu()
            mlps = actor_and_critic(
                self._count_features(), network.hidden, network.outputs, spec.continuous_size
            )
            self.actor, self.critic = (
                nn.ModuleList(nn.Linear(n, m) for n, m in pairwise(mlp.sizes.tolist()))
                for mlp in mlps
            )
        self.log_std = nn.Parameter(torch.zeros(spec.continuous_size))
        self.eval().to(self.device)
        rng, weights = np.random.default_rng(seed), self.weights()
        for mlp in mlps:
            flat = mlp.new_parameters()
            mlp.initialize(flat, rng)
            weights |= mlp.named(flat)
        self.load_weights(weights)
        # For each image, an offset and a scale. Graphs need them to stay where they are.
        self._image_scales = [
            torch.zeros(2, height, width, channels * spec.frame_stack, device=self.device)
            for height, width, channels in (field.stored_shape for field in spec.images)
        ]
        self._centres_pixels = own is None  # A user's encoder may have been trained on pictures.

    def weights(self) -> dict[str, Array]:
        return downloaded({k: t for k, t in self.state_dict().items() if t.numel()}, self.device)

    def load_weights(self, weights: dict[str, Array]) -> None:
        own = {name: tensor for name, tensor in self.state_dict().items() if tensor.numel()}
        for name in sorted(own.keys() | weights.keys()):
            if name not in own or name not in weights or own[name].shape != weights[name].shape:
                raise UsageError(
                    f"The saved weights do not fit this network, at {name!r}. "
                    "Use the encoder that the run was trained with."
                )
        for name, tensor in own.items():
            tensor.copy_(torch.from_numpy(weights[name]))

    def use(self, normalizer: Normalizer) -> None:
        for index, scales in enumerate(self._image_scales):
            shift, scale = normalizer.image_scale(index, self._centres_pixels)
            both = np.empty((2, *self.spec.images[index].stored_shape), np.float32)
            both[0], both[1] = -shift * scale, scale
            scales.copy_(torch.from_numpy(np.tile(both, self.spec.frame_stack)))
        self._clip_images = normalizer.enabled

    def encode(self, vector: Tensor, frames: Sequence[Tensor]) -> Tensor:
        """Features from normalised vectors, and from the frames as stored: image after image,
        and of each the oldest first."""
        images, depth = [], self.spec.frame_stack
        for index, (offset, scale) in enumerate(self._image_scales):
            stack = frames[index * depth : (index + 1) * depth]
            stored = stack[0] if depth == 1 else torch.cat(list(stack), dim=3)
            if stored.dtype == torch.uint8:
                image = stored.float()
                torch.addcmul(offset, image, scale, out=image)
            else:
                image = torch.addcmul(offset, stored, scale)
                image = image.clamp_(-INPUT_LIMIT, INPUT_LIMIT) if self._clip_images else image
            images.append(image.permute(0, 3, 1, 2))  # Channels-last, with no copy.
        features: Tensor = self.encoder(vector, images)
        return features

    def outputs(self, features: Tensor) -> Tensor:
        return _through(self.actor, features)

    def values(self, features: Tensor) -> Tensor:
        return _through(self.critic, features)[:, 0]

    def _count_features(self) -> int:
        images = []
        for field in self.spec.images:
            height, width, channels = field.stored_shape
            stacked = torch.zeros(2, height, width, channels * self.spec.frame_stack)
            images.append(stacked.permute(0, 3, 1, 2))
        with torch.no_grad():
            return int(self.encoder(torch.zeros(2, input_size(self.spec)), images).shape[1])


class TorchPolicy:
    """The network runs on its device. Sampling is compiled: it beats a dozen small torch calls."""

    def __init__(
        self, network: Network, streams: int, seed: int | None, device: str, graphs: bool = False
    ) -> None:
        self._net = TorchNetwork(network, device).requires_grad_(False)
        self._sampler = Sampler(network.spec, streams, seed)
        self._log_std = np.zeros(network.spec.continuous_size, np.float32)
        self._no_outputs = np.zeros((0, network.outputs), np.float32)
        self._snapshot = Snapshot(0, {}, Normalizer.unknown(network.spec, True))
        self._rows_to_graph = streams if graphs else 0
        self._graphed: GraphedForward | None = None
        self._stream: torch.cuda.Stream | None = None
        if self._net.device.type == "cuda":  # So that an action never queues behind an update.
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.cuda.synchronize(device)

    @torch.no_grad()
    def load(self, snapshot: Snapshot) -> None:
        self._log_std[:] = snapshot.weights.get("log_std", 0)
        self._snapshot = snapshot
        with self._on_its_stream():
            self._net.load_weights(snapshot.weights)
            self._net.use(snapshot.normalizer)
            if self._stream and self._rows_to_graph and not self._graphed:
                rows, outputs = self._rows_to_graph, self._no_outputs.shape[1]
                examples = self._inputs(Rollout(self._net.spec, rows), 0, rows)
                self._graphed = GraphedForward(self._outputs, examples, outputs, self._stream)

    def seed(self, seed: int) -> None:
        self._sampler.seed(seed)

    @torch.inference_mode()
    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        outputs = self._no_outputs
        if stop > start:
            inputs = self._inputs(rollout, start, stop)
            with self._on_its_stream():
                if self._graphed:
                    outputs = self._graphed(inputs)
                else:
                    outputs = self._outputs(*map(self._upload, inputs)).cpu().numpy()
        return self._sampler(outputs, self._log_std, self._snapshot.version, rollout, start)

    @torch.inference_mode()
    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        with self._on_its_stream():
            vector, *frames = map(self._upload, self._inputs(rollout, start, stop))
            return self._net.values(self._net.encode(vector, frames)).cpu().numpy()

    def _inputs(self, rollout: Rollout, start: int, stop: int) -> list[Array]:
        ages = rollout.frames(np.arange(start, stop)).T
        frames = [images[rows] for images in rollout.observations.images for rows in ages]
        return [self._snapshot.normalizer.inputs(rollout, start, stop), *frames]

    def _outputs(self, vector: Tensor, *frames: Tensor) -> Tensor:
        return self._net.outputs(self._net.encode(vector, frames))

    def _upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._net.device)

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


def _through(layers: nn.ModuleList, x: Tensor) -> Tensor:
    for depth, layer in enumerate(layers):
        x = layer(torch.tanh(x) if depth else x)
    return x

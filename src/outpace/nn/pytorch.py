"""The policy for images, memory, the user's own encoder, and GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear
from torch.nn.utils.rnn import PackedSequence

from outpace.data.normalize import Normalizer, compressed, input_size
from outpace.data.rollout import Rollout
from outpace.data.snapshot import LEARNERS_OWN, Snapshot
from outpace.nn import heads
from outpace.nn.compiled.mlp import NORM_EPSILON, mlps_of
from outpace.nn.cuda import GraphedForward, downloaded
from outpace.nn.encoders import DefaultEncoder, UsersEncoder
from outpace.nn.policy import NetworkSpec
from outpace.nn.sampler import Sampler
from outpace.utils.jit import Array
from outpace_worker.errors import UsageError

_LONGEST_FIRST_MEMORY = 4.0  # As the logarithm of a number of steps.


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """Make tensors as float32 on the CPU, whatever an env or the caller has made the default."""
    dtype, is_on_cpu = torch.get_default_dtype(), torch.get_default_device().type == "cpu"
    torch.set_default_dtype(torch.float32)
    try:
        with contextlib.nullcontext() if is_on_cpu else torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


class Layers(nn.ModuleList):
    """The MLP of `policies.mlp`."""

    def __init__(self, sizes: list[int], normalized: bool) -> None:
        super().__init__(nn.Linear(n, m) for n, m in pairwise(sizes))
        self.linears = cast(list[nn.Linear], list(self))
        self._normalized = normalized

    def forward(self, x: Tensor, instead: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        """`instead` has weights and biases to use in place of its own."""
        own = ((layer.weight, layer.bias) for layer in self.linears)
        for depth, (weight, bias) in enumerate(instead or own):
            if depth and self._normalized:
                x = layer_norm(x, (self.linears[depth].in_features,), eps=NORM_EPSILON).relu()
            elif depth:
                x = x.tanh()
            x = linear(x, weight, bias)
        return x


class TorchNetwork(nn.Module):
    """Always in eval mode: dropout or batch statistics would make acting and learning differ."""

    @torch_defaults()
    def __init__(self, network: NetworkSpec, device: str, seed: int | None = None) -> None:
        """With no `seed`, its weights are to be loaded."""
        is_new, seed = seed is not None, seed or 0
        super().__init__()
        spec = self.spec = network.spec
        self.device = torch.device(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            own = network.encoder
            self.encoder = (
                DefaultEncoder(spec, network.algo == "sac", is_new)
                if own is None
                else UsersEncoder(spec, own)
            )
            self.encoder.eval().cpu()
            features = self._count_features()
            mlps = mlps_of(network, features)
            layers = [Layers(mlp.sizes.tolist(), network.is_off_policy) for mlp in mlps]
            self.actor, self.critic, *_ = *layers, Layers([], False)
            self.memory_size = network.memory
            self.memory = _gru(features, network.memory) if network.memory else None
        self.log_std = nn.Parameter(torch.zeros(network.log_stds))
        self.eval().to(self.device)
        if self.memory:
            self.memory.train()  # It has no dropout, and cuDNN has no backward pass in eval mode.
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
        load_tensors(own, {k: v for k, v in weights.items() if not k.startswith(LEARNERS_OWN)})

    def use(self, normalizer: Normalizer) -> None:
        for index, scales in enumerate(self._image_scales):
            shift, scale = normalizer.image_scale(index, self._centres_pixels)
            both = np.empty((2, *self.spec.images[index].stored_shape), np.float32)
            both[0], both[1] = -shift * scale, scale
            scales.copy_(torch.from_numpy(np.tile(both, self.spec.frame_stack)))
        self._tail = normalizer.tail if normalizer.enabled else None

    def encode(self, observed: Sequence[Tensor]) -> Tensor:
        """Features from normalised vectors, and then from the frames as stored: image after
        image, and of each the oldest first."""
        (vector, *frames), images, depth = observed, [], self.spec.frame_stack
        for index, (offset, scale) in enumerate(self._image_scales):
            stack = frames[index * depth : (index + 1) * depth]
            stored = stack[0] if depth == 1 else torch.cat(list(stack), dim=3)
            if stored.dtype == torch.uint8:
                image = stored.float()
                torch.addcmul(offset, image, scale, out=image)
            else:
                image = torch.addcmul(offset, stored, scale)
                image = image if self._tail is None else compressed(image, self._tail)
            images.append(image.permute(0, 3, 1, 2))  # Channels-last, with no copy.
        features: Tensor = self.encoder(vector, images)
        return features

    def unroll(self, features: Tensor, state: Tensor, widths: Array | None = None) -> Tensor:
        """The features with the next state after them. With `widths` they are packed sequences."""
        assert self.memory is not None
        if widths is None:
            after = self.memory(features[None], state[None])[0][0]
        else:
            after = self.memory(PackedSequence(features, torch.from_numpy(widths)), state[None])
            after = after[0].data
        return torch.cat([features, after], dim=1)

    def outputs(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.actor(features)
        return outputs

    def values(self, features: Tensor) -> Tensor:
        values: Tensor = self.critic(features)
        return values[:, 0]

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
        self, network: NetworkSpec, trajectories: int, seed: int, device: str, graphs: bool = False
    ) -> None:
        self._net = TorchNetwork(network, device).requires_grad_(False)
        self.memory, self._network = network.memory, network
        self._sampler = Sampler(network, trajectories, seed)
        self._snapshot = Snapshot(0, {}, Normalizer.unknown(network.spec, True))
        self._rows_to_graph = trajectories if graphs else 0
        self._graphed: GraphedForward | None = None
        self._stream: torch.cuda.Stream | None = None
        if self._net.device.type == "cuda":  # So that an action never queues behind an update.
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.cuda.synchronize(device)

    @torch.no_grad()
    def load(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot = snapshot.for_acting()
        self._sampler.load(snapshot)
        with self._on_its_stream():
            self._net.load_weights(snapshot.weights)
            self._net.use(snapshot.normalizer)
            if self._stream and self._rows_to_graph and not self._graphed:
                rows, outputs = self._rows_to_graph, self._network.outputs + self.memory
                examples = self._inputs(Rollout(self._net.spec, rows, self.memory), 0, rows)
                self._graphed = GraphedForward(self._outputs, examples, outputs, self._stream)

    def seed(self, seed: int) -> None:
        self._sampler.seed(seed)

    @torch.inference_mode()
    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        width = self._network.outputs
        outputs = np.zeros((0, width), np.float32)
        if stop > start:
            inputs = self._inputs(rollout, start, stop)
            with self._on_its_stream():
                if self._graphed:
                    outputs = self._graphed(inputs)
                else:
                    outputs = self._outputs(*map(self._upload, inputs)).cpu().numpy()
            if self.memory:
                outputs, rollout.memory[start:stop] = outputs[:, :width].copy(), outputs[:, width:]
        return self._sampler(outputs, rollout, start)

    @torch.inference_mode()
    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        def through(layers: Layers, inputs: Array) -> Array:
            return np.asarray(layers(self._upload(inputs)).cpu().numpy())

        with self._on_its_stream():
            features = self._features(*map(self._upload, self._inputs(rollout, start, stop)))
            return heads.state_values(
                self._network,
                features.cpu().numpy(),
                [partial(through, layers) for layers in (self._net.actor, self._net.critic)],
                rollout.invalid_actions[start:stop],
            )

    def _inputs(self, rollout: Rollout, start: int, stop: int) -> list[Array]:
        rows = np.arange(start, stop)
        ages = rollout.frames(rows).T
        frames = [images[age] for images in rollout.observations.images for age in ages]
        state = [rollout.memory_before(rows)] if self.memory else []
        return [self._snapshot.normalizer.inputs(rollout, start, stop), *frames, *state]

    def _features(self, *inputs: Tensor) -> Tensor:
        if self.memory:
            return self._net.unroll(self._net.encode(inputs[:-1]), inputs[-1])
        return self._net.encode(inputs)

    def _outputs(self, *inputs: Tensor) -> Tensor:
        """The actor's, and after them the next state."""
        features = self._features(*inputs)
        outputs = self._net.outputs(features)
        return torch.cat([outputs, features[:, -self.memory :]], 1) if self.memory else outputs

    def _upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._net.device)

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


@torch.no_grad()
def load_tensors(own: Mapping[str, Tensor], saved: Mapping[str, Array]) -> None:
    for name in sorted(own.keys() | saved.keys()):
        if name not in own or name not in saved or own[name].shape != saved[name].shape:
            raise UsageError(
                f"The saved weights do not fit this network, at {name!r}. "
                "Use the encoder that the run was trained with."
            )
    for name, tensor in own.items():
        tensor.copy_(torch.from_numpy(saved[name]))


def _gru(inputs: int, width: int) -> nn.GRU:
    """Its units start with a range of time scales, or none would keep anything for long."""
    gru = nn.GRU(inputs, width)
    update_gates = gru.get_parameter("bias_hh_l0").data[width : 2 * width]
    update_gates += torch.linspace(0, _LONGEST_FIRST_MEMORY, width)
    return gru

"""The network and the policy in PyTorch: for GPUs, and for what `compiled/` cannot run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from threading import current_thread, main_thread
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear
from torch.nn.utils.rnn import PackedSequence

from outpace.data.normalize import Normalizer, compressed, input_size
from outpace.data.rollout import Rollout
from outpace.data.snapshot import LEARNER_PREFIX, Snapshot
from outpace.nn.cnn import initial_weights
from outpace.nn.compiled.mlp import NORM_EPSILON, mlps_of
from outpace.nn.cuda import GraphedForward, to_numpy
from outpace.nn.encoders import DefaultEncoder, UserEncoder
from outpace.nn.policy import NetworkSpec
from outpace.nn.sampler import Sampler
from outpace.utils.jit import Array
from outpace.utils.threads import Cores
from outpace_worker.errors import UsageError

_LARGEST_UPDATE_GATE_BIAS = 4.0  # A GRU unit with this bias keeps its state for about e**4 steps.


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
    """The MLP of `compiled/mlp.py`, in PyTorch."""

    def __init__(self, sizes: list[int], has_layer_norm: bool) -> None:
        super().__init__(nn.Linear(n, m) for n, m in pairwise(sizes))
        self.linears = cast(list[nn.Linear], list(self))
        self._has_layer_norm = has_layer_norm

    def forward(self, x: Tensor, weights: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        """If `weights` is given, its weights and biases replace the layers' own."""
        own = ((layer.weight, layer.bias) for layer in self.linears)
        for depth, (weight, bias) in enumerate(weights or own):
            if depth and self._has_layer_norm:
                x = layer_norm(x, (self.linears[depth].in_features,), eps=NORM_EPSILON).relu()
            elif depth:
                x = x.tanh()
            x = linear(x, weight, bias)
        return x

    def normalize_hidden_weights(self) -> None:
        """As in `compiled/mlp.py`. It must run without gradients."""
        for layer in self.linears[:-1]:
            squares = layer.weight.square().sum() + layer.bias.square().sum()
            scale = (layer.out_features / squares).sqrt()
            layer.weight.mul_(scale)
            layer.bias.mul_(scale)


class TorchNetwork(nn.Module):
    """It stays in eval mode. Dropout or batch statistics would make acting and learning differ."""

    @torch_defaults()
    def __init__(self, network: NetworkSpec, device: str, seed: int | None = None) -> None:
        """Leave out `seed` if the weights will be loaded."""
        is_new, seed = seed is not None, seed or 0
        super().__init__()
        spec = self.spec = network.spec
        layout = network.head.layout
        self.device = torch.device(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder = (
                DefaultEncoder(network, is_new)
                if network.encoder is None
                else UserEncoder(spec, network.encoder)
            )
            self.encoder.eval().cpu()
            features = self._count_features()
            mlps = mlps_of(network, features)
            layers = [Layers(mlp.sizes.tolist(), layout.layer_norm) for mlp in mlps]
            self.actor = layers[0]
            self.critic = layers[1] if layout.has_critic else Layers([], False)
            self.memory_size = network.rnn_size
            self.memory = _gru(features, network.rnn_size) if network.rnn_size else None
        self.log_std = nn.Parameter(torch.zeros(layout.log_stds))
        self._is_seen: Tensor | None = None
        if len(network.critic_only):
            self._is_seen = torch.ones(features + network.rnn_size, device=self.device)
            self._is_seen[network.critic_only] = 0
            if self.memory:
                self.memory.get_parameter("weight_ih_l0").data[:, network.critic_only] = 0
        self.eval().to(self.device)
        if self.memory:
            self.memory.train()  # It has no dropout, and cuDNN has no backward pass in eval mode.
        rng, weights = np.random.default_rng(seed), self.weights()
        for mlp in mlps:
            flat = mlp.new_parameters()
            mlp.initialize(flat, rng)
            weights |= mlp.named(flat)
        self.load_weights(weights | initial_weights(network.cnns, seed))
        # For each image, an offset and a scale. CUDA graphs need them at fixed addresses.
        self._image_scales = [
            torch.zeros(2, height, width, channels * spec.frame_stack, device=self.device)
            for height, width, channels in (field.stored_shape for field in spec.images)
        ]
        # The user's encoder may have been pretrained on ordinary images.
        self._centres_pixels = network.encoder is None

    def weights(self) -> dict[str, Array]:
        return to_numpy({k: t for k, t in self.state_dict().items() if t.numel()}, self.device)

    def load_weights(self, weights: dict[str, Array]) -> None:
        own = {name: tensor for name, tensor in self.state_dict().items() if tensor.numel()}
        load_tensors(own, {k: v for k, v in weights.items() if not k.startswith(LEARNER_PREFIX)})

    def set_normalizer(self, normalizer: Normalizer) -> None:
        for index, scales in enumerate(self._image_scales):
            both = normalizer.pixel_transform(index, self._centres_pixels)
            scales.copy_(torch.from_numpy(np.tile(both, self.spec.frame_stack)))
        self._tail = normalizer.tail if normalizer.enabled else None

    def encode(self, obs: Sequence[Tensor], shifts: Tensor | None = None) -> Tensor:
        """The features. `obs` is the normalised vectors, and then each image's stored frames,
        oldest first. `shifts` is as in `compiled/pixels.py`."""
        (vector, *frames), images, depth = obs, [], self.spec.frame_stack
        for index, (offset, scale) in enumerate(self._image_scales):
            stack = frames[index * depth : (index + 1) * depth]
            stored = stack[0] if depth == 1 else torch.cat(list(stack), dim=3)
            if stored.dtype == torch.uint8:
                image = stored.float()
                torch.addcmul(offset, image, scale, out=image)
            else:
                image = torch.addcmul(offset, stored, scale)
                image = image if self._tail is None else compressed(image, self._tail)
            if shifts is not None and len(shifts):
                image = _shifted(image, shifts)
            images.append(image.permute(0, 3, 1, 2))  # Channels-last, with no copy.
        features: Tensor = self.encoder(vector, images)
        return features

    def unroll(
        self, features: Tensor, rnn_state: Tensor, batch_sizes: Array | None = None
    ) -> Tensor:
        """Append the GRU's next state to the features. With `batch_sizes`, they are packed."""
        assert self.memory is not None
        seen = self.seen_by_actor(features)
        if batch_sizes is None:
            next_state = self.memory(seen[None], rnn_state[None])[0][0]
        else:
            sequences = PackedSequence(seen, torch.from_numpy(batch_sizes))
            next_state = self.memory(sequences, rnn_state[None])[0].data
        return torch.cat([features, next_state], dim=1)

    def seen_by_actor(self, features: Tensor) -> Tensor:
        """The features, with or without the GRU's state, and with zeros for the critic's own."""
        is_seen = self._is_seen
        return features if is_seen is None else features * is_seen[: int(features.shape[1])]

    def outputs(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.actor(self.seen_by_actor(features))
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
    """The network runs in PyTorch. Sampling is compiled, which is faster than small torch calls."""

    def __init__(
        self, network: NetworkSpec, trajectories: int, seed: int, device: str, graphs: bool = False,
        cores: Cores | None = None,
    ) -> None:  # fmt: skip
        self._cores = cores if device == "cpu" else None
        self._net = TorchNetwork(network, device).requires_grad_(False)
        self.rnn_size, self._head = network.rnn_size, network.head
        self._sampler = Sampler(network.spec, trajectories, seed)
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
        with self._on_acting_stream():
            self._net.load_weights(snapshot.weights)
            self._net.set_normalizer(snapshot.normalizer)
            if self._stream and self._rows_to_graph and not self._graphed:
                rows, outputs = self._rows_to_graph, self._head.layout.outputs + self.rnn_size
                examples = self._inputs(Rollout(self._net.spec, rows, self.rnn_size), 0, rows)
                self._graphed = GraphedForward(self._outputs, examples, outputs, self._stream)

    def seed(self, seed: int) -> None:
        self._sampler.seed(seed)

    @torch.inference_mode()
    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        width = self._head.layout.outputs
        outputs = np.zeros((0, width), np.float32)
        if stop > start:
            inputs = self._inputs(rollout, start, stop)
            with self._on_acting_stream(), self._on_threads(stop - start):
                if self._graphed:
                    outputs = self._graphed(inputs)
                else:
                    outputs = self._outputs(*map(self._to_device, inputs)).cpu().numpy()
            if self.rnn_size:
                outputs, rollout.rnn_state[start:stop] = (
                    outputs[:, :width].copy(),
                    outputs[:, width:],
                )
        self._head.act(outputs, rollout, start, self._sampler)
        return self._sampler.env_actions[: stop - start]

    @torch.inference_mode()
    def outputs(self, rollout: Rollout, start: int, stop: int) -> Array:
        with self._on_acting_stream():
            outputs = self._outputs(*map(self._to_device, self._inputs(rollout, start, stop)))
            return np.asarray(outputs[:, : self._head.layout.outputs].cpu().numpy())

    @torch.inference_mode()
    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        def run(layers: Layers, inputs: Array) -> Array:
            return np.asarray(layers(self._to_device(inputs)).cpu().numpy())

        with self._on_acting_stream():
            features = self._features(*map(self._to_device, self._inputs(rollout, start, stop)))
            actor, critic = partial(run, self._net.actor), partial(run, self._net.critic)
            invalid_actions = rollout.invalid_actions[start:stop]
            return self._head.value(features.cpu().numpy(), actor, critic, invalid_actions)

    def _inputs(self, rollout: Rollout, start: int, stop: int) -> list[Array]:
        rows = np.arange(start, stop)
        stacked_rows = rollout.frames(rows).T
        frames = [images[each] for images in rollout.observations.images for each in stacked_rows]
        rnn_state = [rollout.rnn_state_before(rows)] if self.rnn_size else []
        return [self._snapshot.normalizer.inputs(rollout, start, stop), *frames, *rnn_state]

    def _features(self, *inputs: Tensor) -> Tensor:
        if self.rnn_size:
            return self._net.unroll(self._net.encode(inputs[:-1]), inputs[-1])
        return self._net.encode(inputs)

    def _outputs(self, *inputs: Tensor) -> Tensor:
        """The actor's outputs, followed by the GRU's next state."""
        features = self._features(*inputs)
        outputs = self._net.outputs(features)
        return torch.cat([outputs, features[:, -self.rnn_size :]], 1) if self.rnn_size else outputs

    def _to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._net.device)

    def _on_threads(self, rows: int) -> contextlib.AbstractContextManager[Any]:
        if self._cores is None or self._cores.total == 1:
            return contextlib.nullcontext()
        return torch_threads(self._cores, id(self), rows, torch.get_num_threads())

    def _on_acting_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


@contextlib.contextmanager
def torch_threads(cores: Cores, work: object, rows: int, most: int) -> Iterator[None]:
    """Run the block on the threads that `cores` chooses. PyTorch counts them for each caller."""
    before = torch.get_num_threads()
    with cores.threads_for(work, rows, most) as threads:
        if threads != before:
            torch.set_num_threads(threads)
        yield
    if threads != before and current_thread() is main_thread():  # It both acts and learns.
        torch.set_num_threads(before)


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


def _shifted(images: Tensor, shifts: Tensor) -> Tensor:
    """For channels-last images. What is out of view becomes zero."""
    count, height, width, _ = images.shape
    samples, down, right = (torch.arange(n, device=images.device) for n in (count, height, width))
    y, x = (down + shifts[:, :1])[:, :, None], (right + shifts[:, 1:])[:, None, :]
    is_in_view = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return images[samples[:, None, None], y % height, x % width] * is_in_view[..., None]


def _gru(inputs: int, width: int) -> nn.GRU:
    """A GRU whose units start with a range of time scales, so that some remember for long."""
    gru = nn.GRU(inputs, width)
    update_gates = gru.get_parameter("bias_hh_l0").data[width : 2 * width]
    update_gates += torch.linspace(0, _LARGEST_UPDATE_GATE_BIAS, width)
    return gru

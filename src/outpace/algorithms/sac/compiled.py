"""SAC's back end in compiled code. It stores what PyTorch's does, under the same names."""

from __future__ import annotations

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from outpace.algorithms import sac
from outpace.algorithms.off_policy import TARGET_PREFIX, Minibatch, Rates
from outpace.algorithms.sac.kernels import SUMS, Networks, Steps, add_gradients
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.snapshot import LEARNER_PREFIX
from outpace.nn.compiled import cnn
from outpace.nn.compiled.adam import MIN_PART_IMAGES, MIN_PART_ROWS, add_up, apply_gradient
from outpace.nn.compiled.encoder import CompiledEncoder, Observed
from outpace.nn.compiled.mlp import Mlp, Trainable, adam_step, mlps_of, normalize_hidden_weights
from outpace.nn.compiled.pixels import Frames
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array, kernel
from outpace.utils.parallel import in_parallel, split
from outpace.utils.threads import Cores


class CompiledSAC:
    """Each core takes a part of the minibatch, and the parts' gradients are then added up."""

    metrics: tuple[str, ...] = sac.METRICS
    largest_value = sac.LARGEST_VALUE
    priority_exponent = 0.0

    def __init__(self, network: NetworkSpec, config: Config, cores: Cores) -> None:
        self._spec, self._cores, self._target_rate = network.spec, cores, config.target_rate
        self._actor_mlp, self._critic_mlp = mlps_of(network)
        actor, critic = self._new_networks(config.seed)
        twin = self._new_networks(config.seed + 1)[1]
        # A layer with no inputs is only biases, which Adam can train like any other network.
        temperature = Mlp("", (0, 1)).new_trainable(np.random.default_rng(0))
        temperature.parameters[:] = math.log(sac.INITIAL_TEMPERATURE)
        self._trained = actor, critic, twin, temperature
        self._targets = self._critic_mlp.new_parameters(), self._critic_mlp.new_parameters()
        self._copy_critics_to_targets()
        # The parts do not depend on how many cores are free, so neither does the rounding.
        least = MIN_PART_IMAGES if network.cnns else MIN_PART_ROWS
        count = self.max_threads = max(1, min(cores.total, config.minibatch // least))
        self._parts = [self._new_part(is_first=not index) for index in range(count)]
        self._encoder = CompiledEncoder(network, learns=True)
        self._encoder.initialize(config.seed)
        self._encoders = [
            self._encoder,
            *(self._encoder.sharing_weights() for _ in range(1, count)),
        ]
        self._weights_by_part = [
            [encoder.weights, *(net.weights for net in (part.actor, *part.critics))]
            for encoder, part in zip(self._encoders, self._parts, strict=True)
        ]
        self._threads = ThreadPoolExecutor(max(1, count - 1), "outpace-sac")
        self._applying: Future[None] | None = None
        self._adam_steps = 0

    def begin_update(self, normalizer: Normalizer, rates: Rates) -> None:
        self._scales, self._rates = self._encoder.scales(normalizer), rates

    def fit(self, batch: Minibatch, rng: np.random.Generator) -> tuple[Array, Array]:
        obs, next_obs = map(self._observed, (batch.obs, batch.next_obs), batch.shifts)
        steps = Steps(
            batch.reward, batch.discount, batch.action,
            batch.invalid_actions, batch.next_invalid_actions,
            sac.draw_noise(self._spec, len(batch.reward), rng), obs.features, next_obs.features,
            np.zeros_like(obs.features[: None if obs.images else 0]),
            sac.least_odds(self._spec) * float(batch.scarcity[0]),
            batch.expert_action, batch.imitation * np.float32(sac.IMITATION_COST),
            *batch.loss_weights.tolist(),
        )  # fmt: skip
        self._wait()
        with self._cores.threads_for(id(self), len(batch.reward), self.max_threads) as threads:
            sums = self._gradients(steps, obs, next_obs, threads)
        policy_loss, value_loss, entropy, of_choices = sums
        log_temperature, continuous = self._trained[-1], self._spec.continuous_size
        log_temperature.gradient[:] = entropy / continuous - sac.TARGET_ENTROPY if continuous else 0
        temperature = (
            math.exp(log_temperature.parameters[0]) if continuous else sac.CHOICE_TEMPERATURE
        )
        self._adam_steps += 1
        if self._cores.for_learning > 1:  # While the caller samples the next minibatch.
            self._applying = self._threads.submit(self._apply, self._rates)
        else:
            self._apply(self._rates)
        return np.array([policy_loss, value_loss, entropy + of_choices, temperature]), np.zeros(0)

    def exploration_weights(
        self, weights: dict[str, Array], rng: np.random.Generator
    ) -> dict[str, Array]:
        return {}

    def weights(self) -> dict[str, Array]:
        return {name: view.copy() for name, view in self._named("parameters").items()}

    def optimizer_state(self) -> dict[str, Array]:
        state = {name: view.copy() for name, view in self._optimizer_views().items()}
        return state | {"steps": np.array([self._adam_steps], np.int64)}

    def restore(self, weights: dict[str, Array], optimizer: dict[str, Array] | None) -> None:
        for name, view in self._named("parameters").items():
            view[...] = weights[name]
        for name, view in self._optimizer_views().items():
            view[...] = optimizer[name] if optimizer else 0
        self._adam_steps = int(optimizer["steps"][0]) if optimizer else 0
        if not optimizer:
            self._copy_critics_to_targets()

    def close(self) -> None:
        self._threads.shutdown()

    def _observed(self, parts: list[Array], shifts: Array) -> Observed:
        (inputs, *frames), depth = parts, self._spec.frame_stack
        stacks = np.ascontiguousarray(np.arange(depth * len(inputs)).reshape(depth, -1).T)
        images = [
            Frames(np.concatenate(frames[first : first + depth]), stacks, shifts)
            for first in range(0, len(frames), depth)
        ]
        return self._encoder.observed(inputs, images, self._scales)

    def _gradients(self, steps: Steps, obs: Observed, next_obs: Observed, threads: int) -> Array:
        count = len(self._parts)
        spans = split(len(steps.reward), count)
        sums = np.zeros((count, SUMS))
        block = cnn.BLOCK if obs.images else len(steps.reward)

        def run(first: int) -> None:
            for index in range(first, count, threads):
                encoder, span = self._encoders[index], spans[index]
                for start in range(span.start, span.stop, block):
                    rows = np.arange(start, stop := min(start + block, span.stop))
                    encoder.encode(next_obs, rows)
                    encoder.encode(obs, rows)
                    sums[index] += add_gradients(self._parts[index], steps, start, stop)
                    encoder.backward(obs, rows, steps.d_obs[start:stop])

        in_parallel(self._threads, [partial(run, first) for first in range(threads)])
        return np.asarray(sums.sum(axis=0))

    def _apply(self, rates: Rates) -> None:
        add_up(self._weights_by_part)
        apply_gradient(self._encoder.weights, self._adam_steps, rates.learning_rate, 1.0)
        _step(self._trained, self._targets, self._adam_steps, rates, self._target_rate)

    def _wait(self) -> None:
        """Until the last gradient has been applied."""
        if self._applying:
            self._applying.result()

    def _new_networks(self, seed: int) -> list[Trainable]:
        rng = np.random.default_rng(seed)
        return [mlp.new_trainable(rng) for mlp in (self._actor_mlp, self._critic_mlp)]

    def _new_part(self, is_first: bool) -> Networks:
        """Every part but the first has a gradient and working memory of its own."""
        actor, *critics, log_temperature = self._trained
        if not is_first:
            actor = self._actor_mlp.sharing_weights(actor)
            critics = [self._critic_mlp.sharing_weights(critic) for critic in critics]
        targets = (
            net._replace(parameters=p) for net, p in zip(critics, self._targets, strict=True)
        )
        branches = np.array(self._spec.branches, np.int64)
        return Networks(actor, tuple(critics), tuple(targets), branches, log_temperature.parameters)

    def _copy_critics_to_targets(self) -> None:
        for target, critic in zip(self._targets, self._trained[1:3], strict=True):
            target[:] = critic.parameters

    def _named(self, field: str) -> dict[str, Array]:
        """Views of one field of every network's `Trainable`, under the weights' names."""
        self._wait()
        actor, critic, twin, log_temperature = (getattr(net, field) for net in self._trained)
        return {
            **self._encoder.named(getattr(self._encoder.weights, field)),
            **self._actor_mlp.named(actor),
            **self._critic_mlp.named(critic),
            **self._critic_mlp.named(twin, f"{LEARNER_PREFIX}.twin"),
            f"{LEARNER_PREFIX}.log_temperature": log_temperature,
        }

    def _optimizer_views(self) -> dict[str, Array]:
        views: dict[str, Array] = {}
        for moment in ("mean", "square"):
            views |= {f"{moment}.{name}": view for name, view in self._named(moment).items()}
        for index, target in enumerate(self._targets):
            views |= self._critic_mlp.named(target, f"{TARGET_PREFIX}{index}")
        return views


@kernel
def _step(
    nets: tuple[Trainable, ...], targets: tuple[Array, ...], step: int, rates: Rates,
    target_rate: float,
) -> None:  # fmt: skip
    """Decay the features' weights, take Adam's step, and move each target toward its critic."""
    for net in nets[:-1]:
        weights = net.parameters[: nets[0].sizes[0] * net.sizes[1]]
        for k in range(len(weights)):
            weights[k] *= np.float32(rates.input_share_kept)
    for index, net in enumerate(nets):
        adam_step(net, step, rates.learning_rate * (1.0 if index else rates.actor_scale), math.inf)
        normalize_hidden_weights(net)
    for index, target in enumerate(targets):
        critic = nets[1 + index].parameters
        for k in range(len(target)):
            target[k] += np.float32(target_rate) * (critic[k] - target[k])

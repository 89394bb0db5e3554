"""The policy for MLPs and the built-in CNNs on the CPU."""

from __future__ import annotations

from functools import partial

import numpy as np

from outpace.data.normalize import Normalizer, write_inputs
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.compiled.encoder import CompiledEncoder, frames_of
from outpace.nn.compiled.mlp import Mlp, forward, layer_output, mlps_of, predict
from outpace.nn.distribution import sample_actions
from outpace.nn.heads import ActorCriticHead
from outpace.nn.policy import NetworkSpec
from outpace.nn.sampler import Sampler
from outpace.utils.bound_call import INT, Bundle, bound
from outpace.utils.jit import Array, kernel


class CompiledPolicy:
    rnn_size = 0

    def __init__(self, network: NetworkSpec, trajectories: int, seed: int) -> None:
        self._head = network.head
        # The kernel `_act` has this head built in, so it goes from observations to actions in one
        # call. A subclass may act differently.
        self._has_compiled_head = type(self._head) is ActorCriticHead and network.is_plain
        self._encoder = CompiledEncoder(network, learns=False)
        self._mlps = mlps_of(network)
        self._actor = self._mlps[0]
        self._parameters = self._actor.new_parameters()
        self._views = self._actor.named(self._parameters)
        self._work = self._actor.new_work(trajectories)
        self._sampler = Sampler(network.spec, trajectories, seed)
        self._snapshot = Snapshot(0, {}, Normalizer.unknown(network.spec, True))
        self._bound_to: Rollout | None = None  # None when an array of `_act` has been replaced.

    def load(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot.for_acting()
        self._sampler.load(snapshot)
        self._bound_to = None
        for name, view in self._views.items():
            view[...] = self._snapshot.weights[name]
        self._encoder.load(self._snapshot.weights)
        self._scales = self._encoder.scales(snapshot.normalizer)

    def seed(self, seed: int) -> None:
        self._sampler.seed(seed)
        self._bound_to = None

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        sampler, snapshot = self._sampler, self._snapshot
        if not self._has_compiled_head:
            self._head.act(self.outputs(rollout, start, stop), rollout, start, sampler)
            return sampler.env_actions[: stop - start]
        if rollout is not self._bound_to:
            arrays = (
                rollout.table, rollout.observations.vector, rollout.actions,
                rollout.invalid_actions,
                snapshot.normalizer.transforms, rollout.spec.frame_stack, snapshot.version,
                self._parameters, self._actor.sizes, self._work, self._head.layout.log_stds,
                sampler.parts, sampler.generators, sampler.slow_noise, sampler.env_actions,
            )  # fmt: skip
            self._bound_to, self._act = rollout, bound(_act, arrays, INT, INT)
        self._act(start, stop)
        return sampler.env_actions[: stop - start]

    def outputs(self, rollout: Rollout, start: int, stop: int) -> Array:
        inputs = self._features(rollout, start, stop)
        return self._predict(self._actor, inputs, self._parameters, self._work)

    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        def run(index: int, inputs: Array) -> Array:
            mlp = self._mlps[index]
            parameters = mlp.new_parameters()
            for name, view in mlp.named(parameters).items():
                view[...] = self._snapshot.weights[name]
            return self._predict(mlp, inputs, parameters, mlp.new_work())

        features = self._features(rollout, start, stop)
        actor, critic = partial(run, 0), partial(run, 1)
        return self._head.value(features, actor, critic, rollout.invalid_actions[start:stop])

    def _features(self, rollout: Rollout, start: int, stop: int) -> Array:
        inputs = self._snapshot.normalizer.inputs(rollout, start, stop)
        observed = self._encoder.observed(inputs, frames_of(rollout, start, stop), self._scales)
        self._encoder.encode(observed, np.arange(stop - start))
        return observed.features

    def _predict(self, mlp: Mlp, inputs: Array, parameters: Array, work: Array) -> Array:
        outputs = np.empty((len(inputs), mlp.sizes[-1]), np.float32)
        predict(parameters, mlp.sizes, work, inputs, outputs, mlp.layer_norm)
        return outputs


@kernel
def _act(arrays: Bundle, start: int, stop: int) -> None:
    (
        table, vectors, actions, invalid_actions,
        transforms, stack, version,
        parameters, sizes, work, log_stds,
        parts, generators, slow_noise, env_actions,
    ) = arrays.items  # fmt: skip
    if stop == start:
        return
    inputs = layer_output(work, sizes, 0, stop - start)
    write_inputs(table, vectors, start, transforms, stack, inputs)
    outputs = forward(parameters, sizes, work, stop - start, False)
    log_std = parameters[len(parameters) - log_stds :]
    sample_actions(
        outputs, log_std, parts, generators, slow_noise, slow_noise[:0], version,
        table, actions, invalid_actions, start, env_actions,
    )  # fmt: skip

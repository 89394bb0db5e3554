"""The policy for plain MLPs on the CPU: from raw observations to env actions in one call."""

from __future__ import annotations

import numpy as np

from outpace.jit import Array, kernel
from outpace.normalize import Normalizer, input_size, write_inputs
from outpace.policies.contract import Network, Snapshot
from outpace.policies.distribution import Sampler, sample
from outpace.policies.mlp import Mlp, actor_and_critic, forward, layer_output, predict
from outpace.rollout import Rollout


def plain_mlps(network: Network) -> tuple[Mlp, Mlp]:
    spec = network.spec
    return actor_and_critic(input_size(spec), network.hidden, network.outputs, spec.continuous_size)


class CompiledPolicy:
    def __init__(self, network: Network, streams: int, seed: int | None) -> None:
        self._actor, self._critic = plain_mlps(network)
        self._parameters = self._actor.new_parameters()
        self._views = self._actor.named(self._parameters)
        self._work = self._actor.new_work(streams)
        self._sampler = Sampler(network.spec, streams, seed)
        self._continuous = network.spec.continuous_size
        self._snapshot = Snapshot(0, {}, Normalizer.unknown(network.spec, True))

    def load(self, snapshot: Snapshot) -> None:
        for name, view in self._views.items():
            view[...] = snapshot.weights[name]
        self._snapshot = snapshot

    def seed(self, seed: int) -> None:
        self._sampler.seed(seed)

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        sampler, snapshot = self._sampler, self._snapshot
        _act(
            rollout.table, rollout.observations.vector, rollout.actions, rollout.masks, start, stop,
            snapshot.normalizer.recipe, rollout.spec.frame_stack,
            self._parameters, self._actor.sizes, self._work, self._continuous, snapshot.version,
            sampler.parts, sampler.generators, sampler.env_actions,
        )  # fmt: skip
        return sampler.env_actions[: stop - start]

    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        critic, parameters = self._critic, self._critic.new_parameters()
        for name, view in critic.named(parameters).items():
            view[...] = self._snapshot.weights[name]
        inputs = self._snapshot.normalizer.inputs(rollout, start, stop)
        values = np.empty((stop - start, 1), np.float32)
        predict(parameters, critic.sizes, critic.new_work(stop - start), inputs, values)
        return values[:, 0]


@kernel
def _act(
    table: Array,
    vectors: Array,
    actions: Array,
    masks: Array,
    start: int,
    stop: int,
    recipe: Array,
    stack: int,
    parameters: Array,
    sizes: Array,
    work: Array,
    continuous: int,
    version: int,
    parts: Array,
    generators: Array,
    env_actions: Array,
) -> None:
    if stop == start:
        return
    write_inputs(table, vectors, start, recipe, stack, layer_output(work, sizes, 0, stop - start))
    outputs = forward(parameters, sizes, work, stop - start)
    log_std = parameters[len(parameters) - continuous :]
    sample(outputs, log_std, parts, generators, version, table, actions, masks, start, env_actions)

"""The policy for plain MLPs on the CPU: from raw observations to env actions in one call."""

from __future__ import annotations

from functools import partial

import numpy as np

from outpace.data.normalize import Normalizer, input_size, write_inputs
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn import heads
from outpace.nn.compiled.mlp import Mlp, forward, layer_output, mlps_of, predict
from outpace.nn.distribution import sample
from outpace.nn.policy import NetworkSpec
from outpace.nn.sampler import Sampler
from outpace.utils.bound_call import INT, Bundle, bound
from outpace.utils.jit import Array, kernel


def plain_mlps(network: NetworkSpec) -> list[Mlp]:
    return mlps_of(network, input_size(network.spec))


class CompiledPolicy:
    memory = 0

    def __init__(self, network: NetworkSpec, trajectories: int, seed: int) -> None:
        self._network = network
        self._mlps = plain_mlps(network)
        self._actor = self._mlps[0]
        self._parameters = self._actor.new_parameters()
        self._views = self._actor.named(self._parameters)
        self._work = self._actor.new_work(trajectories)
        self._sampler = Sampler(network, trajectories, seed)
        self._is_off_policy, self._log_stds = network.is_off_policy, network.log_stds
        self._snapshot = Snapshot(0, {}, Normalizer.unknown(network.spec, True))
        self._bound_to: Rollout | None = None  # None when an array of `_act` has been replaced.

    def load(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot.for_acting()
        self._sampler.load(snapshot)
        self._bound_to = None
        for name, view in self._views.items():
            view[...] = self._snapshot.weights[name]

    def seed(self, seed: int) -> None:
        self._sampler.seed(seed)
        self._bound_to = None

    def act(self, rollout: Rollout, start: int, stop: int) -> Array:
        sampler, snapshot = self._sampler, self._snapshot
        if self._is_off_policy:  # Beside what they learn from a step, a few calls cost nothing.
            inputs = snapshot.normalizer.inputs(rollout, start, stop)
            outputs = self._through(self._actor, inputs, self._parameters, self._work)
            return sampler(outputs, rollout, start)
        if rollout is not self._bound_to:
            arrays = (
                rollout.table, rollout.observations.vector, rollout.actions,
                rollout.invalid_actions,
                snapshot.normalizer.env_config, rollout.spec.frame_stack, snapshot.version,
                self._parameters, self._actor.sizes, self._work, self._log_stds,
                sampler.parts, sampler.generators, sampler.env_actions,
            )  # fmt: skip
            self._bound_to, self._act = rollout, bound(_act, arrays, INT, INT)
        self._act(start, stop)
        return sampler.env_actions[: stop - start]

    def values(self, rollout: Rollout, start: int, stop: int) -> Array:
        def through(mlp: Mlp, inputs: Array) -> Array:
            parameters = mlp.new_parameters()
            for name, view in mlp.named(parameters).items():
                view[...] = self._snapshot.weights[name]
            return self._through(mlp, inputs, parameters, mlp.new_work())

        return heads.state_values(
            self._network,
            self._snapshot.normalizer.inputs(rollout, start, stop),
            [partial(through, mlp) for mlp in self._mlps],
            rollout.invalid_actions[start:stop],
        )

    def _through(self, mlp: Mlp, inputs: Array, parameters: Array, work: Array) -> Array:
        outputs = np.empty((len(inputs), mlp.sizes[-1]), np.float32)
        predict(parameters, mlp.sizes, work, inputs, outputs, self._is_off_policy)
        return outputs


@kernel
def _act(arrays: Bundle, start: int, stop: int) -> None:
    (
        table, vectors, actions, invalid_actions,
        env_config, stack, version,
        parameters, sizes, work, continuous,
        parts, generators, env_actions,
    ) = arrays.items  # fmt: skip
    if stop == start:
        return
    write_inputs(
        table, vectors, start, env_config, stack, layer_output(work, sizes, 0, stop - start)
    )
    outputs = forward(parameters, sizes, work, stop - start, False)
    log_std = parameters[len(parameters) - continuous :]
    sample(
        outputs,
        log_std,
        parts,
        generators,
        version,
        table,
        actions,
        invalid_actions,
        start,
        env_actions,
    )

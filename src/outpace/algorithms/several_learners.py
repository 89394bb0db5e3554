"""A learner for each of a run's policies. Each learns from its own agents' steps."""

from __future__ import annotations

from outpace.algorithms.base import Learner
from outpace.config.schema import Config
from outpace.data.normalize import Normalizer
from outpace.data.policy_rows import rows_of_policy
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.run.metrics import policy_column
from outpace.utils.jit import Array
from outpace_worker.envs.policies import columns_by_policy


class SeveralLearners:
    def __init__(self, config: Config, network: NetworkSpec, learners: dict[str, Learner]) -> None:
        self._config, self._network, self._learners = config, network, learners
        self._columns = columns_by_policy(network.spec)
        self._minibatches = {name: config.for_policy(name).minibatch for name in learners}
        self._normalizer = Normalizer.unknown(network.spec, enabled=False)
        self._new_steps: dict[str, int] = {}
        self._version = 0

    def observe(self, rollout: Rollout) -> None:
        self._new_steps = {}
        for columns in self._columns:
            name = columns.name
            own = rows_of_policy(rollout, columns, self._network.policies[name].rnn_size)
            if steps := len(own.steps()):
                self._learners[name].observe(own)
                self._new_steps[name] = steps

    def step(self, rate_scale: float) -> dict[str, float]:
        metrics = {"learning_rate": self._config.learning_rate * rate_scale}
        self._version += 1
        # They take turns to go first, since an off-policy learner may use up all the spare time.
        for name in list(self._new_steps)[:: -1 if self._version % 2 else 1]:
            share = min(1.0, self._new_steps[name] / self._minibatches[name])
            is_replayed = self._network.policies[name].is_off_policy
            own = self._learners[name].step(rate_scale * (1.0 if is_replayed else share))
            metrics |= {policy_column(name, key): value for key, value in own.items()}
        return metrics

    def snapshot(self) -> Snapshot:
        policies = {name: learner.snapshot() for name, learner in self._learners.items()}
        return Snapshot(self._version, {}, self._normalizer, policies=policies)

    def state(self) -> dict[str, Array]:
        return {
            f"{name}/{key}": array
            for name, learner in self._learners.items()
            for key, array in learner.state().items()
        }

    def restore(self, snapshot: Snapshot, state: dict[str, Array] | None) -> None:
        self._version = snapshot.version
        for name, learner in self._learners.items():
            keys = (key.rpartition("/") for key in state or ())
            own = {key: state[f"{name}/{key}"] for owner, _, key in keys if owner == name and state}
            learner.restore(snapshot.policies[name], own or None)

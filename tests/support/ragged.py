"""A pool whose env instances report in a random order."""

import numpy as np

from outpace.collect.pool import InlinePool

COPY, EPISODE, STEP, LAST_ACTION, PENDING = range(5)


class RaggedPool(InlinePool):
    """Finishes a random few of the actions in flight at each `recv`."""

    def __init__(self, envs):
        super().__init__(envs)
        self.in_flight, self.rng = {}, np.random.default_rng(0)

    def send(self, ids, actions):
        self.in_flight.update(zip(ids.tolist(), actions.copy(), strict=True))

    def recv(self, deadline, at_most):
        count = self.rng.integers(1, len(self.in_flight) + 1)
        ids = self.rng.permutation(list(self.in_flight))[:count]
        return self._envs.step(ids, np.array([self.in_flight.pop(i) for i in ids]))

"""Ask the user's expert for its action at each observation, beside the env."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Callable

import numpy as np

from outpace_worker import names
from outpace_worker.envs.actions import idle_action, random_rows, row_of
from outpace_worker.envs.compat import parameters_of
from outpace_worker.envs.policies import columns_by_slot
from outpace_worker.envs.slots import Slots
from outpace_worker.errors import EnvError, UsageError
from outpace_worker.spec import Spec

RANDOM = "random"
# A name for `Runner.call`, because calls are replayed after a restart.
STOP_ASKING = "outpace.stop_asking_the_expert"
_OPTIONAL = ("env", "agent", "mask")  # An expert gets these if it has parameters of these names.


def load_expert(code: Any) -> Any:
    if isinstance(code, str) and code != RANDOM:
        code = names.load(code, "expert")
    if not (callable(code) or code is None or (isinstance(code, str) and code == RANDOM)):
        raise UsageError(
            f"The expert is a {type(code).__name__}, which cannot be called. "
            "Give a function from an observation to an action."
        )
    return code


def takes_env(code: Any) -> bool:
    return "env" in parameters_of(code.__call__ if isinstance(code, type) else code)


def _owner_of(policy: Any) -> Any:
    return policy.__self__ if inspect.ismethod(policy) else policy


class Expert:
    """Writes the expert's actions into `slots.expert_action`.

    A class, or an object with a `reset` method, may have a state. So each trajectory gets its own.
    The same goes for such an object's method.
    """

    def __init__(self, code: Any, spec: Spec, slots: Slots, seed: int) -> None:
        self._code, self._slots, self._columns = code, slots, columns_by_slot(spec)
        slots.expert_action[:] = idle_action(spec)  # In the columns of other policies.
        self._rng = np.random.RandomState(seed)
        self._policies: dict[int, tuple[Callable[..., Any], list[str]]] = {}

    def ask(self, trajectory: int, obs: Any, is_first: bool, env: Any, agent: Any = None) -> None:
        """`is_first` says that the observation begins an episode. Its mask must be in place."""
        own = self._columns[trajectory % len(self._columns)]
        allowed = ~self._slots.current.invalid_actions[trajectory, own.choices]
        row = self._slots.expert_action[trajectory]
        if isinstance(self._code, str):
            row[own.actions] = self._random_action(own.spec, allowed)
            return
        offered = {"env": env, "agent": agent, "mask": allowed}
        try:
            policy, takes = self._policies.get(trajectory) or self._add(trajectory)
            if is_first and hasattr(_owner_of(policy), "reset"):
                _owner_of(policy).reset()
            keywords = {name: offered[name] for name in takes if name in offered}
            if not takes or takes[0] in offered:
                action = policy(**keywords, **dict.fromkeys(set(takes) - set(offered), obs))
            else:
                action = policy(obs, **keywords)
        except Exception as error:
            raise EnvError(f"the expert raised {type(error).__name__}: {error}") from error
        row[own.actions] = row_of(own.spec, action, "the expert's action")

    def _add(self, trajectory: int) -> tuple[Callable[..., Any], list[str]]:
        policy = self._code
        if isinstance(policy, type):
            policy = policy()
        elif hasattr(_owner_of(policy), "reset") and self._policies:
            policy = copy.deepcopy(policy)
        # The names of its parameters, in order. One that is not optional gets the observation.
        parameters = list(parameters_of(policy).values())
        others = [each for each in parameters if each.name not in _OPTIONAL]
        takes_obs = [each for each in others if each.default is each.empty or each is parameters[0]]
        takes = [each.name for each in parameters if each not in others or each in takes_obs[:1]]
        self._policies[trajectory] = policy, takes
        return self._policies[trajectory]

    def _random_action(self, spec: Spec, allowed: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        rng = self._rng
        row: np.ndarray[Any, Any] = random_rows(spec.actions, 1, rng)[0]
        branches = np.split(allowed * rng.uniform(1, 2, len(allowed)), np.cumsum(spec.branches))
        row[spec.continuous_size :] = [
            low + keys.argmax() for low, keys in zip(spec.branch_lows, branches)
        ]
        return row

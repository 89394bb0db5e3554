"""Turn whatever the user gave as ENV into a way to make env instances."""

from __future__ import annotations

import inspect
import math
from numbers import Real
from typing import Any

from outpace_worker import names, simulators
from outpace_worker.envs import atari
from outpace_worker.envs.compat import parameters_of, unwrapped
from outpace_worker.envs.pettingzoo import as_parallel_if_possible
from outpace_worker.envs.registry import creator_of, find_registration, make_registered
from outpace_worker.errors import UsageError, raise_env_error, suggest
from outpace_worker.simulators import habitat

_INDEX_NAMES = ("index", "rank")


def is_instance(env: Any) -> bool:
    return not inspect.isclass(env) and hasattr(env, "step")


def _is_env_class_in(member: Any, module: str) -> bool:
    return isinstance(member, type) and member.__module__ == module and hasattr(member, "step")


def _time_limit(argument: Any, registration: Any) -> int | None:
    """Interpret `max_episode_steps` as `gymnasium.make` does."""
    limit = registration.max_episode_steps if argument is None else argument
    if limit in (None, -1, math.inf):
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or limit < 1 or limit % 1:
        raise UsageError(
            f"The env's max_episode_steps is {limit!r}. Give a whole number from 1, "
            "-1 for no limit, or None for the limit that the id is registered with."
        )
    return int(float(limit))


class EnvSource:
    """Makes envs from a registered id, `file.py:Name`, a class, a function or an existing env."""

    def __init__(self, env: Any, args: dict[str, Any]) -> None:
        self.args = dict(args)
        self.registration: Any = None
        self.tick_limit: int | None = None  # The id's time limit, which Outpace applies itself.
        self._is_adapter = bool(simulators.split(env)[0])
        self._target = self._resolve(env) if isinstance(env, str) else env
        # Set if the `config` argument is a path, which is then read for each instance.
        self._habitat_overrides = None
        if habitat.is_rl_env(self._target) and isinstance(self.args.get("config"), str):
            self._habitat_overrides = self.args.pop("overrides", None) or ()
        self.is_atari = bool(self.registration) and atari.is_atari(self.registration, self.args)
        if self.is_atari and "frameskip" in self.args:
            raise UsageError("Outpace skips Atari's frames itself. Use --set action_repeat=N.")
        self.is_instance = is_instance(self._target)
        if self.is_instance:
            if self.args:
                raise UsageError("Env arguments need a class or a function, not a finished env.")
        elif callable(self._target):
            self._check_args()
        else:
            raise UsageError(
                f"{env!r:.80} is not an env. Give a Gymnasium id, file.py:Name, "
                "or a class or function that returns an env."
            )

    @property
    def index_names(self) -> list[str]:
        """The names of the parameters that receive the instance's index."""
        supplied = {*getattr(self._target, "keywords", ()), *self.args}
        parameters = () if self.is_instance else parameters_of(self._target)
        return [name for name in _INDEX_NAMES if name in parameters and name not in supplied]

    def make(self, index: int, repeat: int, image_size: tuple[int, int] | None) -> Any:
        """Make the instance with this index. Only Atari envs use `repeat`."""
        env = self._target if self.is_instance else self._call(index, repeat, image_size)
        if habitat.is_rl_env(type(unwrapped(env))):
            return habitat.from_env(env, index, user_closes=self.is_instance)
        return as_parallel_if_possible(env)

    def _call(self, index: int, repeat: int, image_size: tuple[int, int] | None) -> Any:
        args = {**dict.fromkeys(self.index_names, index), **self.args}
        if self._is_adapter and "image_size" in parameters_of(self._target):
            # The cameras then render no more pixels than the policy sees.
            args["image_size"] = image_size
        if self._habitat_overrides is not None:
            args["config"] = habitat.read_config(args["config"], self._habitat_overrides, index)
        try:
            if self.is_atari:
                size = image_size or atari.IMAGE_SIZE
                return atari.make_single(self.registration, args, repeat, size)
            if self.registration:
                return make_registered(self.registration, args)
            return self._target(**args)
        except Exception as error:
            if self._is_adapter and isinstance(error, UsageError):
                raise
            names.raise_if_package_missing(error, "The env")
            raise_env_error(error, "making it", index)

    def _resolve(self, name: str) -> Any:
        if self._is_adapter:
            return simulators.factory(*simulators.split(name))
        location, attribute = names.split(name)
        if names.is_file(attribute):
            members = vars(names.import_location(name))
            envs = [key for key, x in members.items() if _is_env_class_in(x, members["__name__"])]
            choices = " or ".join(f"{name}:{key}" for key in envs[:3] or ["Name"])
            raise UsageError(f"Say which class or function of the file to use: {choices}")
        in_module: list[str] = []
        if location:
            module = names.import_location(location)
            if hasattr(module, attribute):
                return getattr(module, attribute)
            in_module = [member for member in dir(module) if not member.startswith("_")]
        self.registration = find_registration(attribute, in_module)
        # An argument of `gymnasium.make`, not of the env.
        self.args.pop("disable_env_checker", None)
        self.tick_limit = _time_limit(self.args.pop("max_episode_steps", None), self.registration)
        return creator_of(self.registration.entry_point)

    def _check_args(self) -> None:
        parameters = parameters_of(self._target)
        if self._is_adapter:  # `image_size` is a setting, not an env argument.
            parameters = {name: each for name, each in parameters.items() if name != "image_size"}
        named = {
            name: parameter
            for name, parameter in parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in sorted(set(self.args) - set(named)):
                raise UsageError(
                    f"The env takes no argument {name!r}.{suggest(name, named)} "
                    f"It takes: {', '.join(named) or 'none'}."
                )
        supplied = {
            *self.args,
            *_INDEX_NAMES,
            *(self.registration.kwargs if self.registration else ()),
        }
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in supplied:
                raise UsageError(f"The env needs a value for {name!r}: --env-arg {name}=VALUE")

"""The user's callback, and the `Update` that it receives."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from outpace.config import stored
from outpace_worker.envs.compat import parameters_of
from outpace_worker.errors import OutpaceError, UsageError


class Update:
    """Passed to the callback after each update. `metrics` is that update's row of metrics.csv."""

    def __init__(self, metrics: dict[str, Any], call: Callable[..., list[Any]]) -> None:
        self.metrics = dict(metrics)
        self.steps: int = metrics["steps"]
        self._call = call
        self._stopped = False

    def stop(self) -> None:
        """Save and end the run when the callback returns."""
        self._stopped = True

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every env instance, through any wrappers, and return the results."""
        return self._call(method, *args, **kwargs)


class Callback:
    def __init__(self, callback: Any) -> None:
        """`callback` is a function, a callable object or its class, or the name of one of these."""
        loaded = stored.loaded(callback, "callback")
        self._function = _call_user_code(loaded) if inspect.isclass(loaded) else loaded
        if not callable(self._function) or not parameters_of(self._function):
            raise UsageError("The callback must be callable with one argument, the update.")

    def wants_to_stop(self, metrics: dict[str, Any], call: Callable[..., list[Any]]) -> bool:
        """Run the callback, and return whether it called `stop`."""
        update = Update(metrics, call)
        _call_user_code(self._function, update)
        return update._stopped


def _call_user_code(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except OutpaceError:
        raise
    except Exception as error:
        raise OutpaceError(f"The callback raised {type(error).__name__}: {error}") from error

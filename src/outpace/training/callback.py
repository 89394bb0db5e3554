"""The user's callbacks, and the `Update` that they receive."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outpace.config import stored
from outpace.evaluation.episodes import Evaluation
from outpace.run.saved_rows import LOGGED_NAME
from outpace_worker.envs.compat import is_number, parameters_of
from outpace_worker.errors import OutpaceError, UsageError

_MAX_LOGGED_NAMES = 256
_OWN_PREFIXES = ("info/", "eval/", "policies/", "lesson/")

Call = Callable[..., list[Any]]


class Update:
    """Passed to each callback after an update. `metrics` is that update's row of metrics.csv."""

    def __init__(self, metrics: dict[str, Any], folder: Path, call: Call) -> None:
        self.metrics = dict(metrics)
        self.steps: int = metrics["steps"]
        self.folder = folder
        self._row, self._call = metrics, call
        self._logged: dict[str, float] = {}
        self._stopped = False

    def stop(self) -> None:
        """Save and end the run when the callbacks have returned."""
        self._stopped = True

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every env instance, through any wrappers, and return the results."""
        return self._call(method, *args, **kwargs)

    def log(self, name: str, value: float | None) -> None:
        """Add a number to this update's row of metrics.csv, and to TensorBoard. None is skipped."""
        if not (isinstance(name, str) and re.fullmatch(LOGGED_NAME, name)):
            raise UsageError(
                f"update.log cannot take the name {name!r:.80}. Begin with a letter, and use at "
                "most 100 letters, digits, spaces and _ . / -"
            )
        if name in self._row or name == "rating" or name.startswith(_OWN_PREFIXES):
            raise UsageError(f"Outpace logs {name!r} itself. Give update.log another name.")
        if value is None:
            return
        if not is_number(value):
            raise UsageError(f"update.log takes one number for {name}, not {value!r:.80}.")
        number = value.item() if hasattr(value, "item") else value
        self.metrics[name] = self._logged[name] = float(number)


class Callbacks:
    def __init__(self, setting: Any) -> None:
        """Each is a function, a callable object or its class, or the name of one of these."""
        loaded = (stored.loaded(each, "callback") for each in stored.each_of(setting))
        self._all = [_call_user_code(each) if inspect.isclass(each) else each for each in loaded]
        self._logged_names: set[str] = set()
        self._on_update = [c for c in self._all if callable(c) or not hasattr(c, "on_evaluation")]
        if not all(callable(each) and parameters_of(each) for each in self._on_update):
            raise UsageError("The callback must be callable with one argument, the update.")

    def run(self, row: dict[str, Any], folder: Path, call: Call) -> bool:
        """Run the callbacks, add what they log to `row`, and return whether one called `stop`."""
        update = Update(row, folder, call)
        for callback in self._on_update:
            _call_user_code(callback, update)
        self._logged_names.update(update._logged)
        if len(self._logged_names) > _MAX_LOGGED_NAMES:
            raise UsageError(
                f"update.log was given over {_MAX_LOGGED_NAMES} names, and each is a column. "
                "Use the same names in every update."
            )
        row |= update._logged
        return update._stopped

    def on_evaluation(self, steps: int, evaluation: Evaluation) -> None:
        for callback in self._all:
            if hasattr(callback, "on_evaluation"):
                _call_user_code(callback.on_evaluation, steps, evaluation)


def _call_user_code(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except OutpaceError:
        raise
    except Exception as error:
        raise OutpaceError(f"The callback raised {type(error).__name__}: {error}") from error

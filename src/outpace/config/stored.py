"""A run's `config.yaml`. Code is stored by name, where it has a name that finds it again."""

from __future__ import annotations

import json
import sys
import sysconfig
from pathlib import Path
from typing import Any

from outpace.config import files, simulators
from outpace.config.schema import FORMAT, Config, applies, parse
from outpace_worker import names
from outpace_worker.errors import UsageError

CODE_KEYS = ("env", "encoder", "callback")
UNNAMED = "<given from Python>"
_SHAPING = (
    *("algo", "hidden", "recurrent", "memory_size", "normalize"),
    *("frame_stack", "image_size", "action_repeat", "action_delay"),
)


def read(path: Path) -> dict[str, Any]:
    return parse(files.read(path), f" in {path}")


def text(config: Config) -> str:
    return text_of(_used(config))


def text_of(settings: dict[str, Any]) -> str:
    data: dict[str, Any] = {"format": FORMAT} | settings
    data |= {key: name_of(data[key]) for key in CODE_KEYS if key in data}
    data |= {key: list(value) for key, value in data.items() if isinstance(value, tuple)}
    data |= {"env_args": _storable(data["env_args"])} if "env_args" in data else {}
    return files.dump(data)


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Of two configs as their files hold them, for JSON. An env argument is `env_args.NAME`."""
    old, new = _flat(before), _flat(after)
    return {
        key: {"from": old.get(key), "to": new.get(key)}
        for key in old | new
        if repr(old.get(key)) != repr(new.get(key))  # 1 is not True.
    }


def model_config(config: Config) -> dict[str, Any]:
    """The settings that a policy's weights only make sense with."""
    kept = {key: value for key, value in _used(config).items() if key in _SHAPING}
    return kept | {"encoder": name_of(config.encoder)}


def agrees(key: str, value: Any, saved: dict[str, Any]) -> bool:
    """Whether a setting is what the run stored, as far as a file can tell."""
    if key in CODE_KEYS:
        # Not the folder: a cluster may give each attempt its own copy of the code.
        ours, theirs = (Path(name or "").name for name in (name_of(value), saved.get(key)))
        return ours == theirs or UNNAMED in (ours, theirs)
    if not applies(key, saved["algo"]):
        return not value
    return bool((_storable(value) if key == "env_args" else value) == saved.get(key))


def require_code(settings: dict[str, Any], keys: tuple[str, ...] = CODE_KEYS) -> None:
    for name, value in settings.get("env_args", {}).items() if "env" in keys else ():
        if isinstance(value, str) and value == UNNAMED:
            raise UsageError(
                f"This run's env argument {name!r} was a Python object that no file can hold. "
                f"Pass it again as env_arg={{{name!r}: ...}} from Python."
            )
    for key in keys:
        if isinstance(settings.get(key), str) and settings[key] == UNNAMED:
            raise UsageError(
                f"This run's {key} was a Python object that no file can name. Pass it again as "
                f"{key}=... from Python, or name it as file.py:Name in the run's config.yaml."
            )


def name_of(code: Any) -> str | None:
    if code is None or isinstance(code, str):
        return code and (simulators.absolute(code) or names.absolute(code))
    module = sys.modules.get(getattr(code, "__module__", ""))
    attribute = getattr(code, "__qualname__", "")
    # Importing a script by name would run it again, training and all.
    if module is None or module.__name__ == "__main__" or vars(module).get(attribute) is not code:
        return UNNAMED
    file = getattr(module, "__file__", None)
    if not file:
        return UNNAMED
    is_installed = Path(file).is_relative_to(sysconfig.get_path("purelib"))
    return f"{module.__name__ if is_installed or not names.is_file(file) else file}:{attribute}"


def with_absolute_names(given: dict[str, Any]) -> dict[str, Any]:
    """Code that was given by name can then be found from any directory."""
    named = [key for key in CODE_KEYS if isinstance(given.get(key), str)]
    return given | {key: name_of(given[key]) for key in named}


def loaded(code: Any, role: str) -> Any:
    """The thing itself, whether it was given as such or by its name."""
    return names.load(code, role) if isinstance(code, str) else code


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in config.items() if key != "env_args"}
    for name, value in (config.get("env_args") or {}).items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            value = files.dump({name: value})
        flat[f"env_args.{name}"] = value
    return flat


def _used(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.all_values().items() if applies(key, config.algo)}


def _storable(args: dict[str, Any]) -> dict[str, Any]:
    return {name: value if files.can_dump(value) else UNNAMED for name, value in args.items()}

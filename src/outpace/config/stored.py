"""Read, write and compare a run's `config.yaml`. Code is stored by its importable name."""

from __future__ import annotations

import json
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from outpace.config import files, simulators
from outpace.config.schema import FORMAT, MAX_MINIBATCH, Config, Settings, applies, parse
from outpace_worker import names
from outpace_worker.errors import UsageError

CODE_KEYS = ("env", "encoder", "callback", "expert")
UNNAMED = "<given from Python>"  # Stored in place of an object that has no importable name.
MODEL_KEYS = (
    *("algo", "hidden", "cnn", "recurrent", "memory_size", "normalize"),
    *("frame_stack", "image_size", "action_repeat", "action_delay", "critic_only"),
    *("entity_keys", "goal_keys", "policies", "teams"),
)
# Format 1 had no entity encoder, goal encoder or teams, and its runs go on without them.
PLAIN_INPUTS: dict[str, Any] = {"entity_keys": (), "goal_keys": (), "teams": {}}
_IN_FORMAT_1: dict[str, Any] = {
    "algo": "ppo", "stall_recovery": False, "target_kl": None, "kept_rollouts": 1,
    "input_decay": 0.0, "initial_std": Settings.initial_std, "cnn": "nature", "image_shift": 0,
    "actor_update_ratio": None, "self_play": False, **PLAIN_INPUTS,
}  # fmt: skip


def read(path: Path) -> dict[str, Any]:
    data = files.read(path)
    if data.get("format") != 1:
        return parse(data, f" in {path}")
    settings = parse(_from_format_1(data), f" in {path}")
    algo = (_IN_FORMAT_1 | settings)["algo"]
    return {key: value for key, value in _IN_FORMAT_1.items() if applies(key, algo)} | settings


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    env_args, minibatch = data.get("env_args"), data.get("minibatch")
    is_an_id = re.search(r"-v\d+$", str(data.get("env")))
    if is_an_id and isinstance(env_args, dict) and env_args.get("max_episode_steps", 0) is None:
        # It meant no limit, and now means the limit that the id is registered with.
        data = data | {"env_args": env_args | {"max_episode_steps": -1}}
    if isinstance(minibatch, int):  # There was no upper limit.
        data = data | {"minibatch": min(minibatch, MAX_MINIBATCH)}
    return data


def text(config: Config) -> str:
    """Return the contents of config.yaml, with every setting that the algorithm uses."""
    return text_of(_used_settings(config))


def text_of(settings: dict[str, Any]) -> str:
    data: dict[str, Any] = {"format": FORMAT} | settings
    data |= {key: _names_of(data[key]) for key in CODE_KEYS if key in data}
    data = _with_lists(data)
    if data.get("policy_settings"):
        data["policy_settings"] = {k: _with_lists(x) for k, x in data["policy_settings"].items()}
    if "env_args" in data:
        data["env_args"] = _storable(data["env_args"])
    return files.dump(data)


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the differences between two stored configs, in a form that JSON can hold."""
    old, new = flat(before), flat(after)
    return {
        key: {"from": old.get(key), "to": new.get(key)}
        for key in old | new
        if repr(old.get(key)) != repr(new.get(key))  # With ==, 1 would equal True.
    }


def model_config(config: Config) -> dict[str, Any]:
    """Return the settings that are needed to rebuild the network and its inputs."""
    kept = {key: value for key, value in _used_settings(config).items() if key in MODEL_KEYS}
    if config.policy_settings:
        kept["policy_settings"] = {
            name: {key: value for key, value in own.items() if key in MODEL_KEYS}
            for name, own in config.policy_settings.items()
        }
    return kept | {"encoder": name_of(config.encoder)}


def agrees(key: str, value: Any, saved: dict[str, Any]) -> bool:
    """Return whether a setting matches the stored one. Unnamed code matches anything."""
    if key in CODE_KEYS:
        # Ignore the folder, since a cluster may copy the code to a new one for each attempt.
        new, old = (
            [Path(name_of(each) or "").name for each in each_of(x)] for x in (value, saved.get(key))
        )
        return new == old or UNNAMED in new + old
    if key == "policy_settings":  # The stored ones have their defaults filled in.
        policies = saved.get(key) or {}
        return all(own.items() <= policies.get(n, {}).items() for n, own in (value or {}).items())
    if not applies(key, saved["algo"]):
        return not value
    return bool((_storable(value) if key == "env_args" else value) == saved.get(key))


def require_code(settings: dict[str, Any], keys: tuple[str, ...] = CODE_KEYS) -> None:
    """Raise an error if an object that could not be stored has not been passed again."""
    env_args = settings.get("env_args", {}) if "env" in keys else {}
    for name, value in env_args.items():
        if isinstance(value, str) and value == UNNAMED:
            raise UsageError(
                f"This run's env argument {name!r} was a Python object that no file can hold. "
                f"Pass it again as env_arg={{{name!r}: ...}} from Python."
            )
    for key in keys:
        if any(isinstance(each, str) and each == UNNAMED for each in each_of(settings.get(key))):
            raise UsageError(
                f"This run's {key} was a Python object that no file can name. Pass it again as "
                f"{key}=... from Python, or name it as file.py:Name in the run's config.yaml."
            )


def name_of(code: Any) -> str | None:
    """Return a name that finds this code from any directory, or `UNNAMED`."""
    if code is None or isinstance(code, str):
        return code and (simulators.absolute(code) or names.absolute(code))
    module = sys.modules.get(getattr(code, "__module__", ""))
    attribute = getattr(code, "__qualname__", "")
    # Importing a script by name would run it again, and so start training again.
    if module is None or module.__name__ == "__main__" or vars(module).get(attribute) is not code:
        return UNNAMED
    file = getattr(module, "__file__", None)
    if not file:
        return UNNAMED
    is_installed = Path(file).is_relative_to(sysconfig.get_path("purelib"))
    return f"{module.__name__ if is_installed or not names.is_file(file) else file}:{attribute}"


def with_absolute_names(settings: dict[str, Any]) -> dict[str, Any]:
    """Make the names of code absolute, so that they work from any directory."""

    def absolute(code: Any) -> Any:
        if type(code) is tuple:
            return tuple(map(absolute, code))
        return name_of(code) if isinstance(code, str) else code

    return settings | {key: absolute(settings[key]) for key in CODE_KEYS if key in settings}


def each_of(code: Any) -> tuple[Any, ...]:
    """There may be several callbacks."""
    return tuple(code) if type(code) in (tuple, list) else (code,)


def loaded(code: Any, role: str) -> Any:
    """Import code that is given by name. Return any other object unchanged."""
    return names.load(code, role) if isinstance(code, str) else code


def _names_of(code: Any) -> Any:
    return list(map(name_of, code)) if type(code) is tuple else name_of(code)


def _with_lists(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: list(x) if isinstance(x, tuple) else x for key, x in settings.items()}


def flat(config: dict[str, Any]) -> dict[str, Any]:
    """Give each env argument its own key, `env_args.NAME`."""
    result = {key: value for key, value in config.items() if key != "env_args"}
    for name, value in (config.get("env_args") or {}).items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            value = files.dump({name: value})
        result[f"env_args.{name}"] = value
    return result


def _used_settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.all_values().items() if applies(key, config.algo)}


def _storable(args: dict[str, Any]) -> dict[str, Any]:
    return {name: value if files.can_dump(value) else UNNAMED for name, value in args.items()}

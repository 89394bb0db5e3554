"""Translate an ML-Agents trainer file into settings. Both the 2019 and the current format work."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from outpace.config.algorithms import AUTO
from outpace.config.schema import applies
from outpace_worker.errors import UsageError

# From the last part of an ML-Agents key, which both formats share, to the setting.
_SAME_MEANING = {
    "batch_size": "minibatch",
    "beta": "entropy",
    "epsilon": "clip",
    "lambd": "gae_lambda",
    "num_epoch": "epochs",
    "learning_rate": "learning_rate",
    "learning_rate_schedule": "lr_schedule",
    "buffer_init_steps": "learning_starts",
    "tau": "target_rate",
    "normalize": "normalize",
    "max_steps": "steps",
    "keep_checkpoints": "keep_checkpoints",
    "checkpoint_interval": "checkpoint_every",
    "gamma": "gamma",
}
_AS_IN_ML_AGENTS: dict[str, Any] = {"gamma": 0.99, "kept_rollouts": 1, "input_decay": 0.0}
_OWN_SECTIONS = ("", "hyperparameters", "network_settings", "network_settings.memory")
_EXTRINSIC, _MEMORY = "reward_signals.extrinsic", "network_settings.memory."
# Values that ask for what Outpace does anyway, and so need no warning.
_ALREADY_TRUE = {
    "strength": (1,),
    "vis_encode_type": ("simple", "nature_cnn"),  # Both are small CNNs, like the built-in one.
    "goal_conditioning_type": ("hyper", "none"),  # "hyper" is ML-Agents' default.
    "beta_schedule": ("constant",),
    "epsilon_schedule": ("constant",),
    "shared_critic": (False,),
    "deterministic": (False,),
    "resume": (False,),
    "inference": (False,),
    "load_model": (False,),
}
# Keys that do not affect learning. Warning about them would hide the keys that do.
_HARMLESS = {
    "summary_freq", "summary_path", "model_path", "threaded", "even_checkpoints",
    "save_replay_buffer", "reward_signal_steps_per_update", "reward_signal_num_update",
    "base_port", "max_lifetime_restarts", "restarts_rate_limit_n", "restarts_rate_limit_period_s",
    "run_id", "results_dir", "force", "train_model", "debug", "no_graphics_monitor",
}  # fmt: skip
_FINAL_VALUES = {"beta": "1e-5", "epsilon": "0.1"}  # Where ML-Agents' linear schedules end.
_MIN_WEIGHT_CUT = 0.1  # A time_horizon matters if it cuts off more of GAE's weight than this.
_ENGINE = ("width", "height", "quality_level", "target_frame_rate", "capture_frame_rate")
_ENV_ARGS = {
    "env_settings.env_args": "args",
    "env_settings.num_areas": "areas",
    "env_settings.timeout_wait": "timeout",
    "engine_settings.time_scale": "time_scale",
}
_SETTINGS = {"env_settings.num_envs": "envs", "torch_settings.device": "device"}
_CURRENT_KEYS = {"behaviors", "default_settings", "env_settings", "environment_parameters"}
_OLD_KEYS = {"trainer", "max_steps", "batch_size", "buffer_size", "hidden_units", "time_horizon"}


class Translation(NamedTuple):
    settings: dict[str, Any]
    ignored: list[str]  # The file's keys that have no effect, or a different one.


def is_trainer_file(data: Mapping[str, Any]) -> bool:
    sections = (x for key, x in data.items() if isinstance(x, Mapping) and key != "env_args")
    return is_current_format(data) or any(_OLD_KEYS & x.keys() for x in sections)


def is_current_format(data: Mapping[str, Any]) -> bool:
    return bool(_CURRENT_KEYS & data.keys())


def has_a_default(data: Mapping[str, Any]) -> bool:
    return bool(data.get("default_settings" if is_current_format(data) else "default"))


def env_of(data: Mapping[str, Any]) -> str | None:
    path = _section(data, "env_settings").get("env_path")
    return f"unity:{path}" if path else None


def translate(
    data: Mapping[str, Any],
    algo: str | None,
    is_unity: bool,
    which_behavior: Callable[[list[str]], str],
) -> Translation:
    """`algo` overrides the file's. `which_behavior` picks one of the behaviours in the file."""
    if is_current_format(data):
        sections, shared = _section(data, "behaviors"), "default_settings"
        rest = {key: value for key, value in data.items() if key not in ("behaviors", shared)}
    else:
        sections = {key: x for key, x in data.items() if isinstance(x, Mapping) or x is None}
        shared, rest = "default", {key: x for key, x in data.items() if key not in sections}
    names = [str(name) for name in sections if name != shared]
    behavior = which_behavior(names).partition("?")[0] if names else ""
    if behavior not in names and names and shared not in data:
        raise UsageError(
            f"The trainer file has no settings for the behaviour {behavior!r}, only for "
            f"{', '.join(names)}. Rename one, or add `{shared}:`."
        )
    own = _section({str(name): x for name, x in sections.items()}, behavior)
    inherited = dict(_flat(_section(data, shared)))
    if _section(own, "network_settings").get("memory", True) is None:
        inherited = {key: x for key, x in inherited.items() if not key.startswith(_MEMORY)}
    trainer = _translate_trainer(inherited | dict(_flat(own)), algo)
    env = _translate_env(rest, is_unity)
    return Translation(trainer.settings | env.settings, trainer.ignored + env.ignored)


def _translate_trainer(flat: dict[str, Any], algo: str | None) -> Translation:
    trainer = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if section in (*_OWN_SECTIONS, _EXTRINSIC):
            trainer[name] = value
    kind = trainer.get("trainer_type", trainer.get("trainer", "ppo"))
    if algo is None or algo == AUTO:
        algo = "sac" if kind == "sac" else "ppo"
    settings = {"algo": algo} | {k: v for k, v in _AS_IN_ML_AGENTS.items() if applies(k, algo)}
    honoured = {"trainer", "trainer_type"} if kind == algo else set()

    def put(key: str, value: Any, *names: str) -> None:
        if applies(key, algo) and any(name in trainer for name in names):
            settings[key] = value
            honoured.update(names)

    for name, key in _SAME_MEANING.items():
        put(key, trainer.get(name), name)
    has_replay = applies("replay_size", algo)
    if (kind == "sac") == has_replay:
        buffer = "replay_size" if has_replay else "rollout_steps"
        put(buffer, trainer.get("buffer_size"), "buffer_size")
    widths = [trainer.get("hidden_units", 128)] * int(_positive(trainer, "num_layers", 2, least=0))
    put("hidden", widths, "hidden_units", "num_layers")
    steps = _positive(trainer, "steps_per_update", 1) * _positive(trainer, "train_interval", 1)
    ratio = _positive(trainer, "num_update", 1) / steps
    put("update_ratio", ratio, "steps_per_update", "train_interval", "num_update")
    memory = ("use_recurrent", "memory_size", "sequence_length")
    if trainer.get("use_recurrent") or any(key.startswith(_MEMORY) for key in flat):
        trainer["use_recurrent"] = True
        put("recurrent", True, "use_recurrent")
        # ML-Agents counts both halves of an LSTM's state.
        put("memory_size", max(1, int(_positive(trainer, "memory_size", 128)) // 2), "memory_size")
        put("memory_steps", trainer.get("sequence_length"), "sequence_length")
    else:
        honoured.update(memory)
    if kind == "sac" or not _horizon_matters(trainer):
        honoured.add("time_horizon")
    differences = {} if kind == "sac" else _differences(trainer)
    ignored = []
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if name in honoured and section in (*_OWN_SECTIONS, _EXTRINSIC):
            ignored += [f"{key} ({differences[name]})"] if name in differences else []
        # The extrinsic reward has no network, though a saved file gives it settings for one.
        elif not (_is_harmless(name, value) or section.startswith(f"{_EXTRINSIC}.")):
            ignored.append(key)
    return Translation(settings, ignored)


def _differences(trainer: Mapping[str, Any]) -> dict[str, str]:
    """For keys whose value is taken, but which ML-Agents' PPO uses in another way."""
    notes: dict[str, list[str]] = {"beta": [], "epsilon": []}
    for name, last in _FINAL_VALUES.items():
        # With no schedule of its own, each follows the learning rate's, which is linear by default.
        follows_the_rate = f"{name}_schedule" not in trainer
        if follows_the_rate and trainer.get("learning_rate_schedule", "linear") == "linear":
            notes[name].append(f"stays constant and does not fall to {last} with the rate")
    notes["epsilon"].append("clips the whole action's ratio and not each dimension's")
    return {name: "; ".join(lines) for name, lines in notes.items() if lines}


def _horizon_matters(trainer: Mapping[str, Any]) -> bool:
    decay = _positive(trainer, "gamma", 0.99, least=0) * _positive(trainer, "lambd", 0.95, least=0)
    return bool(min(decay, 1) ** _positive(trainer, "time_horizon", 64) > _MIN_WEIGHT_CUT)


def _is_harmless(name: str, value: Any) -> bool:
    return name in _HARMLESS or value in _ALREADY_TRUE.get(name, ())


def _translate_env(data: Mapping[str, Any], is_unity: bool) -> Translation:
    settings: dict[str, Any] = {}
    args: dict[str, Any] = {}
    ignored = []
    for key, value in _flat({k: v for k, v in data.items() if k != "environment_parameters"}):
        name = key.removeprefix("engine_settings.")
        if key in _SETTINGS:
            settings[_SETTINGS[key]] = value
        elif key == "env_settings.seed":
            settings |= {} if value == -1 else {"seed": value}
        elif is_unity and key in _ENV_ARGS:
            args[_ENV_ARGS[key]] = value
        elif is_unity and name in _ENGINE:
            args.setdefault("engine", {})[name] = value
        elif is_unity and name == "no_graphics":
            args["graphics"] = not value
        elif key != "env_settings.env_path" and not _is_harmless(key.rpartition(".")[2], value):
            ignored.append(key)
    for name, value in _section(data, "environment_parameters").items():
        lessons = value.get("curriculum") if isinstance(value, Mapping) else None
        if not is_unity:
            ignored.append(f"environment_parameters.{name}")
            continue
        if isinstance(lessons, list) and lessons and isinstance(lessons[0], Mapping):
            value = lessons[0].get("value")
            if len(lessons) > 1:
                ignored.append(
                    f"environment_parameters.{name}.curriculum (beyond its first lesson)"
                )
        args.setdefault("parameters", {})[name] = value
    return Translation(settings | ({"env_args": args} if args else {}), ignored)


def _flat(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten to dotted keys. Nulls are skipped, because a file that ML-Agents saved has many."""
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _section(data: Mapping[str, Any], key: str) -> Mapping[Any, Any]:
    section = data.get(key) or {}
    if not isinstance(section, Mapping):
        raise UsageError(f"{key} in the trainer file must hold indented lines of `key: value`.")
    return section


def _positive(trainer: Mapping[str, Any], name: str, default: float, least: float = 1e-9) -> float:
    value = trainer.get(name, default)
    with contextlib.suppress(TypeError, ValueError):
        if least <= float(value) < 1e9:
            return float(value)
    raise UsageError(f"{name} in the trainer file must be a positive number, not {value!r}.")

"""Translate one behaviour's section of an ML-Agents trainer file into settings."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from outpace.config.algorithms import AUTO, CURIOSITY
from outpace.config.schema import applies
from outpace_worker.errors import UsageError

MEMORY = "network_settings.memory."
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
_SELF_PLAY = {"window": "opponents", "save_steps": "opponent_every"}
_AS_IN_ML_AGENTS: dict[str, Any] = {"gamma": 0.99, "kept_rollouts": 1, "input_decay": 0.0}
_EXTRINSIC = "reward_signals.extrinsic"
_OWN_SECTIONS = ("", "hyperparameters", "network_settings", "network_settings.memory", _EXTRINSIC)
# Values that ask for what Outpace does anyway, and so need no warning.
_ALREADY_TRUE = {
    "strength": (1,),
    "vis_encode_type": ("simple", "nature_cnn"),  # Both are small CNNs, like the built-in one.
    "goal_conditioning_type": ("hyper",),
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
# Where ML-Agents' linear schedules end.
_FINAL_VALUES = {"beta": ("final_entropy", 1e-5), "epsilon": ("final_clip", 0.1)}
_MIN_WEIGHT_CUT = 0.1  # A time_horizon matters if it cuts off more of GAE's weight than this.


class Translation(NamedTuple):
    settings: dict[str, Any]
    ignored: list[str]  # The file's keys that have no effect.
    mapped: list[str]  # A line for each feature whose job is done in another way.


def translate_behavior(flat: dict[str, Any], algo: str | None) -> Translation:
    """`flat` has dotted keys. `algo` overrides the file's."""
    behavior = _Behavior(flat, algo)
    behavior.take_hyperparameters()
    behavior.take_schedules()
    behavior.take_network()
    behavior.take_reward_signals()
    behavior.take_self_play()
    return Translation(behavior.settings, behavior.ignored(), behavior.mapped)


def is_harmless(name: str, value: Any) -> bool:
    return name in _HARMLESS or value in _ALREADY_TRUE.get(name, ())


class _Behavior:
    def __init__(self, flat: dict[str, Any], algo: str | None) -> None:
        self._flat = flat
        parts = ((*key.rpartition("."), value) for key, value in flat.items())
        self._own = {name: value for section, _, name, value in parts if section in _OWN_SECTIONS}
        self._kind = self._own.get("trainer_type", self._own.get("trainer", "ppo"))
        self._is_sac = self._kind == "sac"
        nearest = "sac" if self._is_sac else "ppo"
        self._algo = nearest if algo in (None, AUTO) else str(algo)
        self.settings = {k: v for k, v in _AS_IN_ML_AGENTS.items() if applies(k, self._algo)}
        self.settings["algo"] = self._algo
        self.mapped: list[str] = []
        self._taken = {"trainer", "trainer_type"} if self._kind == self._algo else set()
        self._taken_sections = [f"{_EXTRINSIC}.network_settings"]  # Only a saved file has these.
        if self._kind == "poca":
            self._map(
                "trainer_type",
                "poca: a critic that sees the group, which pays an agent that has left",
            )

    def ignored(self) -> list[str]:
        def is_taken(key: str) -> bool:
            section, _, name = key.rpartition(".")
            is_in_section = any(f"{key}.".startswith(f"{each}.") for each in self._taken_sections)
            return is_in_section or (name in self._taken and section in _OWN_SECTIONS)

        left = ((key, value) for key, value in self._flat.items() if not is_taken(key))
        return [key for key, value in left if not is_harmless(key.rpartition(".")[2], value)]

    def take_hyperparameters(self) -> None:
        own, has_replay = self._own, applies("replay_size", self._algo)
        for name, key in _SAME_MEANING.items():
            self._put(key, own.get(name), name)
        if self._is_sac == has_replay:
            buffer = "replay_size" if has_replay else "rollout_steps"
            self._put(buffer, own.get("buffer_size"), "buffer_size")
        steps = self._positive("steps_per_update", 1) * self._positive("train_interval", 1)
        ratio = self._positive("num_update", 1) / steps
        self._put("update_ratio", ratio, "steps_per_update", "train_interval", "num_update")
        if "clip" in self.settings:
            self._map("epsilon", "epsilon: it clips the whole action's ratio, not each dimension's")
        if has_replay and "init_entcoef" in own:
            self._map("init_entcoef", "init_entcoef: SAC's temperature is set by itself")
        decay = self._positive("gamma", 0.99, least=0) * self._positive("lambd", 0.95, least=0)
        matters = min(decay, 1) ** self._positive("time_horizon", 64) > _MIN_WEIGHT_CUT
        self._taken.add("time_horizon")
        if matters and not self._is_sac and "time_horizon" in own:
            self._map("time_horizon", "time_horizon: advantages look ahead to the rollout's end")

    def take_schedules(self) -> None:
        """With no schedule of its own, each follows the learning rate's, which is linear."""
        of_the_rate = self._own.get("learning_rate_schedule", "linear")
        for name, (key, last) in _FINAL_VALUES.items():
            schedule = self._own.get(f"{name}_schedule", of_the_rate)
            if schedule == of_the_rate == "linear" and not self._is_sac:
                self._put(key, last, name, f"{name}_schedule")
            elif schedule == "constant":
                self._taken.add(f"{name}_schedule")

    def take_network(self) -> None:
        own = self._own
        widths = [own.get("hidden_units", 128)] * int(self._positive("num_layers", 2, least=0))
        self._put("hidden", widths, "hidden_units", "num_layers")
        if own.get("use_recurrent") or any(key.startswith(MEMORY) for key in self._flat):
            own["use_recurrent"] = True
            self._put("recurrent", True, "use_recurrent")
            # ML-Agents counts both halves of an LSTM's state.
            width = max(1, int(self._positive("memory_size", 128)) // 2)
            self._put("memory_size", width, "memory_size")
            self._put("memory_steps", own.get("sequence_length"), "sequence_length")
        else:
            self._taken |= {"use_recurrent", "memory_size", "sequence_length"}
        if (encoder := own.get("vis_encode_type")) in ("resnet", "match3", "fully_connected"):
            self.settings["cnn"] = "large" if encoder == "resnet" else "small"
            self._map("vis_encode_type", f"{encoder}: the {self.settings['cnn']} CNN")
        if own.get("goal_conditioning_type") == "none":
            self._put("goal_keys", [], "goal_conditioning_type")

    def take_reward_signals(self) -> None:
        if self._own.get("strength", 1) != 1 and self._positive("strength", 1, least=0):
            self._map("strength", "extrinsic strength: returns are scaled by themselves")
        for name in ("curiosity", "rnd"):
            if self._take_section(f"reward_signals.{name}"):
                self.settings["curiosity"] = CURIOSITY  # `strength` is in ML-Agents' own units.
                self.mapped.append(f"{name}: a bonus for new observations, curiosity={CURIOSITY}")
        for section in ("reward_signals.gail", "behavioral_cloning", "pretraining"):
            path = self._flat.get(f"{section}.demo_path")
            if path and self._take_section(section):
                self.settings["demos"] = sorted({*self.settings.get("demos", ()), path})
                self.mapped.append(
                    f"{section.rpartition('.')[2]}: the policy clones the demonstrations, and "
                    "then learns from the scene's rewards"
                )

    def take_self_play(self) -> None:
        self.settings["self_play"] = self._take_section("self_play")
        if not self.settings["self_play"]:
            return
        for name, key in _SELF_PLAY.items():
            if (value := self._flat.get(f"self_play.{name}")) is not None:
                self.settings[key] = value
        latest = _positive(self._flat, "self_play.play_against_latest_model_ratio", 0.5, least=0)
        self.settings["opponent_share"] = 1 - latest
        self.mapped.append(
            "self_play: both teams learn at once, an opponent is drawn after each update, "
            "and max_steps counts its steps too"
        )

    def _put(self, key: str, value: Any, *names: str) -> None:
        if applies(key, self._algo) and any(name in self._own for name in names):
            self.settings[key] = value
            self._taken.update(names)

    def _map(self, name: str, line: str) -> None:
        self._taken.add(name)
        self.mapped.append(line)

    def _take_section(self, section: str) -> bool:
        """Return whether the file has it. A strength of zero switches it off."""
        self._taken_sections.append(section)
        is_there = any(f"{key}.".startswith(f"{section}.") for key in self._flat)
        return is_there and self._flat.get(f"{section}.strength") != 0

    def _positive(self, name: str, default: float, least: float = 1e-9) -> float:
        return _positive(self._own, name, default, least)


def _positive(section: Mapping[str, Any], name: str, default: float, least: float) -> float:
    value = section.get(name, default)
    with contextlib.suppress(TypeError, ValueError):
        if least <= float(value) < 1e9:
            return float(value)
    raise UsageError(f"{name} in the trainer file must be a positive number, not {value!r}.")

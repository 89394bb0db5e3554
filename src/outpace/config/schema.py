"""Every setting: its name, its parser, its default and its meaning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple

from outpace.config import values
from outpace.config.values import Parse, count, flag, number, one_of
from outpace_worker.errors import UsageError, suggest

FORMAT = 1
# What other libraries call our settings, since no spelling check would find these.
_KNOWN_ELSEWHERE = {
    "learning_rate": ("lr",),
    "rollout_steps": ("n_steps", "num_steps", "buffer_size", "train_batch_size"),
    "minibatch": ("batch_size", "minibatch_size"),
    "entropy": ("ent_coef", "entropy_coeff", "beta"),
    "value_weight": ("vf_coef",),
    "hidden": ("net_arch", "hidden_units", "fcnet_hiddens"),
    "steps": ("total_timesteps", "max_steps"),
    "gae_lambda": ("lambd", "lambda"),
    "clip": ("clip_range", "clip_coef", "epsilon"),
    "action_repeat": ("frame_skip", "frameskip"),
}


def _setting(parse: Parse, meaning: str, default: Any = MISSING, *, auto: str = "") -> Any:
    """`auto` describes a default that `defaults.py` works out."""
    return field(default=default, metadata={"parse": parse, "meaning": meaning, "auto": auto})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings, all resolved. `env`, `encoder` and `callback` may be names or objects."""

    env: Any = _setting(values.code, "A Gymnasium id, file.py:Name or module:Name.", None)
    env_args: dict[str, Any] = _setting(values.keywords, "Keywords for the env.", auto="none")
    algo: str = _setting(one_of("ppo"), "The algorithm.", "ppo")
    steps: int | None = _setting(
        count(), "Stop after this many decisions; 1M if nothing else would stop the run.", None
    )
    time: float | None = _setting(values.duration, "Stop after training this long.", None)
    until_return: float | None = _setting(
        number(), "Stop when the last 100 episodes average this much.", None
    )
    seed: int = _setting(count(0), "Seeds the envs, the weights and the actions.", auto="random")
    deterministic: bool = _setting(flag, "The same seed gives the same weights.", False)
    init_from: str | None = _setting(
        values.path, "Start from this run's weights and normalisers.", None
    )

    envs: int = _setting(count(), "Copies of the env.", auto="planned; 8")
    max_copies: int | None = _setting(count(), "The most copies that may exist at once.", None)
    native_vector: bool = _setting(
        flag, "Use an id's own vector env, where it gives the same task.", True
    )
    plan: str = _setting(
        one_of("auto", "inline", "central", "actors"), "Who steps and who acts.", "auto"
    )
    workers: int | None = _setting(count(0), "Processes that hold the envs.", None, auto="planned")
    python: str | None = _setting(values.interpreter, "Run the env under this interpreter.", None)
    overlap: bool | None = _setting(flag, "Learn while collecting.", None, auto="planned")
    env_threads: bool | None = _setting(
        flag, "Give each of a worker's copies a thread.", None, auto="if they wait"
    )
    step_timeout: float | None = _setting(
        values.duration, "Restart a worker whose step or reset takes longer.", None, auto="60s"
    )
    recycle_episodes: int | None = _setting(
        count(), "Replace a worker when each of its copies has played this many.", None
    )
    recycle_memory: int | None = _setting(
        values.size, "Replace a worker that holds more, with its children: 4GB.", None
    )
    device: str = _setting(values.device, "Where the network runs.", "auto")
    act_device: str = _setting(values.device, "Where it chooses actions, if elsewhere.", "auto")
    mixed_precision: bool | None = _setting(
        flag, "Train the CNN in bfloat16 on a GPU.", None, auto="if faster"
    )
    backend: str = _setting(
        one_of("auto", "compiled", "torch"), "auto is compiled for a plain MLP on the CPU.", "auto"
    )

    action_repeat: int = _setting(count(), "Env steps for each decision.", auto="1; Atari 4")
    action_delay: int = _setting(
        values.zero_or_one, "1: an action takes effect a step late, so the env never waits.", 0
    )
    frame_stack: int = _setting(count(), "Observations seen at once.", auto="1; Atari 4")
    image_size: tuple[int, int] | None = _setting(
        values.image_size, "Resize images to this side, or [height, width].", None, auto="Atari 84"
    )
    max_episode_steps: int | None = _setting(
        count(), "Cut episodes after this many decisions, in place of an id's own limit.", None
    )
    reward_clip: float | None = _setting(
        number(0, above=True), "Clip rewards to this size for learning only.", None, auto="Atari 1"
    )
    normalize: bool = _setting(flag, "Standardise observations and returns.", True)
    hidden: tuple[int, ...] = _setting(
        values.widths, "Widths of the actor's and of the critic's tanh layers.", auto="by spaces"
    )
    encoder: Any = _setting(values.code, "Your own torch.nn.Module, as file.py:Name.", None)

    learning_rate: float = _setting(number(0), "Adam's rate at the start.", auto="by spaces")
    lr_schedule: str = _setting(
        one_of("linear", "constant"), "linear falls to zero over the steps, or the time.", "linear"
    )
    gamma: float = _setting(number(0, 1), "The discount.", 0.99)
    gae_lambda: float = _setting(number(0, 1), "From trusting the critic (0) to rewards (1).", 0.95)
    clip: float = _setting(number(0, above=True), "How far from 1 the ratio may move.", 0.2)
    entropy: float = _setting(number(0), "The weight of the entropy bonus.", auto="by spaces")
    value_weight: float = _setting(number(0), "The weight of the critic's loss.", 0.5)
    max_grad_norm: float = _setting(
        number(0, above=True), "Clips the actor's and the critic's gradient, apart.", 0.5
    )
    rollout_steps: int = _setting(count(), "Steps for one update, in total.", auto="by spaces")
    first_rollout_steps: int = _setting(
        count(), "Rollouts grow from this to rollout_steps, unless you set only that.", auto="256"
    )
    minibatch: int = _setting(count(), "The most steps in one gradient step.", auto="by spaces")
    epochs: int = _setting(count(), "Passes over each rollout.", auto="by spaces")
    max_policy_lag: int = _setting(
        count(), "Leave out steps chosen by a policy more updates old than this.", 4
    )

    callback: Any = _setting(values.code, "Called after each update, as file.py:Name.", None)
    checkpoint_every: int | str = _setting(
        values.steps_or_duration, "A time (60s) or a number of steps (100k).", "60s"
    )
    keep_checkpoints: int = _setting(count(), "How many to keep, beside the best.", 3)


_FIELDS = {entry.name: entry for entry in fields(Config)}


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


def settings(algo: str = "ppo") -> list[Setting]:
    """Every key that `--set` and a config file take, with its default and its meaning."""
    parse({"algo": algo})
    return [
        Setting(
            key, entry.metadata["auto"] or str(entry.default).lower(), entry.metadata["meaning"]
        )
        for key, entry in _FIELDS.items()
    ]


def parse(given: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Check and convert settings. None switches off what can be off, and otherwise means unset."""
    parsed: dict[str, Any] = {}
    for written, value in given.items():
        key = written.strip().lower().replace("-", "_")
        if key == "format":
            if value != FORMAT:
                raise UsageError(
                    f"The config{where} has format {value}. Upgrade Outpace to read it."
                )
        elif key not in _FIELDS:
            raise UsageError(
                f"There is no setting {written!r}{where}.{_nearest(key)} "
                "`outpace settings` lists them all."
            )
        elif key in parsed:
            raise UsageError(f"{key} is set twice{where}. Keep one.")
        elif value is None or (isinstance(value, str) and value.strip().lower() == "none"):
            if _FIELDS[key].default is None:
                parsed[key] = None
        else:
            try:
                parsed[key] = _FIELDS[key].metadata["parse"](value)
            except values.Wanted as wanted:
                raise UsageError(f"{key}{where} must be {wanted}, not {value!r:.80}.") from None
    return parsed


def _nearest(key: str) -> str:
    ours = next((ours for ours, theirs in _KNOWN_ELSEWHERE.items() if key in theirs), key)
    return suggest(ours, _FIELDS)

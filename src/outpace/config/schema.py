"""Every setting: its name, its parser, its default and its meaning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from outpace.config import values
from outpace.config.algorithms import NAMES, OFF_POLICY, ON_POLICY
from outpace.config.values import Parse, count, flag, number, one_of
from outpace_worker.errors import UsageError, suggest

if TYPE_CHECKING:
    from typing_extensions import Self

FORMAT = 1
# What other libraries call our settings, since no spelling check would find these.
_KNOWN_ELSEWHERE = {
    "learning_rate": ("lr",),
    "rollout_steps": ("train_batch_size",),
    "minibatch": ("batch_size", "minibatch_size"),
    "entropy": ("ent_coef", "entropy_coeff", "beta"),
    "value_weight": ("vf_coef",),
    "hidden": ("net_arch", "hidden_units", "fcnet_hiddens"),
    "steps": ("total_timesteps", "max_steps"),
    "gae_lambda": ("lambd", "lambda"),
    "clip": ("clip_range", "clip_coef", "epsilon"),
    "replay_size": ("replay_capacity", "replay_buffer_size"),
    "update_ratio": ("gradient_steps", "replay_ratio", "utd_ratio", "train_freq"),
    "target_rate": ("tau",),
    "recurrent": ("use_lstm", "use_recurrent", "lstm"),
    "memory_steps": ("sequence_length", "max_seq_len"),
    "eval_every": ("eval_freq", "evaluation_interval"),
    "action_repeat": ("frame_skip", "frameskip"),
}
# Where the nearest name alone would mislead.
_FOR_EACH_ENV = " Did you mean 'rollout_steps'? It counts the steps of all envs together."
_HINTS = {
    "n_steps": _FOR_EACH_ENV,
    "num_steps": _FOR_EACH_ENV,
    "buffer_size": " Did you mean 'rollout_steps', or for SAC and Rainbow 'replay_size'?",
    "behaviours": " ML-Agents spells it 'behaviors'.",
}
_NEAREST_ALGO = {"dqn": "rainbow", "qrdqn": "rainbow", "td3": "sac", "ddpg": "sac", "tqc": "sac"}
_NEAREST_ALGO |= {"a2c": "impala", "appo": "impala", "trpo": "ppo"}


def _algo(value: Any) -> str:
    if nearest := _NEAREST_ALGO.get(str(value).strip().lower()):
        raise UsageError(f"There is no algo {value!r}. The nearest is --algo {nearest}.")
    return str(one_of(*NAMES)(value))


def _setting(
    parse: Parse,
    meaning: str,
    default: Any = MISSING,
    *,
    auto: str = "",
    algos: tuple[str, ...] = tuple(NAMES),
) -> Any:
    """`auto` describes a default that `defaults.py` works out."""
    metadata: dict[str, Any] = {"parse": parse, "meaning": meaning, "auto": auto, "algos": algos}
    metadata["can_be_off"] = default is None
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=None if default is MISSING else default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. `env`, `encoder` and `callback` may be names or objects.

    A default that depends on the env is filled in later, in the `Config`.
    """

    set_keys: frozenset[str] = frozenset()  # To tell a value that was chosen from a default.

    env: Any = _setting(
        values.code, "A Gymnasium id, file.py:Name, module:Name, unity:PATH and so on.", None
    )
    env_args: dict[str, Any] = _setting(values.keywords, "Keywords for the env.", {}, auto="none")
    algo: str = _setting(_algo, "ppo, impala, sac or rainbow.", "ppo")
    steps: int | None = _setting(
        count(), "Stop after this many decisions; 1M if nothing else would stop the run.", None
    )
    time: float | None = _setting(values.duration, "Stop after training this long.", None)
    until_return: float | None = _setting(
        number(), "Stop when the last 100 episodes average this much.", None
    )
    seed: int = _setting(count(0), "Seeds the envs, the weights and the actions.", 0, auto="random")
    deterministic: bool = _setting(flag, "The same seed gives the same weights.", False)
    init_from: str | None = _setting(
        values.path, "Start from this run's weights and normalisers.", None
    )

    envs: int | None = _setting(count(1, 100_000), "Copies of the env.", auto="planned; 8")
    max_copies: int | None = _setting(count(), "The most copies that may exist at once.", None)
    check_copies: bool = _setting(flag, "Test that copies do not disturb each other.", True)
    native_vector: bool = _setting(
        flag, "Use an id's own vector env, where it gives the same task.", True
    )
    plan: str = _setting(
        one_of("auto", "inline", "central", "actors"), "Who steps and who acts.", "auto"
    )
    workers: int | None = _setting(
        count(0, 10_000), "Processes that hold the envs.", None, auto="planned"
    )
    python: str | None = _setting(values.interpreter, "Run the env under this interpreter.", None)
    ray: str | None = _setting(values.address, "Collect on Ray: HOST:PORT, auto or local.", None)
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

    action_repeat: int | None = _setting(
        count(1, 10_000), "Env steps for each decision.", auto="1; Atari 4"
    )
    action_delay: int = _setting(
        values.zero_or_one, "1: an action takes effect a step late, so the env never waits.", 0
    )
    frame_stack: int | None = _setting(
        count(1, 1000), "Observations seen at once.", auto="1; Atari 4"
    )
    image_size: tuple[int, int] | None = _setting(
        values.image_size, "Resize images to this side, or [height, width].", None, auto="Atari 84"
    )
    max_episode_steps: int | None = _setting(
        count(), "Cut episodes after this many decisions, in place of an id's own limit.", None
    )
    action_masks: bool = _setting(flag, "Honour the env's action masks, if it has any.", True)
    max_agents: int | None = _setting(
        count(1, 100_000), "The most agents in a scene at once.", None, auto="by the scene"
    )
    hindsight: bool = _setting(
        flag, "Relabel goals, if the env has them and compute_reward().", True, algos=("sac",)
    )
    reward_clip: float | None = _setting(
        number(0, above=True), "Clip rewards to this size for learning only.", None, auto="Atari 1"
    )
    normalize: bool = _setting(flag, "Standardise observations and returns.", True)
    hidden: tuple[int, ...] | None = _setting(
        values.widths, "Widths of the actor's and of the critic's layers.", auto="by spaces"
    )
    encoder: Any = _setting(values.code, "Your own torch.nn.Module, as file.py:Name.", None)
    recurrent: bool = _setting(flag, "Give the policy a memory: a GRU.", False, algos=ON_POLICY)
    memory_size: int = _setting(
        count(1, 4096), "The GRU's width.", 64, auto="64; images 128", algos=ON_POLICY
    )
    memory_steps: int = _setting(
        count(), "How far back a gradient reaches through the memory.", 32, algos=("ppo",)
    )

    learning_rate: float | None = _setting(number(0), "Adam's rate at the start.", auto="by spaces")
    lr_schedule: str = _setting(
        one_of("linear", "constant"), "linear falls to zero over the steps, or the time.", "linear"
    )
    gamma: float = _setting(number(0, 1), "The discount.", 0.99)
    gae_lambda: float = _setting(
        number(0, 1), "From trusting the critic (0) to rewards (1).", 0.95, algos=ON_POLICY
    )
    clip: float = _setting(
        number(0, above=True), "How far from 1 the ratio may move.", 0.2, algos=("ppo",)
    )
    entropy: float = _setting(
        number(0), "The weight of the entropy bonus.", 0.0, auto="by spaces", algos=ON_POLICY
    )
    value_weight: float = _setting(
        number(0), "The weight of the critic's loss.", 0.5, algos=ON_POLICY
    )
    max_grad_norm: float = _setting(
        number(0, above=True),
        "Clips the actor's and the critic's gradient, apart.",
        0.5,
        algos=ON_POLICY,
    )
    rollout_steps: int | None = _setting(
        count(), "Steps for one update, in total.", auto="by spaces"
    )
    first_rollout_steps: int | None = _setting(
        count(),
        "Rollouts grow from this to rollout_steps, unless you set only that.",
        auto="256",
        algos=("ppo",),
    )
    minibatch: int | None = _setting(
        count(1, 10**6),
        "The most steps in one gradient step.",
        auto="by spaces",
        algos=("ppo", *OFF_POLICY),
    )
    epochs: int = _setting(
        count(1, 10_000), "Passes over each rollout.", 1, auto="by spaces", algos=ON_POLICY
    )
    max_policy_lag: int = _setting(
        count(),
        "Leave out steps chosen by a policy more updates old than this.",
        4,
        auto="4; IMPALA 32",
        algos=ON_POLICY,
    )
    update_ratio: float | None = _setting(
        number(0, 1000, above=True),
        "Gradient steps for each step.",
        None,
        auto="fills the time",
        algos=OFF_POLICY,
    )
    replay_size: int | None = _setting(
        count(1000),
        "Observations that the replay holds.",
        None,
        auto="1M, or what fits",
        algos=OFF_POLICY,
    )
    learning_starts: int = _setting(
        count(0), "Steps to collect before learning.", 1000, algos=OFF_POLICY
    )
    n_step: int = _setting(
        count(1, 10_000),
        "Rewards in each target, before the critic takes over.",
        3,
        algos=OFF_POLICY,
    )
    target_rate: float = _setting(
        number(0, 1, above=True),
        "How far the target network moves in each gradient step.",
        0.02,
        auto="by spaces",
        algos=OFF_POLICY,
    )

    eval_every: int | str | None = _setting(
        values.steps_or_duration, "Evaluate this often (5m, 100k), and so pick the best.", None
    )
    eval_episodes: int = _setting(count(1, 100_000), "Episodes in each of those evaluations.", 10)
    video_every: int | str | None = _setting(
        values.steps_or_duration, "Record an episode this often (10m, 500k), into videos/.", None
    )
    watch_share: float = _setting(
        number(0, 0.5, above=True), "Of training's CPU time, for a live viewer's frames.", 0.04
    )
    callback: Any = _setting(values.code, "Called after each update, as file.py:Name.", None)
    checkpoint_every: int | str = _setting(
        values.steps_or_duration,
        "How often to keep a checkpoint: a time (60s) or a number of steps (100k).",
        "60s",
    )
    keep_checkpoints: int = _setting(count(), "How many to keep, beside the best.", 3)

    @classmethod
    def of(cls, parsed: Mapping[str, Any]) -> Self:
        return cls(set_keys=frozenset(parsed), **parsed)

    def updated(self, **changes: Any) -> Self:
        return replace(self, set_keys=self.set_keys.union(changes), **changes)

    def without(self, *keys: str) -> Settings:
        """With these back at their defaults."""
        return Settings.of({k: v for k, v in self.set_values().items() if k not in keys})

    def set_values(self) -> dict[str, Any]:
        return {key: value for key, value in self.all_values().items() if key in self.set_keys}

    def all_values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _FIELDS}


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """A run's settings, with every default filled in."""

    envs: int
    action_repeat: int
    frame_stack: int
    hidden: tuple[int, ...]
    learning_rate: float
    rollout_steps: int
    first_rollout_steps: int
    minibatch: int


_FIELDS = {entry.name: entry for entry in fields(Settings) if entry.metadata}


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


def settings(algo: str = "ppo") -> list[Setting]:
    """Every key that `--set` and a config file take, with its default and its meaning."""
    algo = parse({"algo": algo})["algo"]
    return [
        Setting(
            key, entry.metadata["auto"] or str(entry.default).lower(), entry.metadata["meaning"]
        )
        for key, entry in _FIELDS.items()
        if applies(key, algo)
    ]


def applies(key: str, algo: str) -> bool:
    return algo in _FIELDS[key].metadata["algos"]


def refuse_what_would_be_ignored(settings: Settings) -> None:
    algo = settings.algo
    for key, value in settings.set_values().items():
        if not applies(key, algo) and value is not None and value is not False:
            raise UsageError(
                f"{NAMES[algo]} has no use for {key}. Leave it out, or use --algo "
                f"{' or '.join(_FIELDS[key].metadata['algos'])}."
            )


def parse(given: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Check and convert settings. None switches off what can be off, and otherwise means unset."""
    parsed: dict[str, Any] = {}
    for written, value in given.items():
        key = written.strip().lower().replace("-", "_")
        if key == "format":
            if value not in (FORMAT, str(FORMAT)):
                raise UsageError(
                    f"The config{where} has format {value}. Upgrade Outpace to read it."
                )
        elif key not in _FIELDS:
            raise UsageError(
                f"There is no setting {written!r}{where}.{_nearest(key)} "
                "`outpace settings --algo NAME` lists them all."
            )
        elif key in parsed:
            raise UsageError(f"{key} is set twice{where}. Keep one.")
        elif value is None or (isinstance(value, str) and value.strip().lower() == "none"):
            if _FIELDS[key].metadata["can_be_off"]:
                parsed[key] = None
        else:
            parsed[key] = values.checked(key + where, _FIELDS[key].metadata["parse"], value)
    return parsed


def _nearest(key: str) -> str:
    ours = next((ours for ours, theirs in _KNOWN_ELSEWHERE.items() if key in theirs), key)
    return _HINTS.get(key) or suggest(ours, _FIELDS)

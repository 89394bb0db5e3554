"""Every setting: its name, its parser, its default and its meaning."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from outpace.config import algorithms, values
from outpace.config.algorithms import AUTO, Algorithm
from outpace.config.curriculum import curriculum
from outpace.config.values import Parse, count, flag, number, one_of
from outpace_worker.errors import UsageError, suggest

if TYPE_CHECKING:
    from typing_extensions import Self

FORMAT = 2
MAX_MINIBATCH = 10**6
# Other libraries' names for these settings. A spelling check would not find them.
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
_ROLLOUT_HINT = " Did you mean 'rollout_steps'? It counts the steps of all envs together."
_HINTS = {
    "n_steps": _ROLLOUT_HINT,
    "num_steps": _ROLLOUT_HINT,
    "behaviours": " ML-Agents spells it 'behaviors'.",
}
_NEAREST_ALGO = {"dqn": "rainbow", "qrdqn": "rainbow", "td3": "sac", "ddpg": "sac", "tqc": "sac"}
_NEAREST_ALGO |= {"a2c": "impala", "appo": "impala", "trpo": "ppo"}


def _algo(value: Any) -> str:
    if nearest := _NEAREST_ALGO.get(str(value).strip().lower()):
        raise UsageError(f"There is no algo {value!r}. The nearest is --algo {nearest}.")
    return str(one_of(AUTO, *algorithms.REGISTRY)(value))


def _policy_settings(value: Any) -> dict[str, dict[str, Any]]:
    if not (isinstance(value, Mapping) and all(isinstance(x, Mapping) for x in value.values())):
        raise values.InvalidValue("settings for each policy, such as {prey: {learning_rate: 1e-4}}")
    parsed = {
        str(name): parse({str(k): x for k, x in own.items()}, f" for the policy {name}")
        for name, own in value.items()
    }
    for name, own in parsed.items():
        for key in own.keys() - set(POLICY_KEYS):
            raise UsageError(f"{key} is for the whole run. Take it out of {name}'s settings.")
    return parsed


def _setting(
    parse: Parse,
    meaning: str,
    default: Any = MISSING,
    *,
    auto: str = "",
    algo_specific: bool = False,
) -> Any:
    """`auto` describes a computed default. An `algo_specific` setting needs to be in the list of
    `Algorithm.settings` to apply."""
    metadata: dict[str, Any] = {"parse": parse, "meaning": meaning, "auto": auto}
    metadata |= {"can_be_off": default is None, "algo_specific": algo_specific}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=None if default is MISSING else default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. Those that are code may be names or objects.

    A default that depends on the env is filled in later, in the `Config`.
    """

    set_keys: frozenset[str] = frozenset()  # The keys whose values were chosen, not defaults.

    env: Any = _setting(
        values.code, "A Gymnasium id, file.py:Name, module:Name, unity:PATH and so on.", None
    )
    env_args: dict[str, Any] = _setting(
        values.keywords, "Keyword arguments for the env.", {}, auto="none"
    )
    algo: str = _setting(_algo, f"{algorithms.one_of_these([AUTO, *algorithms.REGISTRY])}.", AUTO)
    steps: int | None = _setting(
        count(), "Stop after this many steps. 1M if the run has no other limit.", None
    )
    time: float | None = _setting(values.duration, "Stop after training this long.", None)
    until_return: float | None = _setting(
        number(), "Stop at this mean return over the last 100 episodes.", None
    )
    seed: int = _setting(count(0), "Seeds the envs, the weights and the actions.", 0, auto="random")
    seeds: int | None = _setting(count(1, 1000), "Train this many runs, with a seed each.", None)
    deterministic: bool = _setting(flag, "Make a seed give the same weights.", False)
    init_from: str | None = _setting(
        values.path, "Start from this run's weights and normalisers.", None
    )
    expert: Any = _setting(
        values.code, "Learn first from this function of the observation, as file.py:Name.", None
    )
    demos: tuple[str, ...] | None = _setting(
        values.demo_paths, "Learn first from these records, .demo files or Minari data sets.", None
    )
    critic_only: tuple[str, ...] | None = _setting(
        values.keys, "Keys of a Dict observation that only the critic sees.", None
    )
    entity_keys: tuple[str, ...] | None = _setting(
        values.keys, "Keys whose rows are a set of entities.", None, auto="Unity's buffer sensors"
    )
    goal_keys: tuple[str, ...] | None = _setting(
        values.keys, "Keys that say which task to do.", None, auto="Unity's goal sensors"
    )
    curriculum: dict[str, list[dict[str, Any]]] | None = _setting(
        curriculum, "Lessons for each of the env's parameters.", None
    )

    policies: dict[str, list[str]] | None = _setting(
        values.patterns_by_name, "The agents that share each policy.", None, auto="by spaces"
    )
    policy_settings: dict[str, dict[str, Any]] | None = _setting(
        _policy_settings, "Each policy's own settings.", None
    )
    teams: dict[str, list[str]] | None = _setting(
        values.patterns_by_name, "The agents that are paid together.", None, auto="Unity's groups"
    )
    self_play: bool | None = _setting(
        flag, "Also play against past snapshots.", None, auto="in a zero-sum game"
    )
    opponents: int = _setting(count(1, 1000), "The past snapshots to keep for self-play.", 10)
    opponent_share: float = _setting(
        number(0, 1),
        "The share of games that are against a past snapshot.",
        0.5,
        auto="0.5; turns 0.25",
    )
    opponent_every: int | None = _setting(
        count(), "The steps between two snapshots.", None, auto="15% of the steps so far"
    )

    envs: int | None = _setting(
        count(1, 100_000), "The number of env instances.", auto="planned; 8"
    )
    max_copies: int | None = _setting(count(), "The most env instances at once.", None)
    check_copies: bool = _setting(flag, "Check that env instances share no state.", True)
    native_vector: bool = _setting(
        flag, "Use an id's own vector env, if it is the same task.", True
    )
    plan: str = _setting(
        one_of("auto", "inline", "central", "actors"), "auto, inline, central or actors.", "auto"
    )
    workers: int | None = _setting(
        count(0, 10_000), "The number of env processes.", None, auto="planned"
    )
    python: str | None = _setting(values.interpreter, "Run the env under this interpreter.", None)
    ray: str | None = _setting(values.address, "Collect on Ray: HOST:PORT, auto or local.", None)
    overlap: bool | None = _setting(flag, "Learn while collecting.", None, auto="planned")
    env_threads: bool | None = _setting(
        flag, "Give each env instance its own thread.", None, auto="if they wait"
    )
    step_timeout: float | None = _setting(
        values.duration, "Restart a worker whose step or reset takes longer.", None, auto="60s"
    )
    recycle_episodes: int | None = _setting(
        count(), "Restart a worker after this many episodes per env.", None
    )
    recycle_memory: int | None = _setting(
        values.size, "Restart a worker that uses more memory, counting its children.", None
    )
    device: str = _setting(values.device, "cpu, cuda, cuda:N or mps.", "auto")
    act_device: str = _setting(values.device, "The device for acting, if different.", "auto")
    mixed_precision: bool | None = _setting(
        flag, "Train the CNN in bfloat16 on a GPU.", None, auto="if faster"
    )
    backend: str = _setting(
        one_of("auto", "compiled", "torch"),
        "compiled or torch. auto compiles what it can on the CPU.",
        "auto",
    )

    action_repeat: int | None = _setting(
        count(1, 10_000), "Repeat each action for this many env steps.", auto="1; Atari 4"
    )
    action_delay: int = _setting(
        values.zero_or_one, "1 applies actions a step late, so the env never waits.", 0
    )
    frame_stack: int | None = _setting(
        count(1, 1000), "Stack this many observations.", auto="1; Atari 4"
    )
    image_size: tuple[int, int] | None = _setting(
        values.image_size, "Resize images to this side, or [height, width].", None, auto="Atari 84"
    )
    max_episode_steps: int | None = _setting(
        count(), "Truncate episodes here, replacing an id's own limit.", None
    )
    action_masks: bool = _setting(flag, "Use the env's action masks.", True)
    max_agents: int | None = _setting(
        count(1, 100_000), "The most agents in one env at once.", None, auto="by the env"
    )
    hindsight: bool = _setting(
        flag, "Relabel goals, if the env has them and compute_reward().", True, algo_specific=True
    )
    reward_clip: float | None = _setting(
        number(0, above=True), "Clip rewards to this size, for learning only.", None, auto="Atari 1"
    )
    normalize: bool = _setting(flag, "Standardise observations and returns.", True)
    hidden: tuple[int, ...] | None = _setting(
        values.widths, "The widths of the hidden layers.", auto="by spaces"
    )
    cnn: str = _setting(
        one_of("small", "large", "nature"),
        "The CNN for images: small, large, or nature, which also leaves grids without one.",
        "small",
        auto="small, or planned",
    )
    image_shift: int = _setting(
        count(0, 100),
        "Shift replayed images at random, by up to this many pixels.",
        0,
        auto="by spaces",
        algo_specific=True,
    )
    encoder: Any = _setting(values.code, "Your own torch.nn.Module, as file.py:Name.", None)
    recurrent: bool = _setting(flag, "Add a GRU to the policy.", False, algo_specific=True)
    memory_size: int = _setting(
        count(1, 4096), "The GRU's width.", 64, auto="64; images 128", algo_specific=True
    )
    memory_steps: int = _setting(
        count(),
        "The sequence length for training the GRU.",
        32,
        auto="32; SAC 16",
        algo_specific=True,
    )

    learning_rate: float | None = _setting(
        number(0), "Adam's initial learning rate.", auto="by spaces"
    )
    lr_schedule: str = _setting(
        one_of("linear", "constant"), "constant, or linear decay to zero.", "linear"
    )
    gamma: float = _setting(number(0, 1), "The discount factor.", 0.99, auto="by spaces")
    adapt_horizon: bool = _setting(
        flag,
        "Raise gamma and gae_lambda in a stall, if both have their defaults.",
        True,
        auto="unless you set either",
    )
    curiosity: float | None = _setting(
        number(0), "The weight of the novelty bonus.", None, auto="0; on in a stall"
    )
    stall_recovery: bool = _setting(flag, "Act when the return is flat.", True)
    gae_lambda: float = _setting(
        number(0, 1),
        "Lambda of GAE or V-trace.",
        0.95,
        auto="0.95, or by spaces",
        algo_specific=True,
    )
    clip: float = _setting(
        number(0, above=True), "The clip range of the probability ratio.", 0.2, algo_specific=True
    )
    target_kl: float | None = _setting(
        number(0, above=True),
        "Lower the actor's learning rate while approx_kl is above this.",
        None,
        auto="by spaces",
        algo_specific=True,
    )
    initial_std: float = _setting(
        number(0.01, 5),
        "A new policy's noise on continuous actions, whose bounds are -1 and 1.",
        math.exp(-0.5),  # At 1, a third of the first actions would be lost to clipping.
        auto="by spaces",
        algo_specific=True,
    )
    entropy: float = _setting(
        number(0), "The weight of the entropy bonus.", 0.0, auto="by spaces", algo_specific=True
    )
    final_entropy: float | None = _setting(
        number(0),
        "entropy falls to this as the learning rate falls.",
        None,
        auto="none, or by spaces",
        algo_specific=True,
    )
    final_clip: float | None = _setting(
        number(0, above=True),
        "clip falls to this as the learning rate falls.",
        None,
        algo_specific=True,
    )
    value_weight: float = _setting(
        number(0), "The weight of the value loss.", 0.5, algo_specific=True
    )
    max_grad_norm: float = _setting(
        number(0, above=True),
        "Clips the actor's and the critic's gradients separately.",
        0.5,
        algo_specific=True,
    )
    rollout_steps: int | None = _setting(
        count(), "Steps per update, over all envs.", auto="by spaces"
    )
    first_rollout_steps: int | None = _setting(
        count(),
        "Rollouts grow from this to rollout_steps, unless you set only that.",
        auto="by spaces",
        algo_specific=True,
    )
    minibatch: int | None = _setting(
        count(1, MAX_MINIBATCH),
        "The most steps in one gradient step.",
        auto="by spaces",
        algo_specific=True,
    )
    epochs: int = _setting(
        count(1, 10_000), "Passes over each rollout.", 1, auto="by spaces", algo_specific=True
    )
    kept_rollouts: int = _setting(
        count(1, 100),
        "Draw an update's minibatches from this many of the last rollouts.",
        1,
        auto="by spaces",
        algo_specific=True,
    )
    input_decay: float = _setting(
        number(0, 10),
        "Weight decay, as in AdamW, for the first layer of the actor and of the critic.",
        0.0,
        auto="by spaces",
        algo_specific=True,
    )
    max_policy_lag: int = _setting(
        count(),
        "Ignore steps from a policy more updates old than this.",
        4,
        auto="by algorithm",
        algo_specific=True,
    )
    update_ratio: float | None = _setting(
        number(0, 1000, above=True),
        "Gradient steps per env step.",
        None,
        auto="fills the time",
        algo_specific=True,
    )
    replay_size: int | None = _setting(
        count(1000),
        "Observations that the replay holds.",
        None,
        auto="1M, or what fits",
        algo_specific=True,
    )
    learning_starts: int = _setting(
        count(0), "Steps to collect before learning.", 1000, algo_specific=True
    )
    n_step: int = _setting(
        count(1, 10_000),
        "The n of n-step returns.",
        3,
        algo_specific=True,
    )
    actor_update_ratio: float | None = _setting(
        number(0, above=True),
        "Beyond this update ratio, lower the actor's learning rate in proportion.",
        None,
        auto="by spaces",
        algo_specific=True,
    )
    target_rate: float = _setting(
        number(0, 1, above=True),
        "The target network's update rate (tau).",
        0.02,
        auto="by spaces",
        algo_specific=True,
    )

    eval_every: int | str | None = _setting(
        values.steps_or_duration,
        "Evaluate this often (5m, 100k), to pick the best checkpoint.",
        None,
    )
    eval_episodes: int = _setting(count(1, 100_000), "Episodes per evaluation.", 10)
    video_every: int | str | None = _setting(
        values.steps_or_duration, "Record an episode this often (10m, 500k), into videos/.", None
    )
    watch_share: float = _setting(
        number(0, 0.5, above=True), "The share of time for capturing training's steps.", 0.04
    )
    callback: Any = _setting(
        values.callbacks, "Called after each update, as file.py:Name, or a list of those.", None
    )
    checkpoint_every: int | str = _setting(
        values.steps_or_duration,
        "Save a checkpoint this often (60s, 100k).",
        "60s",
    )
    keep_checkpoints: int = _setting(count(), "Checkpoints to keep, besides the best.", 3)

    @property
    def algos(self) -> list[str]:
        """The algorithms that may run. The first does, unless the planner prefers another."""
        if self.algo != AUTO:
            return [self.algo]
        unused = {name: len(_unused_keys(self, name)) for name in algorithms.REGISTRY}
        fitting = [name for name in algorithms.AUTO_CHOICES if not unused[name]]
        return fitting or [min(unused, key=unused.__getitem__)]

    @property
    def algorithm(self) -> Algorithm:
        return algorithms.get(self.algos[0])

    @property
    def imitates(self) -> bool:
        return self.expert is not None or bool(self.demos)

    @property
    def may_relabel_goals(self) -> bool:
        """A GRU learns from sequences, in which a step cannot have a goal of its own."""
        can_relabel = any(applies("hindsight", algo) for algo in self.algos)
        return can_relabel and self.hindsight and not self.recurrent

    @classmethod
    def of(cls, parsed: Mapping[str, Any]) -> Self:
        return cls(set_keys=frozenset(parsed), **parsed)

    def updated(self, **changes: Any) -> Self:
        return replace(self, set_keys=self.set_keys.union(changes), **changes)

    def for_policy(self, name: str) -> Self:
        return self.updated(**(self.policy_settings or {}).get(name, {}), policy_settings=None)

    def without(self, *keys: str) -> Settings:
        """The settings with these keys back at their defaults."""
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
# The settings in which a run's policies may differ.
POLICY_KEYS = (
    *("algo", "hidden", "cnn", "normalize", "reward_clip", "learning_rate", "gamma"),
    *("adapt_horizon", "curiosity", "stall_recovery"),
    *(
        key
        for key, entry in _FIELDS.items()
        if entry.metadata["algo_specific"] and key not in ("hindsight", "first_rollout_steps")
    ),
)


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


def settings(algo: str = Settings.algo) -> list[Setting]:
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
    """Whether the algorithm uses this setting. `auto` takes any."""
    is_for_all = algo == AUTO or not _FIELDS[key].metadata["algo_specific"]
    return is_for_all or key in algorithms.get(algo).settings


def refuse_what_would_be_ignored(settings: Settings) -> None:
    unused = _unused_keys(settings, settings.algos[0])
    if not unused:
        return
    users = algorithms.one_of_these(algorithms.using(unused[0]))
    if settings.algo == AUTO:
        other = _unused_keys(settings, algorithms.using(unused[0])[0])[0]
        raise UsageError(
            f"No algorithm takes all of these settings: {unused[0]} is for {users}, and {other} "
            f"for {algorithms.one_of_these(algorithms.using(other))}. Leave one out."
        )
    title = settings.algorithm.title
    raise UsageError(f"{title} has no use for {unused[0]}. Leave it out, or use --algo {users}.")


def _unused_keys(settings: Settings, algo: str) -> list[str]:
    """Of the settings that were given. Switching off what an algorithm lacks is harmless."""
    given = settings.set_values().items()
    return [k for k, v in given if not applies(k, algo) and v is not None and v is not False]


def parse(user_settings: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Check and convert settings. None switches off what can be off, and otherwise means unset."""
    parsed: dict[str, Any] = {}
    for written, value in user_settings.items():
        key = written.strip().lower().replace("-", "_")
        if key == "format":
            if str(value) not in ("1", str(FORMAT)):
                raise UsageError(
                    f"The config{where} has format {value}. Upgrade Outpace to read it."
                )
        elif key not in _FIELDS:
            raise UsageError(
                f"There is no setting {written!r}{where}.{_suggestion(key)} "
                "`outpace settings` lists them all."
            )
        elif key in parsed:
            raise UsageError(f"{key} is set twice{where}. Keep one.")
        elif value is None or (isinstance(value, str) and value.strip().lower() == "none"):
            if _FIELDS[key].metadata["can_be_off"]:
                parsed[key] = None
        else:
            parsed[key] = values.checked(key + where, _FIELDS[key].metadata["parse"], value)
    return parsed


def _suggestion(key: str) -> str:
    if key == "buffer_size":
        titles = " and ".join(
            algorithms.get(name).title for name in algorithms.using("replay_size")
        )
        return f" Did you mean 'rollout_steps', or for {titles} 'replay_size'?"
    ours = next((ours for ours, theirs in _KNOWN_ELSEWHERE.items() if key in theirs), key)
    return _HINTS.get(key) or suggest(ours, _FIELDS)

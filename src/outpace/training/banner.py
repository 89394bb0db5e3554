"""The lines printed before training: how each field is treated, and where the work runs."""

from __future__ import annotations

from typing import Any

from outpace.config import defaults
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.replay import Replay
from outpace.nn.policy import NetworkSpec
from outpace.utils.format import counted, size
from outpace_worker.envs.actions import UNBOUNDED
from outpace_worker.errors import printable
from outpace_worker.spec import CATEGORY, FLAGS, IMAGE, NUMBERS, Field, Spec, name_of

_MAX_FIELDS, _MAX_AGENTS = 24, 4


def banner_lines(
    config: Config, network: NetworkSpec, plan: Plan, is_native: bool, replay: Replay | None
) -> list[str]:
    spec, lines = network.spec, []
    for name, own in network.policies.items():
        own_config, agents = config.for_policy(name), _agents_of(name, spec)
        lines.append(f"policy {name}, for {agents}: {own.algorithm.title}, {_layers(own)}")
        lines += [f"  {line}" for line in _field_lines(own.spec, own_config)]
    lines += [] if network.policies else _field_lines(spec, config)
    lines += _step_lines(spec, config)
    parts = [config.algorithm.title, place(plan, is_native), _layers(network)]
    if network.policies:
        parts = [f"{len(network.policies)} policies", place(plan, is_native)]
    lines.append(", ".join([*parts, engine(plan), f"seed {config.seed}"]))
    if replay is not None:
        lines.append(f"  {_describe_replay(config, plan, replay)}")
    return [printable(line) for line in lines]


def _agents_of(policy: str, spec: Spec) -> str:
    names = list(dict.fromkeys(role.name for role in spec.roles if role.policy == policy))
    return ", ".join(names) if len(names) <= _MAX_AGENTS else f"{len(names)} agents"


def _field_lines(spec: Spec, config: Config) -> list[str]:
    lines = [
        f"{field.name()}: {_describe_observation(field, config)}"
        + (", for the critic only" if field.is_critic_only else "")
        + (", a goal that scales the features" if field.is_goal else "")
        for field in spec.observations
    ]
    lines += [f"{field.name('action')}: {_describe_action(field)}" for field in spec.actions]
    if len(lines) > _MAX_FIELDS:
        lines[_MAX_FIELDS:] = [f"and {len(lines) - _MAX_FIELDS} more fields"]
    return lines + [
        f"{name_of(path)}: text, left out: the policy does not see it" for path in spec.text_paths
    ]


def _step_lines(spec: Spec, config: Config) -> list[str]:
    lines = []
    if spec.frame_stack > 1 or spec.action_repeat > 1:
        lines.append(f"frame_stack {spec.frame_stack}, action_repeat {spec.action_repeat}")
    if spec.action_delay:
        lines.append(
            "action_delay 1: an action takes effect a step late, and is observed meanwhile"
        )
    shares = "" if spec.policies else ", which share the policy"
    if spec.is_turn_based:
        lines.append(f"{spec.agents} agents take turns in each env{shares}")
    elif spec.is_multi_agent and spec.agents > 1:
        usual = f"about {spec.usual_agents} and " if spec.spare_slots else ""
        lines.append(f"{usual}up to {spec.agents} agents in each env{shares}")
    if spec.team_inputs and (config.teams or spec.is_endless):
        leavers = "" if spec.is_turn_based else ", and one that leaves still gets the team's reward"
        lines.append(f"the critic sees an agent's team{leavers}")
    elif spec.team_inputs:
        lines.append("each critic also sees the other agents")
    if spec.has_goals:
        lines.append("goals are relabelled in hindsight")
    return lines


def _layers(network: NetworkSpec) -> str:
    parts = [f"{network.cnn} CNN"] if network.spec.images else []
    parts += ["grid CNN"] if network.grids else []
    if network.encoder is not None:
        parts = ["your encoder"]
    parts += [f"GRU of {network.rnn_size}"] if network.rnn_size else []
    parts += ["x".join(map(str, network.hidden)) + " MLP"] if network.hidden else []
    return " + ".join(parts) or "linear"


def place(plan: Plan, is_native: bool = False) -> str:
    """Where the envs step."""
    envs = counted(plan.envs, "env") + (" (native vector)" if is_native else "")
    if not plan.workers:
        return f"{envs} in this process" + (", learning meanwhile" if plan.overlap else "")
    workers = counted(plan.workers, "actor" if plan.kind == "actors" else "worker")
    return f"{envs} in {workers}" + (" (a thread each)" if plan.env_threads else "")


def engine(plan: Plan) -> str:
    """Where the network learns and acts."""

    def on(backend: str, device: str) -> str:
        return f"{'compiled for' if backend == 'compiled' else 'PyTorch on'} {device}"

    options = {"CUDA graphs": plan.cuda_graphs, "bfloat16": plan.mixed_precision}
    paths = [name for name, is_on in options.items() if is_on]
    learning = on(plan.backend, plan.device) + (f" ({', '.join(paths)})" if paths else "")
    is_split = (plan.act_device, plan.act_backend) != (plan.device, plan.backend)
    return f"{learning}, acting {on(plan.act_backend, plan.act_device)}" if is_split else learning


def _describe_replay(config: Config, plan: Plan, replay: Replay) -> str:
    least, most = defaults.update_ratios(config, replay.spec)
    ratio = f"{least:g} to {most:g}" if plan.overlap and most > least else f"{least:g}"
    held = f", and holds {len(replay):,}" if len(replay) else ""
    return (
        f"The replay has room for {replay.capacity:,} observations "
        f"({size(replay.capacity * Replay.row_bytes(replay.spec))}){held}. "
        f"Gradient steps per env step: {ratio}."
    )


def _describe_observation(field: Field, config: Config) -> str:
    standardised = "standardised by running statistics"
    if field.is_entities:
        return f"a set of up to {field.shape[0]} entities of {field.shape[1]} numbers, unchanged"
    if field.kind == CATEGORY:
        return f"{field.describe_space()}, one-hot"
    if field.kind == FLAGS:
        return f"{field.describe_space()}, unchanged"
    if field.kind != IMAGE:
        return f"{_numbers(field)}, {standardised if config.normalize else 'unchanged'}"
    height, width, channels = field.stored_shape
    order = {"HW": "", "HWC": ", channels last"}.get(field.axes, ", channels first")
    scaling = "mean image subtracted" if config.encoder is None else standardised
    if not config.normalize or (config.encoder is not None and field.stored_dtype == "uint8"):
        scaling = "scaled to 0-1"
    return (
        f"{field.dtype} image {field.shape}{order}, "
        f"kept as {height}x{width}x{channels} {field.stored_dtype}, {scaling}"
    )


def _describe_action(field: Field) -> str:
    if field.kind != NUMBERS:
        return field.describe_space()
    if max(map(abs, field.low + field.high), default=0) >= UNBOUNDED:
        return f"{_numbers(field)}, scaled to their bounds where they have both"
    if len(set(zip(field.low, field.high, strict=True))) != 1:
        return f"{_numbers(field)}, each scaled to its bounds"
    return f"{_numbers(field)}, scaled to [{field.low[0]:g}, {field.high[0]:g}]"


def _numbers(field: Field) -> str:
    return f"{field.size:,} {field.dtype} {'number' if field.size == 1 else 'numbers'}"


def change_lines(changes: dict[str, Any]) -> list[str]:
    """The settings that differ from the last session's."""
    parts = [f"{key} from {each['from']} to {each['to']}" for key, each in changes.items()]
    return [printable(f"Changed: {', '.join(parts)}.")] if parts else []

"""Say, before training starts, how each field is treated and how the run will go."""

from __future__ import annotations

from outpace.config.schema import Config
from outpace.plan import Plan
from outpace.policies.contract import Network
from outpace.policies.distribution import UNBOUNDED
from outpace_worker.errors import printable
from outpace_worker.spec import CATEGORY, FLAGS, IMAGE, NUMBERS, Field

_MOST_FIELDS = 24


def describe(
    config: Config, network: Network, plan: Plan, is_native: bool, threaded: bool
) -> list[str]:
    spec = network.spec
    lines = [f"{field.name()}: {_observed(field, config)}" for field in spec.observations]
    lines += [f"{field.name('action')}: {_acted(field)}" for field in spec.actions]
    if len(lines) > _MOST_FIELDS:
        lines[_MOST_FIELDS:] = [f"and {len(lines) - _MOST_FIELDS} more fields"]
    if spec.frame_stack > 1 or spec.action_repeat > 1:
        lines.append(f"frame_stack {spec.frame_stack}, action_repeat {spec.action_repeat}")
    if spec.action_delay:
        lines.append(
            "action_delay 1: an action takes effect a step late, and is observed meanwhile"
        )
    parts = ["your encoder"] if network.encoder is not None else ["CNN"] if spec.images else []
    parts += ["x".join(map(str, network.hidden)) + " MLP"] if network.hidden else []
    engine = "compiled for" if plan.backend == "compiled" else "PyTorch on"
    envs = f"{plan.envs} env{'s' * (plan.envs > 1)}{' (native vector)' * is_native}"
    lines.append(
        f"PPO, {envs} in {_place(plan, threaded)}, {' + '.join(parts) or 'linear'}, "
        f"{engine} {plan.device}, seed {config.seed}"
    )
    return [printable(line) for line in lines]


def _place(plan: Plan, threaded: bool) -> str:
    if not plan.workers:
        return "this process"
    role = "actor" if plan.kind == "actors" else "worker"
    return f"{plan.workers} {role}{'s' * (plan.workers > 1)}{' (a thread each)' * threaded}"


def _observed(field: Field, config: Config) -> str:
    standardised = "standardised by running statistics"
    if field.kind == CATEGORY:
        return f"{_choices(field)}, one-hot"
    if field.kind == FLAGS:
        return f"{field.size} flags, as they are"
    if field.kind != IMAGE:
        return f"{_numbers(field)}, {standardised if config.normalize else 'as they are'}"
    height, width, channels = field.stored_shape
    order = {"HW": "", "HWC": ", channels last"}.get(field.axes, ", channels first")
    scaling = (
        standardised if config.normalize and field.stored_dtype != "uint8" else "scaled to 0-1"
    )
    return (
        f"{field.dtype} image {field.shape}{order}, "
        f"kept as {height}x{width}x{channels} {field.stored_dtype}, {scaling}"
    )


def _acted(field: Field) -> str:
    if field.kind != NUMBERS:
        return _choices(field) if field.kind == CATEGORY else f"{field.size} flags"
    if max(map(abs, field.low + field.high), default=0) >= UNBOUNDED:
        return f"{_numbers(field)}, scaled to their bounds where they have both"
    if len(set(zip(field.low, field.high, strict=True))) != 1:
        return f"{_numbers(field)}, each scaled to its bounds"
    return f"{_numbers(field)}, scaled to [{field.low[0]:g}, {field.high[0]:g}]"


def _numbers(field: Field) -> str:
    return f"{field.size:,} {field.dtype} number{'s' * (field.size != 1)}"


def _choices(field: Field) -> str:
    if field.size == 1:
        return f"one of {field.choices[0]} choices"
    return f"{field.size} choices among {sum(field.choices)} values"

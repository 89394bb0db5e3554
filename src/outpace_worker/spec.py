"""An env's observation and action spaces as plain data, which sets the layout of every array."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import mul
from typing import Any, NamedTuple, Sequence

import numpy as np

from outpace_worker.errors import UsageError

# The kinds of field: a Box, a Discrete or MultiDiscrete, a MultiBinary, and a Box of pixels.
NUMBERS, CATEGORY, FLAGS, IMAGE = "numbers", "category", "flags", "image"
FLOAT32_MAX = float(np.finfo(np.float32).max)  # The largest number that a rollout can hold.
NO_SIDE = -1
# The settings that name parts of the observation, and the attribute of a `Field` that each sets.
FIELD_FLAGS = {
    "critic_only": "is_critic_only",
    "entity_keys": "is_entities",
    "goal_keys": "is_goal",
}
_MAX_VALUES_SHOWN = 8


@dataclass(frozen=True)
class Field:
    """One leaf of an observation or action space."""

    path: tuple[str | int, ...]
    kind: str
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]  # One bound for each element. An image has one bound for all pixels.
    high: tuple[float, ...]
    axes: str = ""  # An image's axes in the env's order: Stack, Channel, Height, Width.
    resize: tuple[int, ...] = ()  # The height and width to store, if they differ from the env's.
    screen: tuple[int, ...] = ()  # Shape of the RGB screen that this grey image was made from.
    is_critic_only: bool = False
    is_entities: bool = False  # Its rows are a set, in any order. A row of zeros is padding.
    is_goal: bool = False  # It says which task to do.

    @property
    def key(self) -> str:
        """The path joined with dots. It is empty if the space is not a Dict or Tuple."""
        return ".".join(map(str, self.path))

    def name(self, root: str = "observation") -> str:
        return name_of(self.path, root)

    def element_name(self, flat_index: int) -> str:
        return self.name() + "".join(f"[{i}]" for i in np.unravel_index(flat_index, self.shape))

    def describe_space(self) -> str:
        """Return the field's space in Gymnasium's notation."""
        if self.kind == FLAGS:
            return f"MultiBinary({self.size if len(self.shape) == 1 else self.shape})"
        if self.kind != CATEGORY:
            low, high = (_format_values(bound, collapse=True) for bound in (self.low, self.high))
            return f"Box({low}, {high}, {self.shape}, {self.dtype})"
        starts = _format_values([int(low) for low in self.low], collapse=not self.shape)
        start = f", start={starts}" if any(self.low) else ""
        if not self.shape:
            return f"Discrete({self.choices[0]}{start})"
        return f"MultiDiscrete({_format_values(self.choices)}{start})"

    @property
    def size(self) -> int:
        return reduce(mul, self.shape, 1)  # Python 3.7 has no `math.prod`, and NumPy's is slow.

    @property
    def is_standardised(self) -> bool:
        """Statistics for each element would make an entity's place in the list matter."""
        return self.kind == NUMBERS and not self.is_entities

    @property
    def choices(self) -> list[int]:
        """The number of values that each element of a discrete field can take."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high)]

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        """An image's height, width and channels after preprocessing."""
        height, width = (self.shape[self.axes.index(axis)] for axis in "HW")
        channels = self.size // (height * width)
        height, width = self.resize or (height, width)
        return height, width, channels

    @property
    def stored_dtype(self) -> str:
        """Bytes are stored as bytes. Other images may hold depth, which needs more precision."""
        return "uint8" if self.dtype in ("uint8", "bool") else "float32"


class Role(NamedTuple):
    """Whose an agent slot is."""

    name: str  # A PettingZoo agent, or a Unity behaviour. It is empty if any agent may take it.
    policy: str
    side: int  # 0 or 1 in an env with two sides, and else `NO_SIDE`.


@dataclass(frozen=True)
class Spec:
    """An env's observations and actions, and how they are preprocessed.

    The observation fields other than images are concatenated into one float64 vector, followed by
    any team inputs, and the pending action if there is an action delay. An action is also one
    float64 vector, with its `NUMBERS` fields first.
    Checkpoints store the attributes below by name.
    """

    observations: tuple[Field, ...]
    actions: tuple[Field, ...]
    action_tree: Any  # An index into `actions`, or {"dict": [[key, tree]]} or {"tuple": [tree]}.
    action_repeat: int = 1
    frame_stack: int = 1
    action_delay: int = 0
    is_multi_agent: bool = False
    agents: int = 1  # The agent slots, and so the trajectories, of each env instance.
    spare_slots: int = 0  # The number of agent slots that usually do not act.
    is_endless: bool = False  # Whether only the agents' episodes end, and never the env's.
    has_goals: bool = False  # Whether episodes are relabelled with hindsight goals.
    has_expert: bool = False  # Whether each observation comes with an expert's action.
    text_paths: tuple[tuple[str | int, ...], ...] = ()  # Text fields, which are left out.
    roles: tuple[Role, ...] = ()  # For each agent slot.
    policies: tuple[tuple[str, Spec], ...] = ()  # If there are several. See `envs/policies.py`.
    is_turn_based: bool = False
    team_inputs: int = 0  # The numbers that the critic sees of an agent's team.

    @property
    def usual_agents(self) -> int:
        return self.agents - self.spare_slots

    @property
    def has_two_sides(self) -> bool:
        return bool(self.roles) and self.roles[0].side != NO_SIDE

    @property
    def policy_names(self) -> list[str]:
        """Those of the whole env, also in one policy's own Spec."""
        return list(dict.fromkeys(role.policy for role in self.roles))

    @property
    def actor_observations(self) -> tuple[Field, ...]:
        return tuple(field for field in self.observations if not field.is_critic_only)

    @property
    def has_critic_only(self) -> bool:
        return bool(self.team_inputs) or any(field.is_critic_only for field in self.observations)

    @property
    def env_vectors(self) -> list[Field]:
        """The fields of the observation vector that come from the env."""
        return [field for field in self.observations if field.kind != IMAGE]

    @property
    def env_vector_size(self) -> int:
        return sum(field.size for field in self.env_vectors)

    @property
    def vectors(self) -> list[Field]:
        """All fields of the observation vector, including any team inputs and pending action."""
        fields, size = self.env_vectors, self.team_inputs
        if size:
            bounds = (-math.inf,) * size, (math.inf,) * size
            fields.append(
                Field(("team",), NUMBERS, (size,), "float64", *bounds, is_critic_only=True)
            )
        pending = self.actions if self.action_delay else ()
        return fields + [replace(f, path=("pending_action", *f.path)) for f in pending]

    @property
    def images(self) -> list[Field]:
        return [field for field in self.observations if field.kind == IMAGE]

    @property
    def vector_size(self) -> int:
        return sum(field.size for field in self.vectors)

    @property
    def action_size(self) -> int:
        return sum(field.size for field in self.actions)

    @property
    def continuous_size(self) -> int:
        return sum(field.size for field in self.actions if field.kind == NUMBERS)

    @property
    def branches(self) -> list[int]:
        """The number of choices in each discrete part of an action."""
        return [n for field in self.actions if field.kind != NUMBERS for n in field.choices]

    @property
    def branch_lows(self) -> list[float]:
        """The lowest value of each discrete part of an action."""
        return [low for field in self.actions if field.kind != NUMBERS for low in field.low]

    def mismatch(self, env: Spec) -> str | None:
        """Return why a policy made for this spec cannot run on `env`, or None if it can."""
        for root, in_policy, in_env in (
            ("observation", self.observations, env.observations),
            ("action", self.actions, env.actions),
        ):
            if list(map(_signature, in_policy)) != list(map(_signature, in_env)):
                expected, actual = _describe(in_policy, root), _describe(in_env, root)
                return f"the policy has {expected}, but the env has {actual}"
        for key, flag in FIELD_FLAGS.items():
            ours, theirs = (
                [f.key for f in s.observations if getattr(f, flag)] for s in (self, env)
            )
            if ours != theirs:
                return f"the policy has {key}={ours}, not {theirs}"
        if self.team_inputs != env.team_inputs:
            return "the policy was trained with other teams"
        for key in ("frame_stack", "action_delay"):
            if getattr(self, key) != getattr(env, key):
                return f"the policy has {key}={getattr(self, key)}, not {getattr(env, key)}"
        return None

    def require_same_spaces(self, other: Spec, instance: int) -> None:
        """Raise unless `other`, the spec of another instance, matches this one."""
        if self.mismatch(other) or (other.actions, other.agents) != (self.actions, self.agents):
            raise UsageError(
                f"Env {instance} has other spaces than env 0: it has "
                f"{_describe(other.observations, 'observation')} and "
                f"{_describe(other.actions, 'action')}. "
                "Give every instance the same spaces, including their bounds."
            )

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for field in (*data["observations"], *data["actions"]):
            for bound in ("low", "high"):  # JSON has no infinity.
                field[bound] = [x if math.isfinite(x) else str(x) for x in field[bound]]
        return {**data, "policies": [[name, spec.to_json()] for name, spec in self.policies]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Spec:
        def restore(field: dict[str, Any]) -> Field:
            values: dict[str, Any] = {
                key: tuple(value) if isinstance(value, (list, tuple)) else value
                for key, value in field.items()
            }
            values.update({bound: tuple(map(float, field[bound])) for bound in ("low", "high")})
            return Field(**values)

        fields = {side: tuple(map(restore, data[side])) for side in ("observations", "actions")}
        text_paths = tuple(map(tuple, data.get("text_paths", ())))
        roles = tuple(Role(*role) for role in data.get("roles", ()))
        policies = tuple((name, cls.from_json(own)) for name, own in data.get("policies", ()))
        restored = {**fields, "text_paths": text_paths, "roles": roles, "policies": policies}
        return cls(**{**data, **restored})


def name_of(path: tuple[str | int, ...], root: str = "observation") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def spans(fields: Sequence[Field]) -> list[slice]:
    """Return the slice of each field in the vector that concatenates them."""
    ends = np.cumsum([field.size for field in fields], dtype=np.int64).tolist()
    return [slice(end - field.size, end) for field, end in zip(fields, ends)]


def _signature(field: Field) -> tuple[Any, ...]:
    """Return everything about a field that a network's inputs and outputs depend on."""
    if field.kind == IMAGE:
        return field.path, field.kind, field.stored_dtype, field.stored_shape
    return field.path, field.kind, field.choices if field.kind == CATEGORY else field.size


def _describe(fields: Sequence[Field], root: str) -> str:
    return ", ".join(
        f"{field.name(root)} as {field.describe_space()}"
        + (f" resized to {field.resize}" if field.resize else "")
        for field in fields
    )


def _format_values(values: Sequence[float], collapse: bool = False) -> str:
    """Format a short list. With `collapse`, a list of equal values is shown as one value."""
    texts = [f"{value:.7g}" for value in values]
    if collapse and len(set(texts)) == 1:
        return texts[0]
    if len(texts) > _MAX_VALUES_SHOWN:
        texts = [*texts[:_MAX_VALUES_SHOWN], f"... {len(texts)} in all"]
    return f"[{', '.join(texts)}]"

"""The replay buffer: a row for each observation, linked to the one before it.

A row also has the action that led to it and that action's reward. So it is complete when it is
written, and stacked frames and n-step returns are found by following the links.
"""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outpace.data.priorities import Priorities
from outpace.data.ring_buffer import Layout, Ring, read_arrays, write_arrays
from outpace.data.rollout import Rollout
from outpace.utils.files import PARTIAL, sync_folder
from outpace.utils.jit import Array, kernel
from outpace_worker.envs.hindsight import GOALS_PER_STEP, goal_spans
from outpace_worker.errors import EnvError
from outpace_worker.spec import NUMBERS, Spec, spans

_RELABELLED = {"step": ("i8",), "goal": ("i8",), "reward": ("f4",), "terminated": ("?",)}
_RELABELLED_SHARE = GOALS_PER_STEP / (GOALS_PER_STEP + 1)
_INDEX_BYTES = 40  # For each row: its successor, and its share of the sum tree.
_LARGEST_ERROR = 1e-3  # The most that float32's rounding may change an observation.
_NO_POSITIONS = np.zeros((2, 0, 0), np.int64)
_PRIORITIES = "priorities.safetensors"

log = logging.getLogger("outpace")


class StackedObs(NamedTuple):
    vectors: Array  # Raw, with shape (samples, frames, elements). The oldest frame is first.
    frames: list[Array]  # Each image's frames, oldest first.


class Sample(NamedTuple):
    indices: Array
    priority: Array
    obs: StackedObs
    action: Array
    reward: Array  # The discounted sum between `obs` and `next_obs`, which is up to n steps later.
    discount: Array  # For the value of `next_obs`. Zero if the episode terminated.
    next_obs: StackedObs
    next_invalid_actions: Array
    invalid_actions: Array
    # For a memory, `obs` holds whole sequences, side by side, and `next_obs` is empty. This has the
    # places in `obs` of each sample and of its next observation, with a column for each sequence.
    positions: Array
    expert_action: Array  # In the env's units, or NaN. It has no columns if there is no expert.


class Returns(NamedTuple):
    """How to add up a sample's rewards."""

    n_step: int
    gamma: float
    reward_clip: float
    reward_offset: float = 0.0  # It is subtracted first.

    def adjusted(self, rewards: Array) -> Array:
        return np.asarray((rewards - self.reward_offset).clip(-self.reward_clip, self.reward_clip))


class Replay:
    def __init__(self, spec: Spec, capacity: int) -> None:
        self.spec, self.capacity = spec, capacity
        self.steps = 0  # The steps that have been added or loaded.
        self._rows = Ring("rows", capacity, _layout(spec))
        self._columns = self._rows.columns
        self._relabelled = Ring(
            "relabelled", GOALS_PER_STEP * capacity if spec.has_goals else 1, _RELABELLED
        )
        self._successors = np.zeros(capacity, np.int64)
        self._priorities = Priorities(capacity)  # Zero where no whole step begins.
        self._top_priority = 1.0
        self._last_rows: dict[int, int] = {}  # The number of each trajectory's last row.

    def __len__(self) -> int:
        return min(self._rows.count, self.capacity)

    @property
    def can_sample(self) -> bool:
        return self._priorities.total > 0

    @staticmethod
    def row_bytes(spec: Spec) -> int:
        own, relabelled = (Ring("", 1, each).row_bytes for each in (_layout(spec), _RELABELLED))
        return own + _INDEX_BYTES + (GOALS_PER_STEP * relabelled if spec.has_goals else 0)

    @staticmethod
    def stored_rows(folder: Path) -> int:
        saved = _saved_priorities(folder)
        return len(saved["priorities"]) if saved else 0

    def add(self, rollout: Rollout) -> None:
        """Add a rollout. They must come in order, since each begins where the last one ended."""
        steps, trajectories = rollout.steps(), rollout["trajectory"]
        successors = rollout["successor"][steps]
        numbers = np.zeros(rollout.size, np.int64)
        firsts = np.setdiff1d(steps, successors, assume_unique=True)
        for row in firsts[~rollout["start"][firsts]].tolist():
            numbers[row] = self._last_rows.get(trajectories[row], 0)
        new = np.union1d(firsts[~self._rows.holds(numbers[firsts])], successors)
        numbers[new] = self._rows.next_numbers(len(new))
        self._last_rows.update(
            zip(trajectories[successors].tolist(), numbers[successors].tolist(), strict=True)
        )
        previous = np.arange(rollout.size)
        previous[successors] = steps
        observed, source_rows = rollout.observations, previous[new]

        vectors = observed.vector[new]
        self._refuse_fractions(vectors)
        if self._columns["vector"].dtype == np.float32 and _needs_float64(vectors):
            self._rows.widen("vector", np.float64)
        self._evict(numbers[new] % self.capacity)
        self._rows.append(
            {
                "previous": numbers[source_rows],  # The row itself, where there is none.
                "action": rollout.actions[source_rows],
                "reward": rollout["reward"][source_rows],
                "terminated": rollout["terminated"][source_rows],
                "forbidden": observed.invalid_actions[new],
                "vector": vectors,
                **({"expert": rollout.labels()[new]} if self.spec.has_expert else {}),
                **{f"image{i}": images[new] for i, images in enumerate(observed.images)},
            }
        )
        self._link(numbers[new])
        for row, relabelling in rollout.hindsight.items():
            self._add_relabelled(int(numbers[row]), relabelling)

    def sample(self, count: int, rng: np.random.Generator, returns: Returns) -> Sample:
        indices = self._priorities.sample(count, rng)
        swapped, records = self._sample_relabelled(count, rng)
        relabelled = {key: column[records] for key, column in self._relabelled.columns.items()}
        indices[swapped] = relabelled["step"] % self.capacity
        last, reward, discount = self._n_step_returns(indices, returns)
        if len(swapped):
            last[swapped] = self._following(indices[swapped])  # Later steps had another goal.
            reward[swapped] = returns.adjusted(relabelled["reward"])
            discount[swapped] = returns.gamma * ~relabelled["terminated"]
        obs, next_obs = self._stacked_obs(indices), self._stacked_obs(last)
        if len(swapped):
            achieved, desired = goal_spans(self.spec)
            goals = self._columns["vector"][relabelled["goal"] % self.capacity, None, achieved]
            obs.vectors[swapped, :, desired] = next_obs.vectors[swapped, :, desired] = goals
        sample = self._sample_of(indices, last, reward, discount, obs, next_obs, _NO_POSITIONS)
        sample.expert_action[swapped] = np.nan  # It was for another goal.
        return sample

    def sample_sequences(
        self, count: int, rng: np.random.Generator, returns: Returns, length: int
    ) -> Sample:
        """About `count` steps, in runs of `length` from one episode each. No goal is relabelled.

        No memory is stored, so a sequence begins up to `length` steps sooner, to rebuild it.
        """
        first = self._priorities.sample(math.ceil(count / length), rng)
        # The run may lie anywhere around the drawn step, so that every step is equally likely.
        wanted, found = rng.integers(length, size=len(first)), np.zeros(len(first), np.int64)
        for back in range(2 * length - 1):
            previous = self._columns["previous"][first]
            goes_back = (back < length + wanted) & (previous != self._rows.numbers[first])
            goes_back &= self._can_be_sampled(previous)
            first, found = np.where(goes_back, previous % self.capacity, first), found + goes_back
        chain = [first]
        for _ in range(2 * length + returns.n_step - 1):
            chain.append(self._following(chain[-1]))
        rows = np.stack(chain)
        steps = np.count_nonzero(rows[1:] != rows[:-1], axis=0)
        start, stop = np.maximum(found - wanted, 0), np.minimum(found - wanted + length, steps)
        depths = start + np.arange(length)[:, None] % (stop - start)  # A short run is repeated.
        next_depths = np.minimum(depths + returns.n_step, steps)
        positions = np.stack([depths, next_depths]) * len(first) + np.arange(len(first))
        indices = rows.ravel()[positions[0].ravel()]
        observations = self._stacked_obs(rows.ravel()), self._stacked_obs(indices[:0])
        return self._sample_of(
            indices, *self._n_step_returns(indices, returns), *observations, positions
        )

    def prioritize(self, indices: Array, priorities: Array) -> None:
        self._priorities[indices] = priorities
        self._top_priority = max(self._top_priority, float(priorities.max()))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for partial_file in folder.glob(f"*{PARTIAL}"):  # A killed process left these behind.
            partial_file.unlink()
        self._rows.save(folder)
        self._relabelled.save(folder)
        numbers = np.arange(self._rows.oldest, self._rows.count + 1)
        priorities = self._priorities[numbers % self.capacity].astype(np.float32)
        write_arrays(folder / _PRIORITIES, {"first": numbers[:1], "priorities": priorities})
        sync_folder(folder)

    def load(self, folder: Path) -> None:
        """Load every undamaged part of a saved replay into this empty one."""
        found = self._rows.load(folder)
        self._relabelled.load(folder)
        self._link(np.arange(self._rows.oldest, self._rows.count + 1))
        saved = _saved_priorities(folder)
        if saved and len(saved["first"]):
            numbers = saved["first"] + np.arange(len(saved["priorities"]))
            if np.count_nonzero(~self._rows.holds(numbers) & (numbers < self._rows.oldest)):
                log.warning(
                    "replay_size leaves room for %s of the %s observations, so the oldest go.",
                    *(f"{count:,}" for count in (self.capacity, min(found, len(numbers)))),
                )
            kept = self._can_be_sampled(numbers) & (saved["priorities"] > 0)
            if kept.any():
                self.prioritize(numbers[kept] % self.capacity, saved["priorities"][kept])

    def _following(self, indices: Array) -> Array:
        """Each row's successor, or the row itself if it has none."""
        successors = self._successors[indices]
        return np.where(successors > 0, successors % self.capacity, indices)

    def _n_step_returns(self, indices: Array, returns: Returns) -> tuple[Array, Array, Array]:
        """The row to bootstrap from, the discounted rewards up to it, and its discount."""
        columns = self._successors, self._columns["reward"], self._columns["terminated"]
        return _add_rewards(indices, *columns, returns.n_step, *map(float, returns[1:]))

    def _sample_of(
        self, indices: Array, last: Array, reward: Array, discount: Array,
        obs: StackedObs, next_obs: StackedObs, positions: Array,
    ) -> Sample:  # fmt: skip
        action = self._columns["action"][self._following(indices)]
        invalid_actions = self._columns["forbidden"]
        expert_actions = self._columns.get("expert", self._columns["action"][:, :0])
        return Sample(
            indices, self._priorities[indices], obs, action, reward, discount, next_obs,
            invalid_actions[last], invalid_actions[indices], positions, expert_actions[indices],
        )  # fmt: skip

    def _refuse_fractions(self, vectors: Array) -> None:
        if self._columns["vector"].dtype != np.uint8:
            return
        for row, column in np.argwhere(vectors != vectors.clip(0, 255).round())[:1].tolist():
            fields = zip(self.spec.vectors, spans(self.spec.vectors), strict=True)
            field, span = next((field, span) for field, span in fields if column < span.stop)
            raise EnvError(
                f"{field.element_name(column - span.start)} is {vectors[row, column]:g}, but it is "
                f"declared as {field.dtype}, which the replay keeps in a byte. "
                "Declare a float32 Box."
            )

    def _evict(self, indices: Array) -> None:
        """Stop sampling rows that will be overwritten, and rows whose frame stacks need them."""
        self._priorities[indices] = 0.0
        later = self._successors[indices]
        for _ in range(self.spec.frame_stack - 1):
            later = later[later > 0] % self.capacity
            self._priorities[later] = 0.0
            later = self._successors[later]
        self._successors[indices] = 0

    def _link(self, numbers: Array) -> None:
        """Make these new rows the successors of their previous rows, which can then be sampled."""
        rows, previous = self._rows, self._columns["previous"]
        numbers = numbers[rows.holds(numbers)]
        steps = previous[numbers % self.capacity]
        is_linked = (steps != numbers) & rows.holds(steps)
        steps = steps[is_linked]
        self.steps += len(steps)
        self._successors[steps % self.capacity] = numbers[is_linked]
        older, is_complete = steps, np.ones(len(steps), bool)
        for _ in range(self.spec.frame_stack - 1):
            older = previous[older % self.capacity]
            is_complete &= rows.holds(older)
        self._priorities[steps[is_complete] % self.capacity] = self._top_priority

    def _add_relabelled(self, last: int, relabelling: dict[str, Any]) -> None:
        """Store other goals for each step of the episode that ends in the row `last`."""
        episode = [last]
        for _ in relabelling["goal"]:  # An overwritten row becomes 0, which is no row's number.
            is_held = episode[-1] and self._rows.numbers[episode[-1] % self.capacity] == episode[-1]
            episode.append(self._columns["previous"][episode[-1] % self.capacity] if is_held else 0)
        numbers = np.array(episode[::-1])
        self._relabelled.append(
            {
                "step": numbers[:-1].repeat(GOALS_PER_STEP),
                "goal": numbers[1:][np.ravel(relabelling["goal"])],
                **{key: np.ravel(relabelling[key]) for key in ("reward", "terminated")},
            }
        )

    def _sample_relabelled(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Which samples to replace, and the indices of the relabelled steps that replace them."""
        ring = self._relabelled
        if not ring.count:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        numbers = rng.integers(ring.oldest, ring.count + 1, count)
        indices = numbers % ring.capacity
        is_complete = ring.holds(numbers) & self._rows.holds(ring.columns["goal"][indices])
        is_complete &= self._can_be_sampled(ring.columns["step"][indices])
        swapped = np.flatnonzero(is_complete & (rng.random(count) < _RELABELLED_SHARE))
        return swapped, indices[swapped]

    def _can_be_sampled(self, numbers: Array) -> Array:
        has_priority = self._priorities[numbers % self.capacity] > 0
        return np.asarray(self._rows.holds(numbers) & has_priority)

    def _stacked_obs(self, indices: Array) -> StackedObs:
        stack = [indices]
        for _ in range(self.spec.frame_stack - 1):
            stack.insert(0, self._columns["previous"][stack[0]] % self.capacity)
        images = (self._columns[f"image{i}"] for i in range(len(self.spec.images)))
        vectors = self._columns["vector"][np.stack(stack, axis=1)].astype(np.float64)
        return StackedObs(vectors, [frames[frame] for frames in images for frame in stack])


@kernel
def _add_rewards(
    indices: Array, successors: Array, rewards: Array, terminated: Array,
    n_step: int, gamma: float, clip: float, offset: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    last, total, discount = indices.copy(), np.zeros(len(indices)), np.ones(len(indices))
    for i in range(len(indices)):
        for _ in range(n_step):
            if not successors[last[i]]:
                break
            last[i] = successors[last[i]] % len(successors)
            total[i] += discount[i] * min(max(rewards[last[i]] - offset, -clip), clip)
            discount[i] *= 0.0 if terminated[last[i]] else gamma
    return last, total, discount


def _saved_priorities(folder: Path) -> dict[str, Array] | None:
    return read_arrays(folder / _PRIORITIES) if (folder / _PRIORITIES).exists() else None


def _layout(spec: Spec) -> Layout:
    return {
        "previous": ("i8",),
        "action": ("f4", spec.action_size),
        "reward": ("f4",),
        "terminated": ("?",),
        "forbidden": ("?", sum(spec.branches)),
        "vector": (_smallest_dtype(spec), spec.vector_size),
        **({"expert": ("f8", spec.action_size)} if spec.has_expert else {}),
        **{f"image{i}": (f.stored_dtype, *f.stored_shape) for i, f in enumerate(spec.images)},
    }


def _needs_float64(vectors: Array) -> bool:
    """Whether float32 would lose detail, as for a timestamp that is declared as float32."""
    errors = np.abs(vectors - vectors.astype(np.float32))
    if not errors.any():
        return False
    spreads = np.ptp(vectors, axis=0)
    return bool((errors > _LARGEST_ERROR).any() or ((errors > spreads / 16) & (spreads > 0)).any())


def _smallest_dtype(spec: Spec) -> str:
    """The smallest type that holds every value that the observation space declares."""

    def fit(numbers: tuple[str, ...], least: int, most: int) -> bool:
        return all(
            field.dtype in numbers
            if field.kind == NUMBERS
            else least <= min(field.low) and max(field.high) <= most
            for field in spec.vectors
            if field.size
        )

    if fit(("bool", "uint8"), 0, 255):
        return "u1"
    short = ("bool", "uint8", "int8", "uint16", "int16", "float16", "float32")
    return "f4" if fit(short, -(2**24), 2**24) else "f8"

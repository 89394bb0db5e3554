"""The replay buffer: a row for each observation, linked to the one before it.

A row also has the action that led to it and that action's reward. So it is complete when it is
written, and stacked frames and n-step returns are found by following the links.
"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outpace.data.priorities import Priorities
from outpace.data.ring_buffer import Layout, Ring, read_arrays, write_arrays
from outpace.data.rollout import Rollout
from outpace.utils.files import PARTIAL, sync_folder
from outpace.utils.jit import Array
from outpace_worker.envs.hindsight import GOALS_A_STEP, goal_spans
from outpace_worker.errors import EnvError
from outpace_worker.spec import NUMBERS, Spec, spans

_RELABELLED = {"step": ("i8",), "goal": ("i8",), "reward": ("f4",), "terminated": ("?",)}
_RELABELLED_SHARE = GOALS_A_STEP / (GOALS_A_STEP + 1)
_INDEX_BYTES = 40  # For each row: its successor, and its share of the tree of sums.
_LARGEST_ERROR = 1e-3  # That float32 may add to an observation.
_PRIORITIES = "priorities.safetensors"

log = logging.getLogger("outpace")


class Seen(NamedTuple):
    vectors: Array  # Raw, by sample and then by frame, oldest first.
    frames: list[Array]  # Image after image, and of each the oldest first.


class Sample(NamedTuple):
    places: Array
    chances: Array  # In proportion to how likely each was to be drawn.
    before: Seen
    action: Array
    reward: Array  # Discounted over the steps between `before` and `after`.
    discount: Array  # For the value of `after`. Zero if the episode terminated.
    after: Seen
    invalid_actions: Array  # After.


class Replay:
    def __init__(self, spec: Spec, capacity: int) -> None:
        self.spec, self.capacity = spec, capacity
        self.steps = 0  # That it has been given, or has loaded.
        self._rows = Ring("rows", capacity, _layout(spec))
        self._columns = self._rows.columns
        self._relabelled = Ring(
            "relabelled", GOALS_A_STEP * capacity if spec.has_goals else 1, _RELABELLED
        )
        self._successors = np.zeros(capacity, np.int64)
        self._priorities = Priorities(capacity)  # Zero where no whole step begins.
        self._top_priority = 1.0
        self._tails: dict[int, int] = {}  # Each stream's last row.

    def __len__(self) -> int:
        return min(self._rows.count, self.capacity)

    @property
    def has_a_step(self) -> bool:
        return self._priorities.total > 0

    @staticmethod
    def row_bytes(spec: Spec) -> int:
        own, relabelled = (Ring("", 1, each).row_bytes for each in (_layout(spec), _RELABELLED))
        return own + _INDEX_BYTES + GOALS_A_STEP * relabelled * spec.has_goals

    @staticmethod
    def stored_rows(folder: Path) -> int:
        saved = _saved_priorities(folder)
        return len(saved["priorities"]) if saved else 0

    def add(self, rollout: Rollout) -> None:
        """Rollouts must come in order: each begins with rows that the one before ended with."""
        steps, trajectories = rollout.steps(), rollout["trajectory"]
        reached = rollout["successor"][steps]
        numbers = np.zeros(rollout.size, np.int64)
        firsts = np.setdiff1d(steps, reached, assume_unique=True)
        for row in firsts[~rollout["start"][firsts]].tolist():
            numbers[row] = self._tails.get(trajectories[row], 0)
        new = np.union1d(firsts[~self._rows.holds(numbers[firsts])], reached)
        numbers[new] = self._rows.upcoming(len(new))
        self._tails.update(
            zip(trajectories[reached].tolist(), numbers[reached].tolist(), strict=True)
        )
        previous = np.arange(rollout.size)
        previous[reached] = steps
        observed, came_by = rollout.observations, previous[new]

        vectors = observed.vector[new]
        self._refuse_fractions(vectors)
        if self._columns["vector"].dtype == np.float32 and _needs_float64(vectors):
            self._rows.widen("vector", np.float64)
        self._give_up(numbers[new] % self.capacity)
        self._rows.append(
            {
                "previous": numbers[came_by],  # The row itself, where there is none.
                "action": rollout.actions[came_by],
                "reward": rollout["reward"][came_by],
                "terminated": rollout["terminated"][came_by],
                "forbidden": observed.invalid_actions[new],
                "vector": vectors,
                **{f"image{i}": images[new] for i, images in enumerate(observed.images)},
            }
        )
        self._link(numbers[new])
        for row, relabelling in rollout.hindsight.items():
            self._add_relabelled(int(numbers[row]), relabelling)

    def sample(
        self, count: int, rng: np.random.Generator, n_step: int, gamma: float, reward_clip: float
    ) -> Sample:
        columns, places = self._columns, self._priorities.draw(count, rng)
        swapped, records = self._draw_relabelled(count, rng)
        relabelled = {key: column[records] for key, column in self._relabelled.columns.items()}
        places[swapped] = relabelled["step"] % self.capacity
        following = self._successors[places] % self.capacity
        last, reward, discount = places, np.zeros(count), np.ones(count)
        for _ in range(n_step):
            goes_on = self._successors[last] > 0
            last = np.where(goes_on, self._successors[last] % self.capacity, last)
            reward += goes_on * discount * columns["reward"][last].clip(-reward_clip, reward_clip)
            discount *= np.where(goes_on, gamma * ~columns["terminated"][last], 1.0)
        last[swapped] = following[swapped]  # Later steps were aimed at another goal.
        reward[swapped] = relabelled["reward"].clip(-reward_clip, reward_clip)
        discount[swapped] = gamma * ~relabelled["terminated"]
        before, after = self._seen(places), self._seen(last)
        if len(swapped):
            achieved, desired = goal_spans(self.spec)
            goals = columns["vector"][relabelled["goal"] % self.capacity, None, achieved]
            before.vectors[swapped, :, desired] = after.vectors[swapped, :, desired] = goals
        action, invalid_actions = columns["action"][following], columns["forbidden"][last]
        chances = self._priorities[places]
        return Sample(places, chances, before, action, reward, discount, after, invalid_actions)

    def prioritize(self, places: Array, priorities: Array) -> None:
        self._priorities[places] = priorities
        self._top_priority = max(self._top_priority, float(priorities.max()))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for torn in folder.glob(f"*{PARTIAL}"):  # Left by a kill, and perhaps never named again.
            torn.unlink()
        self._rows.save(folder)
        self._relabelled.save(folder)
        numbers = np.arange(self._rows.oldest, self._rows.count + 1)
        priorities = self._priorities[numbers % self.capacity].astype(np.float32)
        write_arrays(folder / _PRIORITIES, {"first": numbers[:1], "priorities": priorities})
        sync_folder(folder)

    def load(self, folder: Path) -> None:
        """Into a new replay, whatever of a saved one is whole."""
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
            kept = self._can_be_drawn(numbers) & (saved["priorities"] > 0)
            if kept.any():
                self.prioritize(numbers[kept] % self.capacity, saved["priorities"][kept])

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

    def _give_up(self, places: Array) -> None:
        """These are about to be overwritten, and with them the older frames of a few more."""
        self._priorities[places] = 0.0
        later = self._successors[places]
        for _ in range(self.spec.frame_stack - 1):
            later = later[later > 0] % self.capacity
            self._priorities[later] = 0.0
            later = self._successors[later]
        self._successors[places] = 0

    def _link(self, numbers: Array) -> None:
        rows, previous = self._rows, self._columns["previous"]
        numbers = numbers[rows.holds(numbers)]
        steps = previous[numbers % self.capacity]
        is_linked = (steps != numbers) & rows.holds(steps)
        steps = steps[is_linked]
        self.steps += len(steps)
        self._successors[steps % self.capacity] = numbers[is_linked]
        older, is_whole = steps, np.ones(len(steps), bool)
        for _ in range(self.spec.frame_stack - 1):
            older = previous[older % self.capacity]
            is_whole &= rows.holds(older)
        self._priorities[steps[is_whole] % self.capacity] = self._top_priority

    def _add_relabelled(self, last: int, relabelling: dict[str, Any]) -> None:
        """Its lists have an entry for each step of the episode that ends in the row `last`."""
        episode = [last]
        for _ in relabelling["goal"]:  # What is overwritten already becomes 0, which none holds.
            is_held = episode[-1] and self._rows.numbers[episode[-1] % self.capacity] == episode[-1]
            episode.append(self._columns["previous"][episode[-1] % self.capacity] if is_held else 0)
        numbers = np.array(episode[::-1])
        self._relabelled.append(
            {
                "step": numbers[:-1].repeat(GOALS_A_STEP),
                "goal": numbers[1:][np.ravel(relabelling["goal"])],
                **{key: np.ravel(relabelling[key]) for key in ("reward", "terminated")},
            }
        )

    def _draw_relabelled(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Which samples to replace, and the places of the relabelled steps that replace them."""
        ring = self._relabelled
        if not ring.count:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        numbers = rng.integers(ring.oldest, ring.count + 1, count)
        places = numbers % ring.capacity
        is_whole = ring.holds(numbers) & self._rows.holds(ring.columns["goal"][places])
        is_whole &= self._can_be_drawn(ring.columns["step"][places])
        swapped = np.flatnonzero(is_whole & (rng.random(count) < _RELABELLED_SHARE))
        return swapped, places[swapped]

    def _can_be_drawn(self, numbers: Array) -> Array:
        has_priority = self._priorities[numbers % self.capacity] > 0
        return np.asarray(self._rows.holds(numbers) & has_priority)

    def _seen(self, places: Array) -> Seen:
        ages = [places]
        for _ in range(self.spec.frame_stack - 1):
            ages.insert(0, self._columns["previous"][ages[0]] % self.capacity)
        images = (self._columns[f"image{i}"] for i in range(len(self.spec.images)))
        vectors = self._columns["vector"][np.stack(ages, axis=1)].astype(np.float64)
        return Seen(vectors, [frames[age] for frames in images for age in ages])


def _saved_priorities(folder: Path) -> dict[str, Array] | None:
    return read_arrays(folder / _PRIORITIES) if (folder / _PRIORITIES).exists() else None


def _layout(spec: Spec) -> Layout:
    return {
        "previous": ("i8",),
        "action": ("f4", spec.action_size),
        "reward": ("f4",),
        "terminated": ("?",),
        "forbidden": ("?", sum(spec.branches)),
        "vector": (_narrowest(spec), spec.vector_size),
        **{f"image{i}": (f.stored_dtype, *f.stored_shape) for i, f in enumerate(spec.images)},
    }


def _needs_float64(vectors: Array) -> bool:
    """Envs return float64 in a float32 space. That matters only far from zero, as for a time."""
    errors = np.abs(vectors - vectors.astype(np.float32))
    if not errors.any():
        return False
    spreads = np.ptp(vectors, axis=0)
    return bool((errors > _LARGEST_ERROR).any() or ((errors > spreads / 16) & (spreads > 0)).any())


def _narrowest(spec: Spec) -> str:
    """The smallest type that holds all that the observation vector is declared to."""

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

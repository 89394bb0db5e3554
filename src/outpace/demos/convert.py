"""Give a recorded episode the preprocessing of live steps, and cut it into rollouts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from outpace.collect.validation import Bounds
from outpace.data.rollout import NO_ROW, Rollout
from outpace.evaluation.records import key_of
from outpace.nn.distribution import action_parts, in_policy_units
from outpace.utils.jit import Array
from outpace_worker.envs.actions import checked_rows
from outpace_worker.envs.masks import KEY, is_observed
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.errors import EnvError
from outpace_worker.spec import IMAGE, Field, Spec

_PIECE_STEPS = 1000  # Cloning draws whole rollouts, so a long episode would crowd out the others.
_MOST_FAR_ACTIONS = 0.5  # A controller may saturate, but with more the units are wrong.
_OTHER_ENV = "Use demonstrations from an env with the same spaces."


class Converter:
    """Its errors are `EnvError`s, since the same checks run on live steps."""

    def __init__(self, spec: Spec, rnn_size: int, uses_masks: bool) -> None:
        self._spec, self._rnn_size = replace(spec, has_expert=True), rnn_size
        self._uses_masks = uses_masks and bool(spec.branches)
        self._bounds = Bounds(spec)

    def rollouts(self, arrays: Mapping[str, Array]) -> list[Rollout]:
        """They follow each other along trajectory 0, as a collector's do."""
        spec, actions = self._spec, self._actions(arrays)
        observed = {
            field: self._observed(arrays, field, len(actions)) for field in spec.observations
        }
        ticks = min(map(len, observed.values())) - 1  # With no final observation, a step is lost.
        if ticks < 1:
            return []
        kept = np.append(np.arange(0, ticks, self._stride(arrays)), ticks)
        episode = self._empty_episode(len(kept))
        self._write_observations(episode, {field: each[kept] for field, each in observed.items()})
        if self._uses_masks and (masks := self._masks(arrays, observed)) is not None:
            known = kept[kept < len(masks)]
            episode.invalid_actions[: len(known)] = ~masks[known]
            episode.invalid_actions[episode.invalid_actions.all(axis=1)] = False
        labels = actions.copy()
        if arrays.get("is_last_action_lost", False):
            labels[-1] = np.nan
        if spec.action_delay:  # The policy sees each action, and chooses the next.
            pending = actions[np.minimum(kept, len(actions) - 1)]
            episode.observations.vector[:, -spec.action_size :] = actions = pending
            actions, labels = actions[1:], np.vstack([labels[kept[1:-1]], labels[:1] * np.nan])
        else:
            actions, labels = actions[kept[:-1]], labels[kept[:-1]]
        for vector in episode.observations.vector:
            self._bounds.check(vector)
        episode.actions[:-1] = in_policy_units(action_parts(spec), actions)
        episode.expert_actions[:-1], episode.expert_actions[-1] = labels, np.nan
        if "reward" in arrays:
            episode["reward"][:-1] = np.add.reduceat(_column(arrays, "reward", ticks), kept[:-1])
        if "terminated" in arrays:
            episode["terminated"][-2] = _column(arrays, "terminated", ticks)[-1]
        return _pieces(episode)

    def _actions(self, arrays: Mapping[str, Array]) -> Array:
        parts = [_array(arrays, "action", field) for field in self._spec.actions]
        for field, part in zip(self._spec.actions, parts, strict=True):
            if not (part.ndim and len(part)) or part.size != len(parts[0]) * field.size:
                raise _other_space(field, "action", part.shape[1:])
        rows = np.hstack([part.reshape(len(parts[0]), -1) for part in parts])
        clipped = checked_rows(self._spec, rows, "an action")
        ranges = action_parts(self._spec)["half_range"]
        if np.mean((np.abs(rows - clipped) > 2 * ranges).any(axis=1)) > _MOST_FAR_ACTIONS:
            raise EnvError(
                f"most of its actions are far outside the env's bounds, up to {abs(rows).max():g}. "
                "Give them in the env's units."
            )
        return clipped

    def _observed(self, arrays: Mapping[str, Array], field: Field, steps: int) -> Array:
        values, key = _array(arrays, "observation", field), key_of("observation", field.path)
        if not values.ndim or len(values) not in (steps, steps + 1):
            raise EnvError(f"{key} has shape {values.shape}, but there are {steps} actions.")
        final = arrays.get(f"final_{key}")
        if final is None or final.shape != values.shape[1:] or len(values) > steps:
            return values
        return np.concatenate([values, final[None]])

    def _stride(self, arrays: Mapping[str, Array]) -> int:
        """How many recorded steps make one of this run's."""
        repeat, is_atari = self._spec.action_repeat, self._spec.observations[0].screen
        # A record of format 1 does not say, and Atari's data sets have their frame skip already.
        recorded = int(arrays.get("action_repeat", repeat if "format" in arrays or is_atari else 1))
        if recorded < 1 or repeat % recorded:
            raise EnvError(
                f"it has action_repeat={recorded}, and this run has {repeat}. "
                f"Set action_repeat={recorded}, or record it again."
            )
        return repeat // recorded

    def _empty_episode(self, rows: int) -> Rollout:
        episode, indices = Rollout(self._spec, rows, self._rnn_size), np.arange(rows)
        episode.size = rows
        episode["successor"][:] = np.append(indices[1:], NO_ROW)
        episode["previous"][:] = np.maximum(indices - 1, 0)
        episode["start"][0] = True
        return episode

    def _write_observations(self, episode: Rollout, observed: Mapping[Field, Array]) -> None:
        fields = tuple(_as_recorded(field, each.shape[1:]) for field, each in observed.items())
        tree: dict[Any, Any] = {}
        for field, values in observed.items():
            node, path = tree, ("root", *field.path)
            for key in path[:-1]:
                node = node.setdefault(key, {})
            node[path[-1]] = values
        writer = ObservationWriter(replace(self._spec, observations=fields, text_paths=()))
        writer.to_all_rows(episode.observations)(tree["root"])

    def _masks(self, arrays: Mapping[str, Array], observed: Mapping[Field, Array]) -> Array | None:
        masks = arrays.get(KEY)
        if masks is None and is_observed(self._spec):
            parts = [each for field, each in observed.items() if field.path[:1] == (KEY,)]
            masks = np.hstack([part.reshape(len(part), -1) for part in parts])
        if masks is not None and masks.shape[1:] != (choices := sum(self._spec.branches),):
            raise EnvError(f"its action masks have shape {masks.shape[1:]}, not ({choices},).")
        return None if masks is None else masks != 0


def _array(arrays: Mapping[str, Array], root: str, field: Field) -> Array:
    if (key := key_of(root, field.path)) not in arrays:
        present = ", ".join(each for each in arrays if each.partition("/")[0] == root) or "none"
        raise EnvError(f"it has no {key}, which the env has. Its own are: {present}. {_OTHER_ENV}")
    if arrays[key].dtype.kind not in "biuf":
        raise EnvError(f"its {key} is not numbers. {_OTHER_ENV}")
    return arrays[key]


def _column(arrays: Mapping[str, Array], key: str, steps: int) -> Array:
    values = arrays[key].ravel()[:steps]
    is_a_column = arrays[key].size == max(arrays[key].shape, default=1)
    if (
        not is_a_column
        or len(values) < steps
        or values.dtype.kind not in "biuf"
        or not np.isfinite(values).all()
    ):
        raise EnvError(f"its {key} is not a number for each of its {steps} steps.")
    return values.astype(np.float64)


def _as_recorded(field: Field, shape: tuple[int, ...]) -> Field:
    """A record's images have their channels last, and may have been resized already."""
    if shape in (field.shape, field.screen or None) or (field.size == 1 and np.prod(shape) == 1):
        return field
    if field.kind != IMAGE or len(shape) != 3 or shape[2] != field.stored_shape[2]:
        raise _other_space(field, "observation", shape)
    if shape not in (field.stored_shape, replace(field, resize=()).stored_shape):
        raise EnvError(
            f"{field.name()} was recorded at {shape[0]}x{shape[1]}, and this run keeps it at "
            f"{'x'.join(map(str, field.stored_shape[:2]))}. Set image_size=[{shape[0]},{shape[1]}]."
        )
    resize = () if shape == field.stored_shape else field.resize
    return replace(field, shape=shape, axes="HWC", resize=resize, screen=())


def _other_space(field: Field, root: str, shape: tuple[int, ...]) -> EnvError:
    return EnvError(
        f"{field.name(root)} has shape {shape}, but the env has {field.describe_space()}. "
        + _OTHER_ENV
    )


def _pieces(episode: Rollout) -> list[Rollout]:
    """Each begins with the earlier frames that its first step needs."""
    pieces, history = [], episode.spec.frame_stack - 1
    for first in range(0, episode.size - 1, _PIECE_STEPS):
        start, stop = max(0, first - history), min(first + _PIECE_STEPS + 1, episode.size)
        piece = Rollout(episode.spec, stop - start, episode.rnn_state.shape[1])
        piece.size = stop - start
        for column, whole in zip(piece.columns, episode.columns, strict=True):
            column[:] = whole[start:stop]
        piece["previous"][:] = np.maximum(piece["previous"] - start, 0)
        piece["successor"][:] -= start
        piece["successor"][: first - start] = piece["successor"][-1] = NO_ROW
        pieces.append(piece)
    return pieces

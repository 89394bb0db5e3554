"""Check each observation and copy it into the slots at once, because envs reuse their arrays."""

from __future__ import annotations

import logging
from functools import reduce
from operator import getitem
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.image_writer import ImageWriter
from outpace_worker.envs.observation_checks import (
    as_array,
    wrong_shape,
)
from outpace_worker.envs.rounding import RoundingCheck
from outpace_worker.envs.slots import Observations, Slots
from outpace_worker.errors import EnvError
from outpace_worker.spec import NUMBERS, Field, Spec, name_of, spans

Write = Callable[[Any], None]
_MAX_EXACT_INTEGER = 2.0**53  # Float64 rounds larger integers.

log = logging.getLogger("outpace")


class ObservationWriter:
    """Makes the functions that write observations. Each warning is logged once between them."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._vectors = list(zip(spec.env_vectors, spans(spec.env_vectors)))
        self._images = [ImageWriter(field) for field in spec.images]
        self._rounding = {field.path: RoundingCheck(field.name()) for field in spec.env_vectors}
        self._first_texts: dict[tuple[str | int, ...], str] = {}
        self._changed_texts: set[tuple[str | int, ...]] = set()

    def to_row(self, target: Observations, row: int, is_for_actor: bool = False) -> Write:
        """Return a function that writes one env's observation."""
        writes = [
            self._vector_writer(field, target.vector[row, span].reshape(field.shape))
            for field, span in self._vectors
        ]
        writes += [each.to_image(array[row]) for each, array in zip(self._images, target.images)]
        return self._combine(writes, is_for_actor)

    def to_all_rows(self, target: Observations, is_for_actor: bool = False) -> Write:
        """Return a function that writes a vector env's batch of observations."""
        rows = len(target.vector)
        writes = [
            self._vector_writer(field, target.vector[:, span].reshape(rows, *field.shape))
            for field, span in self._vectors
        ]
        writes += [each.to_batch(array) for each, array in zip(self._images, target.images)]
        return self._combine(writes, is_for_actor)

    def to_final(self, slots: Slots, trajectory: int) -> Callable[[Any, Any], bool]:
        """Return a function that writes a final observation and returns whether it was valid.

        A terminal state is never bootstrapped from, so the previous observation can replace it.
        """
        write = self.to_row(slots.final, trajectory)

        def write_final(obs: Any, terminated: Any) -> bool:
            try:
                write(obs)
            except EnvError:
                if terminated:
                    slots.keep_as_final(trajectory)
                    return False
                if obs is None:
                    raise EnvError(
                        "a truncated step has no observation. Its value is needed, since the "
                        "episode could have gone on. Return it, or return terminated=True."
                    ) from None
                raise
            return True

        return write_final

    def _combine(self, writes: list[Write], is_for_actor: bool) -> Write:
        fields = self._spec.env_vectors + self._spec.images
        if not fields[0].path:
            return writes[0]
        wanted = [p for p in zip(fields, writes) if not (is_for_actor and p[0].is_critic_only)]

        def write(obs: Any) -> None:
            for field, write_field in wanted:
                write_field(_value_of(obs, field))
            for path in self._spec.text_paths:
                self._warn_if_text_changes(obs, path)

        return write

    def _warn_if_text_changes(self, obs: Any, path: tuple[str | int, ...]) -> None:
        """Leaving out a constant text loses nothing, but a text that changes may state the task."""
        try:
            texts = reduce(getitem, path, obs)
        except (LookupError, TypeError):
            return
        for text in map(str, texts if isinstance(texts, (list, tuple)) else [texts]):
            if text != self._first_texts.setdefault(path, text) and path not in self._changed_texts:
                self._changed_texts.add(path)
                log.warning(
                    "%s changes, but it is text, which the policy does not see. If it matters, "
                    "wrap the env to give it as numbers.",
                    name_of(path),
                )

    def _vector_writer(self, field: Field, target: np.ndarray[Any, Any]) -> Write:
        shape = target.shape
        accepted_dtype: object = object()  # An array of this dtype and shape needs no more checks.

        def write(value: Any) -> None:
            nonlocal accepted_dtype
            # Assignment alone would broadcast a wrong shape, and drop an imaginary part.
            if getattr(value, "dtype", None) is not accepted_dtype or value.shape != shape:
                array = as_array(value, field)
                if array.shape != shape and not (field.size == 1 and array.size == target.size):
                    raise wrong_shape(field, array.shape, shape)
                if isinstance(value, (np.ndarray, np.generic)) and value.dtype is array.dtype:
                    accepted_dtype = array.dtype
                value = array.reshape(shape)
            target[...] = value

        def write_large_integers(value: Any) -> None:
            write(value)
            if abs(target).max() >= _MAX_EXACT_INTEGER and np.isfinite(target).all():
                exact = as_array(value, field).reshape(-1, field.size).T
                self._rounding[field.path].see(exact, exact.astype(np.float64))

        is_int64 = field.kind == NUMBERS and field.dtype in ("int64", "uint64")
        if is_int64 and max(map(abs, field.low + field.high), default=0) >= _MAX_EXACT_INTEGER:
            return write_large_integers
        return write


def _value_of(obs: Any, field: Field) -> Any:
    try:
        for key in field.path:
            obs = obs[key]
    except (KeyError, IndexError, TypeError):
        raise EnvError(
            f"{field.name()} is missing. Return every field of the observation space at every step."
        ) from None
    return obs

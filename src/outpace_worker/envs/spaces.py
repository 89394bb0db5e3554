"""Read a Spec from an env's spaces.

Spaces are recognised by class name, because legacy gym's classes are not Gymnasium's. Custom spaces
from an interpreter with neither library are recognised by their attributes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from outpace_worker.errors import UsageError
from outpace_worker.spec import CATEGORY, FLAGS, IMAGE, NUMBERS, Field, Spec, name_of

_SUPPORTED = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
# An MLP learns a grid smaller than this faster than a CNN does.
_MIN_IMAGE_SIDE = 16
# A 2-D Box of floats must be larger to count as an image, because it may be a time series.
_MIN_FLOAT_IMAGE_SIDE = 32
_MAX_CHANNELS = 32


def read_spec(
    observation_space: Any, action_space: Any, image_size: tuple[int, int] | None = None
) -> Spec:
    observed = dict(_leaves(observation_space, ()))
    texts = tuple(path for path, space in observed.items() if _is_text(space))
    if texts and len(texts) == len(observed):
        raise UsageError(
            "The env observes only text, which Outpace cannot use. Wrap the env so that it gives "
            "numbers, such as token ids in a MultiDiscrete space."
        )
    observations = [
        _as_image(_field(space, path, "observation"), image_size)
        for path, space in observed.items()
        if path not in texts
    ]
    actions = [_field(space, path, "action") for path, space in _leaves(action_space, ())]
    actions.sort(key=lambda field: field.kind != NUMBERS)
    for root, fields in (("observation", observations), ("action", actions)):
        if not any(field.size for field in fields):
            raise UsageError(f"The env's {root} space is empty. Give it at least one value.")
    positions = {field.path: index for index, field in enumerate(actions)}
    tree = _tree(action_space, (), positions)
    return Spec(tuple(observations), tuple(actions), tree, text_paths=texts)


def _is_text(space: Any) -> bool:
    """Recognise Gymnasium's Text, and custom spaces of strings such as MiniGrid's mission."""
    return getattr(getattr(space, "dtype", None), "kind", "") in ("U", "S")


def _type_of(space: Any) -> str | None:
    classes = type(space).__mro__
    named = next((c.__name__ for c in classes if c.__name__ in _SUPPORTED), None)
    if named or any(c.__module__.startswith(("gym.", "gymnasium.")) for c in classes):
        return named
    if hasattr(space, "spaces"):
        return "Dict" if hasattr(space.spaces, "items") else "Tuple"
    attributes = (("nvec", "MultiDiscrete"), ("n", "Discrete"), ("low", "Box"))
    return next((name for attribute, name in attributes if hasattr(space, attribute)), None)


def _leaves(space: Any, path: tuple[str | int, ...]) -> list[tuple[tuple[str | int, ...], Any]]:
    """Return the path and the space of every leaf of a nested space."""
    space_type = _type_of(space) if hasattr(space, "spaces") else None
    if space_type == "Dict":
        # Sorted, so that a policy transfers between envs that list their keys in another order.
        children = sorted(_items(space), key=lambda item: str(item[0]))
    elif space_type == "Tuple":
        children = list(enumerate(space.spaces))
    else:
        return [(path, space)]
    return [leaf for key, child in children for leaf in _leaves(child, (*path, key))]


def _items(space: Any) -> list[tuple[Any, Any]]:
    """Return a Dict's items, with the keys converted to plain strings and integers for JSON."""
    items = []
    for key, child in space.spaces.items():
        if not isinstance(key, (str, int, np.integer)):
            raise UsageError(f"A Dict space has the key {key!r}. Use strings or integers as keys.")
        items.append((str.__str__(key) if isinstance(key, str) else int(key), child))
    return items


def _field(space: Any, path: tuple[str | int, ...], root: str) -> Field:
    space_type = _type_of(space)
    if space_type in (None, "Dict", "Tuple"):
        raise UsageError(
            f"The env's {name_of(path, root + '_space')} is a {type(space).__name__}, which "
            "Outpace cannot use. Wrap the env so that it has only these spaces: "
            f"{', '.join(_SUPPORTED)}."
        )
    if space_type == "Box":
        kind, low, high = NUMBERS, space.low, space.high
    elif space_type == "MultiBinary":
        kind, low, high = FLAGS, 0, 1
    else:
        count = space.n if space_type == "Discrete" else space.nvec
        low = np.asarray(getattr(space, "start", 0), np.int64)
        kind, high = CATEGORY, low + np.asarray(count, np.int64) - 1
    shape = getattr(space, "shape", None)
    shape = np.shape(high) if shape is None else tuple(int(n) for n in shape)
    low, high = (
        np.broadcast_to(np.asarray(bound, np.float64), shape).ravel() for bound in (low, high)
    )
    dtype = np.dtype(getattr(space, "dtype", np.float32 if kind == NUMBERS else np.int64)).name
    flags: dict[str, Any] = {key: getattr(space, key, False) for key in ("is_entities", "is_goal")}
    return Field(path, kind, shape, dtype, tuple(low.tolist()), tuple(high.tolist()), **flags)


def _as_image(field: Field, size: tuple[int, int] | None) -> Field:
    axes = _image_axes(field) if field.is_standardised else ""
    if not axes:
        return field
    image = replace(field, kind=IMAGE, axes=axes, low=(min(field.low),), high=(max(field.high),))
    if size is None or tuple(size) == image.stored_shape[:2]:
        return image
    return replace(image, resize=tuple(size))


def _image_axes(field: Field) -> str:
    shape = field.shape
    if len(shape) == 2:
        min_side = _MIN_IMAGE_SIDE if field.stored_dtype == "uint8" else _MIN_FLOAT_IMAGE_SIDE
        return "HW" if min(shape) >= min_side else ""
    if len(shape) not in (3, 4):
        return ""
    axes = ("CHW" if shape[-3] < shape[-1] else "HWC").rjust(len(shape), "S")
    sizes = dict(zip(axes, shape))
    fits = min(sizes["H"], sizes["W"]) >= _MIN_IMAGE_SIDE and sizes["C"] <= _MAX_CHANNELS
    return axes if fits else ""


def _tree(space: Any, path: tuple[Any, ...], positions: dict[tuple[Any, ...], int]) -> Any:
    if path in positions:
        return positions[path]
    if _type_of(space) == "Dict":
        items = _items(space)
        return {"dict": [[key, _tree(child, (*path, key), positions)] for key, child in items]}
    return {"tuple": [_tree(child, (*path, i), positions) for i, child in enumerate(space.spaces)]}

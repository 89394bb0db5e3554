"""Read an arena file of Animal-AI, in the spelling of any of its versions."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import Any

import yaml

from outpace.config import files
from outpace_worker.errors import UsageError, printable
from outpace_worker.simulators.top_down import RANDOM, Arena, ArenaFile, Item

_RENAMED = {"t": "timeLimit", "pass_mark": "passMark", "random_seed": "randomSeed"}
_LISTS = ("positions", "sizes", "rotations", "colors")


class _Slip(Exception):
    """A key that would else be passed over. Its text follows the file's name."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_multi_constructor("!", lambda loader, _, node: _plainly(loader, node))


def read(path: Path) -> ArenaFile:
    text, data = files.parsed(path, _Loader, "arena file")
    try:
        numbered = (data or {}).get("arenas") or {}
        listed = [numbered[number] for number in sorted(numbered, key=int)]
        arenas = tuple(map(_arena, listed))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else "has a value out of place"
        arenas = ()
    except _Slip as slip:
        raise UsageError(printable(f"The arena file {path} {slip}")) from None
    else:
        problem = "has no arenas"
    if not arenas:
        raise UsageError(
            f"The arena file {path} {problem}. Write it as `!ArenaConfig`, then `arenas:` with "
            "`0: !Arena`, whose `items:` each have a `name` and lists of `!Vector3`."
        )
    return ArenaFile(path.name, _respelt(text), arenas)


def _plainly(loader: Any, node: yaml.Node) -> Any:
    """Tags such as !Arena and !Vector3 only name the player's classes."""
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return (
        loader.construct_sequence(node, deep=True)
        if isinstance(node, yaml.SequenceNode)
        else node.value
    )


def _arena(given: dict[str, Any]) -> Arena:
    given = {_RENAMED.get(key, key): value for key, value in given.items()}
    _refuse_near_misses(given, ("items", *_RENAMED.values()))
    items = [item for entry in given.get("items") or () for item in _items(entry)]
    starts = tuple((item.x, item.z) for item in items if item.name == "Agent")
    placed = tuple(item for item in items if item.name != "Agent" and min(item.x, item.z) >= 0)
    return Arena(float(given.get("passMark") or 0), starts, placed)


def _items(entry: dict[str, Any]) -> list[Item]:
    """As many as its longest list has. What a shorter one leaves out is random."""
    _refuse_near_misses(entry, _LISTS)
    if not entry["name"]:
        raise _Slip("has an item with no name. Give it one, such as Wall.")
    lists = [entry.get(key) or [] for key in _LISTS]
    items = []
    for at in range(max(1, *map(len, lists))):
        place, size, degrees, colour = (each[at] if at < len(each) else None for each in lists)
        for triple, parts in (place, "xyz"), (size, "xyz"), (colour, "rgb"):
            if strays := [key for key in triple or () if str(key) not in tuple(parts)]:
                raise _Slip(
                    f"has {strays[0]!r} where a part of {entry['name']} should be one of "
                    f"{', '.join(parts)}. Write a decimal with a point, and a space after a colon."
                )
        x, z = (float(place.get(axis, 0)) if place else RANDOM for axis in "xz")
        sides = [float(size.get(axis, 0)) if size else RANDOM for axis in "xz"]
        width, depth = (1.0 if side < 0 else side for side in sides)
        rgb = tuple(min(255, int(float(colour.get(part, 0)))) for part in "rgb") if colour else None
        rgb = rgb if rgb and min(rgb) >= 0 else None
        items.append(
            Item(str(entry["name"]), x, z, width, depth, max(0.0, float(degrees or 0)), rgb)
        )
    return items


def _refuse_near_misses(given: dict[str, Any], known: tuple[str, ...]) -> None:
    """Other unknown keys pass, since each version of the player adds some."""
    for key in given.keys() - known:
        if meant := difflib.get_close_matches(str(key), known, n=1, cutoff=0.87):
            raise _Slip(f"has the key {key!r}. Did you mean {meant[0]!r}?")


def _respelt(text: str) -> str:
    """With today's names for each arena's keys, and all else as it was."""
    root: Any = yaml.compose(text, _Loader)
    arenas = next(value for key, value in root.value if key.value == "arenas")
    keys = {key.start_mark.index: key for _, arena in arenas.value for key, _ in arena.value}
    for start, key in sorted(keys.items(), reverse=True):
        if key.value in _RENAMED:
            text = text[:start] + _RENAMED[key.value] + text[key.end_mark.index :]
    return text

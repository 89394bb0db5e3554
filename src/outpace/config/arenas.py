"""Read and check an Animal-AI arena file, with the key names of any Animal-AI version."""

from __future__ import annotations

from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml

from outpace.config import files
from outpace_worker.errors import UsageError, printable, suggest
from outpace_worker.simulators.arena_file import RANDOM, SIDE, Arena, ArenaFile, Item

_RENAMED = {"t": "timeLimit", "pass_mark": "passMark", "random_seed": "randomSeed"}
_LISTS = ("positions", "sizes", "rotations", "colors")
# The keys that player 4.4 reads (YAMLclasses.cs).
_FILE_KEYS = (
    "arenas", "randomizeArenas", "showNotification", "canResetEpisode", "canChangePerspective",
)  # fmt: skip
_ARENA_KEYS = ("items", *_RENAMED.values(), "blackouts", "mergeNextArena", "episodeEnd")
_ITEM_KEYS = (
    "name", *_LISTS, "skins", "frozenAgentDelays", "teams", "zone", "symbolNames", "delays",
    "initialValues", "finalValues", "changeRates", "spawnCounts", "spawnColors", "ripenTimes",
    "timesBetweenSpawns", "doorDelays", "timesBetweenDoorOpens", "moveDurations", "resetDurations",
    "spawnProbability", "rewardNames", "rewardWeights", "rewardSpawnPos", "maxRewardCounts",
    "spawnedRewardSize", "triggerZoneID", "zoneVisibility", "operations",
)  # fmt: skip
_CUT = "\0"  # Marks where to split the text. Valid YAML cannot contain this character.


class _ArenaError(Exception):
    """A mistake in the file. The message completes the sentence "The arena file NAME ..."."""


class _ArenaLoader(yaml.SafeLoader):
    pass


_ArenaLoader.add_multi_constructor("!", lambda loader, _, node: _construct_untagged(loader, node))


def read(path: Path) -> ArenaFile:
    text, data = files.load_file(path, _ArenaLoader, "arena file")
    try:
        if arenas := _arenas((data or {}).get("arenas") or {}):
            _check_keys(data, _FILE_KEYS)
            fragments = _fragments(text, len(arenas))
            return ArenaFile(path.name, fragments, arenas, _flag(data, "randomizeArenas"))
        problem = "has no arenas"
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else "has a value out of place"
    except _ArenaError as error:
        raise UsageError(printable(f"The arena file {path} {error}")) from None
    raise UsageError(
        f"The arena file {path} {problem}. Write it as `!ArenaConfig`, then `arenas:` with "
        "`0: !Arena`, whose `items:` each have a `name` and lists of `!Vector3`."
    )


def _construct_untagged(loader: Any, node: yaml.Node) -> Any:
    """Ignore tags such as !Arena and !Vector3, which only name the player's classes."""
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value


def _arenas(numbered: dict[Any, Any]) -> tuple[Arena, ...]:
    """Return the arenas in the player's order."""
    by_number: dict[int, Arena] = {}
    for entry, (key, data) in enumerate(numbered.items()):
        number = int(key)
        if number < 0 or number in by_number:  # The player renumbers such an arena.
            number = max(by_number, default=-1) + 1
        by_number[number] = _arena(entry, data)
    arenas = tuple(by_number[number] for number in sorted(by_number))
    if arenas and arenas[-1].merges:
        raise _ArenaError(
            "has mergeNextArena in its last arena. Remove that, or add an arena after it."
        )
    return arenas


def _arena(entry: int, data: dict[str, Any]) -> Arena:
    data = {_RENAMED.get(key, key): value for key, value in data.items()}
    _check_keys(data, _ARENA_KEYS)
    listed = [(section, _items(section)) for section in data.get("items") or ()]
    agents = [_starts(section, items) for section, items in listed if section["name"] == "Agent"]
    others = [item for section, items in listed if section["name"] != "Agent" for item in items]
    return Arena(
        entry,
        pass_mark=float(data.get("passMark") or 0),
        merges=_flag(data, "mergeNextArena"),
        agents=len(agents) or 1,
        starts=tuple(start for starts in agents for start in starts),
        items=tuple(item for item in others if min(item.x, item.z) >= 0),
    )


def _starts(agent: dict[str, Any], items: list[Item]) -> list[tuple[float, float]]:
    """Return where an agent may start. An Agent item is one agent, however many positions."""
    if not agent.get("positions"):
        raise _ArenaError(
            "has an Agent with no position. For a random start, give it "
            "`positions: [!Vector3 {x: -1, y: 0, z: -1}]`."
        )
    starts = [(item.x, item.z) for item in items[: len(agent["positions"])]]
    if any(coordinate in (0, SIDE) for start in starts for coordinate in start):
        starts.append((1.0, 1.0))  # The player moves a start on the edge to this position.
    return starts


def _flag(data: dict[str, Any], key: str) -> bool:
    value = str(data.get(key) or False).lower()
    if value not in ("true", "false"):
        raise _ArenaError(f"has {data[key]!r} for {key}. Write true or false.")
    return value == "true"


def _items(section: dict[str, Any]) -> list[Item]:
    """Return one item for each value of the longest list. Missing values are random."""
    if not section["name"]:
        raise _ArenaError("has an item with no name. Give it one, such as Wall.")
    _check_keys(section, _ITEM_KEYS)
    rows = list(zip_longest(*(section.get(key) or [] for key in _LISTS)))
    return [_item(str(section["name"]), *row) for row in rows or [()]]


def _item(
    name: str, position: Any = None, size: Any = None, degrees: Any = None, color: Any = None
) -> Item:
    for vector, parts in (position, "xyz"), (size, "xyz"), (color, "rgb"):
        if unknown := [key for key in vector or () if str(key) not in tuple(parts)]:
            raise _ArenaError(
                f"has {unknown[0]!r} where a part of {name} should be one of "
                f"{', '.join(parts)}. Write a decimal with a point, and a space after a colon."
            )
    x, z = (float(position.get(axis, 0)) if position else RANDOM for axis in "xz")
    sides = [float(size.get(axis, 0)) if size else RANDOM for axis in "xz"]
    width, depth = (1.0 if side < 0 else side for side in sides)
    rgb = tuple(min(255, int(float(color.get(part, 0)))) for part in "rgb") if color else None
    if rgb and min(rgb) < 0:  # A negative value means a random colour.
        rgb = None
    return Item(name, x, z, width, depth, max(0.0, float(degrees or 0)), rgb)


def _check_keys(data: dict[str, Any], known: tuple[str, ...]) -> None:
    """Report an unknown key here, since the player would report it only in its own log."""
    for key in data:
        if key not in known:
            fix = suggest(str(key), known) or f" It knows: {', '.join(known)}."
            raise _ArenaError(f"has a key that the player does not know, {key!r}.{fix}")


def _fragments(text: str, count: int) -> tuple[str, ...]:
    """Split the text at the arena numbers. Update old key names and turn `randomizeArenas` off."""
    root: Any = yaml.compose(text, _ArenaLoader)
    sections = {key.value: value for key, value in root.value}
    numbered = sections["arenas"].value
    if len(numbered) != count:
        raise _ArenaError("gives two arenas the same number. Number them 0, 1, 2 and so on.")
    edits = {number: _CUT for number, _ in numbered}
    keys = (key for _, arena in numbered for key, _ in arena.value)
    edits |= {key: _RENAMED[key.value] for key in keys if key.value in _RENAMED}
    if (switch := sections.get("randomizeArenas")) and switch.value:
        edits[switch] = "false"
    for node in sorted(edits, key=lambda node: node.start_mark.index, reverse=True):
        text = text[: node.start_mark.index] + edits[node] + text[node.end_mark.index :]
    return tuple(text.split(_CUT))

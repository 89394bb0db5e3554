"""Read an arena file of Animal-AI, in the spelling of any of its versions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from outpace.config import files
from outpace_worker.errors import UsageError, printable, suggest
from outpace_worker.simulators.arena_file import RANDOM, SIDE, Arena, ArenaFile, Item

_RENAMED = {"t": "timeLimit", "pass_mark": "passMark", "random_seed": "randomSeed"}
_LISTS = ("positions", "sizes", "rotations", "colors")
# All that player 4.4 reads (YAMLclasses.cs).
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
_CUT = "\0"  # YAML allows it nowhere.


class _Slip(Exception):
    """A mistake in the file. Its text follows the file's name."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_multi_constructor("!", lambda loader, _, node: _plainly(loader, node))


def read(path: Path) -> ArenaFile:
    text, data = files.parsed(path, _Loader, "arena file")
    try:
        if arenas := _arenas((data or {}).get("arenas") or {}):
            _refuse_unknown_keys(data, _FILE_KEYS)
            fragments = _fragments(text, len(arenas))
            return ArenaFile(path.name, fragments, arenas, _flag(data, "randomizeArenas"))
        problem = "has no arenas"
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else "has a value out of place"
    except _Slip as slip:
        raise UsageError(printable(f"The arena file {path} {slip}")) from None
    raise UsageError(
        f"The arena file {path} {problem}. Write it as `!ArenaConfig`, then `arenas:` with "
        "`0: !Arena`, whose `items:` each have a `name` and lists of `!Vector3`."
    )


def _plainly(loader: Any, node: yaml.Node) -> Any:
    """Tags such as !Arena and !Vector3 only name the player's classes."""
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return (
        loader.construct_sequence(node, deep=True)
        if isinstance(node, yaml.SequenceNode)
        else node.value
    )


def _arenas(numbered: dict[Any, Any]) -> tuple[Arena, ...]:
    """In the player's order. It gives an arena whose number is negative or taken the next one."""
    by_number: dict[int, Arena] = {}
    for entry, (key, given) in enumerate(numbered.items()):
        number = int(key)
        if number < 0 or number in by_number:
            number = max(by_number, default=-1) + 1
        by_number[number] = _arena(entry, given)
    arenas = tuple(by_number[number] for number in sorted(by_number))
    if arenas and arenas[-1].merges:
        raise _Slip("has mergeNextArena in its last arena. Remove that, or add an arena after it.")
    return arenas


def _arena(entry: int, given: dict[str, Any]) -> Arena:
    given = {_RENAMED.get(key, key): value for key, value in given.items()}
    _refuse_unknown_keys(given, _ARENA_KEYS)
    listed = [(each, _items(each)) for each in given.get("items") or ()]
    agents = [_starts(each, items) for each, items in listed if each["name"] == "Agent"]
    others = [item for each, items in listed if each["name"] != "Agent" for item in items]
    return Arena(
        entry,
        pass_mark=float(given.get("passMark") or 0),
        merges=_flag(given, "mergeNextArena"),
        agents=len(agents) or 1,
        starts=tuple(start for starts in agents for start in starts),
        items=tuple(item for item in others if min(item.x, item.z) >= 0),
    )


def _starts(agent: dict[str, Any], items: list[Item]) -> list[tuple[float, float]]:
    """An Agent item is one agent, which starts at any one of its positions."""
    if not agent.get("positions"):
        raise _Slip(
            "has an Agent with no position. For a random start, give it "
            "`positions: [!Vector3 {x: -1, y: 0, z: -1}]`."
        )
    starts = [(item.x, item.z) for item in items[: len(agent["positions"])]]
    is_on_an_edge = any(axis in (0, SIDE) for start in starts for axis in start)
    return starts + [(1.0, 1.0)] * is_on_an_edge  # The player moves such a start to there.


def _flag(given: dict[str, Any], key: str) -> bool:
    value = str(given.get(key) or False).lower()
    if value not in ("true", "false"):
        raise _Slip(f"has {given[key]!r} for {key}. Write true or false.")
    return value == "true"


def _items(entry: dict[str, Any]) -> list[Item]:
    """As many as its longest list has. What a shorter one leaves out is random."""
    if not entry["name"]:
        raise _Slip("has an item with no name. Give it one, such as Wall.")
    _refuse_unknown_keys(entry, _ITEM_KEYS)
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


def _refuse_unknown_keys(given: dict[str, Any], known: tuple[str, ...]) -> None:
    """The player would reject the whole file, and say so only in its own log."""
    for key in given:
        if key not in known:
            fix = suggest(str(key), known) or f" It knows: {', '.join(known)}."
            raise _Slip(f"has a key that the player does not know, {key!r}.{fix}")


def _fragments(text: str, count: int) -> tuple[str, ...]:
    """The text around the arenas' numbers, with today's key names and `randomizeArenas` off."""
    root: Any = yaml.compose(text, _Loader)
    sections = {key.value: value for key, value in root.value}
    numbered = sections["arenas"].value
    if len(numbered) != count:
        raise _Slip("gives two arenas the same number. Number them 0, 1, 2 and so on.")
    edits = {number: _CUT for number, _ in numbered}
    keys = (key for _, arena in numbered for key, _ in arena.value)
    edits |= {key: _RENAMED[key.value] for key in keys if key.value in _RENAMED}
    if (switch := sections.get("randomizeArenas")) and switch.value:
        edits[switch] = "false"
    for node in sorted(edits, key=lambda node: node.start_mark.index, reverse=True):
        text = text[: node.start_mark.index] + edits[node] + text[node.end_mark.index :]
    return tuple(text.split(_CUT))

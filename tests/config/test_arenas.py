"""Animal-AI's arena files."""

from pathlib import Path

import numpy as np
import pytest

import outpace
from outpace.config import arenas
from outpace_worker.simulators.top_down import PIXELS, SIDE, draw
from standins import ARENA


def arena_of(text):
    Path("arena.yaml").write_text(text)
    return arenas.read(Path("arena.yaml"))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("name: Wall, positions: [!Vector3 {x: 10,5, z: 2}]", "has 5 .*decimal with a point"),
        ("name: Wall, colors: [!RGB {r:1, g: 2}]", "has 'r:1'"),
        ("name: Wall, position: []", "'position'. Did you mean 'positions'"),
        ("name: , sizes: []", "an item with no name"),
        ("name: Wall, opacity: [1]", "does not know, 'opacity'. It knows: name, positions"),
        ("name: Agent, skins: [panda]", "an Agent with no position. For a random start"),
    ],
)
def test_a_mistake_in_an_item_is_reported(item, message):
    with pytest.raises(outpace.UsageError, match=message):
        arena_of(ARENA + f"    - !Item {{{item}}}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARENA + "randomiseArenas: true", "Did you mean 'randomizeArenas'"),
        (ARENA + "randomizeArenas: often", "Write true or false"),
        (ARENA + "    lights: 3", "does not know, 'lights'"),
        (ARENA + "    mergeNextArena: true", "mergeNextArena in its last arena"),
        (ARENA + ARENA.partition("arenas:\n")[2], "two arenas the same number"),
    ],
)
def test_a_file_that_the_player_cannot_play_is_refused(text, message):
    with pytest.raises(outpace.UsageError, match=message):
        arena_of(text)


def test_an_agents_positions_are_alternative_starts_and_each_agent_item_is_an_agent():
    agent = "    - !Item {name: Agent, positions: [!Vector3 {x: 5, z: 5}, !Vector3 {x: 9, z: 9}]}\n"
    (arena,) = arena_of(ARENA + agent).arenas
    assert (arena.agents, arena.starts) == (2, ((20, 20), (5, 5), (9, 9)))


def test_keys_that_only_the_player_knows_pass():
    keys = "name: Wall, skins: [], spawnColors: [], symbolNames: [], delays: [], ripenTimes: []"
    assert arena_of(ARENA + f"    - !Item {{{keys}}}\n").arenas == arena_of(ARENA).arenas


def test_an_old_arena_gets_new_key_names_and_nothing_else_changes():
    old = "# t: is the time\n" + ARENA
    new = old.replace(" t: 40", " timeLimit: 40").replace("pass_mark", "passMark")
    assert arena_of(old) == arena_of(new)
    assert arena_of(old).text == new


def test_the_view_from_above_has_each_item_and_the_agent_in_its_place():
    wall = """\
    - !Item
      name: Wall
      positions: [!Vector3 {x: 10, y: 0, z: 10}, !Vector3 {x: -1, y: 0, z: 5}]
      sizes: [!Vector3 {x: 1, y: 2, z: 12}]
      rotations: [45]
      colors: [!RGB {r: 1, g: 2, b: 3}]
"""
    frame = draw(arena_of(ARENA + wall).arenas[0], [(31.0, 0.5, 4.0)])

    def at(x, z):
        return frame[int((1 - z / SIDE) * PIXELS), int(x / SIDE * PIXELS)]

    assert at(13, 13).tolist() == at(7, 7).tolist() == [1, 2, 3]  # Turned clockwise from z.
    assert at(7, 13).tolist() == at(20, 20).tolist() == at(0.1, 5).tolist() == at(39, 39).tolist()
    assert (np.argmax(at(20, 27)), np.argmax(at(31, 4))) == (1, 2)  # Green food, a blue agent.


@pytest.mark.parametrize("text", ["", "arenas:", "arenas: {0: 5}", ARENA.replace("name:", "nam:")])
def test_a_bad_arena_gets_the_form_that_it_should_have(text):
    with pytest.raises(outpace.UsageError, match=r"arena.yaml has .* Write it as `!ArenaConfig`"):
        arena_of(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_player_gets_the_same_text_from_a_file_with_a_byte_order_mark(encoding):
    expected = arena_of(ARENA).text
    Path("arena.yaml").write_text(ARENA, encoding=encoding)
    assert arenas.read(Path("arena.yaml")).text == expected

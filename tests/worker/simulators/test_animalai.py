"""Animal-AI's real client, against a stand-in player."""

import os
from pathlib import Path

import numpy as np
import pytest

import outpace
import standins
from outpace.collect.worker_pool import WorkerPool
from outpace_worker.envs.slots import ENDED
from simulated import (
    assert_conforms_and_is_examined,
    assert_none_is_left,
    killing_at,
    logged,
    open_workers,
    real_client,
    stepped,
)

pytestmark = pytest.mark.integration
EASY, HARD, MERGED = "passMark: 0", "passMark: 5", "passMark: 0, mergeNextArena: true"


@pytest.fixture
def animal(monkeypatch):
    python = real_client("animalai", monkeypatch)
    Path("arena.yml").write_text(standins.ARENA, "utf-16")
    player = standins.program("Game.x86_64", "animalai", "unity_player.py")
    return f"animalai:{player}", python, {"arena": "arena.yml"}


def test_finding_food_is_learnt_despite_a_crash(animal, train):
    env, python, args = animal
    args |= {"camera": False}
    # Random play rarely finds the food, so the first steps must not depend on timing.
    settings = {"steps": 20_000, "envs": 2, "deterministic": True, "callback": killing_at(10_000)}
    run = train(env, python=python, env_arg=args, **settings)
    assert (run.restarts, run.info["passed"] > 0.9) == (1, True)
    assert outpace.evaluate(run).mean_return > 0.6
    assert {entry["target_frame_rate"] for entry in logged("target_frame_rate")} == {-1}
    assert_none_is_left()


def test_the_top_down_view_shows_the_current_arena_and_step(animal):
    env, python, _ = animal
    second = standins.ARENA.partition("arenas:\n")[2].replace("0: !", "1: !").replace("20", "8")
    Path("arena.yml").write_text(standins.ARENA + second)
    with open_workers(env, python, arena="arena.yml", rays=3) as workers:
        shapes = {field.path[0]: field.shape for field in workers.spec.observations}
        assert shapes == {"camera": (3, 84, 84), "rays": (14,), "state": (7,)}
        pool, foods = WorkerPool(workers, lock_step=True), set()
        pool.reset(0)
        for _ in range(100):
            (frame,), (x, _, z) = pool.call("render"), pool.slots.current.vector[0, -3:]
            rows, columns = np.nonzero(frame[:, :, 2] > 200)
            assert (columns.mean() / 6, 40 - rows.mean() / 6) == pytest.approx((x, z), abs=0.3)
            if stepped(pool, [1, 1]) & ENDED:  # In both arenas the food is north of the start.
                food = np.nonzero(pool.call("render")[0][:, :, 1] == 180)[1].mean() / 6
                assert round(food) == pool.slots.current.vector[0, -3]
                foods.add(round(food))
    assert foods == {8, 20}


def arena_file(*arenas, header=""):
    """Each arena is a number and its keys. They differ in where their food is."""
    text = f"!ArenaConfig\n{header}\narenas:\n"
    for index, (number, keys) in enumerate(arenas):
        text += f"""  {number}: !Arena
    {{t: 40, {keys}, items: [
      !Item {{name: Agent, positions: [!Vector3 {{x: 20, y: 0, z: 20}}]}},
      !Item {{name: GoodGoal, positions: [!Vector3 {{x: {19 + index / 2}, y: 0, z: 26}}]}}]}}
"""
    return text


@pytest.mark.parametrize(
    ("arenas", "header"),
    [
        ([(0, EASY), (1, HARD), (2, EASY), (3, HARD)], "randomizeArenas: true"),
        ([(0, HARD), (-1, EASY), (-2, HARD)], ""),
        ([(0, MERGED), (1, MERGED), (2, HARD), (3, EASY)], ""),
        ([(0, MERGED), (1, HARD), (2, EASY), (3, EASY)], "randomizeArenas: true"),
    ],
    ids=["random", "negative", "merged", "merged and random"],
)
def test_the_view_and_the_pass_mark_follow_the_current_arena(arenas, header, animal):
    env, python, _ = animal
    Path("arena.yml").write_text(arena_file(*arenas, header=header))
    with open_workers(env, python, arena="arena.yml", camera=False, args="--aimed") as workers:
        pool, played = WorkerPool(workers, lock_step=True), set()
        pool.reset(0)
        for _ in range(80):
            food = 100 * pool.slots.current.vector[0, -2]
            columns = np.nonzero(pool.call("render")[0][:, :, 1] == 180)[1]
            assert (columns.mean() + 0.5) / 6 == pytest.approx(food, abs=0.2)
            played.add(index := round(2 * (food - 19)))
            if stepped(pool, [1, 0]) & ENDED:
                assert pool.slots.final_info[0]["passed"] == (arenas[index][1] == EASY)
    assert len(played) == len(arenas)


def test_the_players_own_log_is_discarded_unless_it_is_asked_for(animal, train):
    env, python, args = animal
    others = Path("ObservationLogs/Observations_of_another_player.csv")
    others.parent.mkdir()
    others.write_text("kept")
    blocks = []

    def measure(_):
        descriptors = Path(f"/proc/{logged('pid')[-1]['pid']}/fd").iterdir()
        blocks.extend(d.stat().st_blocks for d in descriptors if "Observations" in os.readlink(d))

    args |= {"camera": False}
    with others.open():
        train(env, python=python, env_arg=args, steps=3000, envs=1, callback=measure, overlap=False)
    assert 0 < max(blocks) * 512 < 1100 * 601
    assert (list(others.parent.iterdir()), others.read_text()) == ([others], "kept")
    train(env, python=python, env_arg=args | {"csv_log": True}, steps=8, envs=1, out="kept")
    assert len(list(others.parent.iterdir())) == 2


def test_an_old_player_names_the_minimum_version(animal, train):
    env, python, args = animal
    with pytest.raises(outpace.UsageError, match=r"channels last.*player 4.3.0 or later"):
        train(env, python=python, env_arg=args | {"args": "--channels-last"}, envs=1)


def test_animal_ai_passes_check_and_the_doctor(animal):
    assert_conforms_and_is_examined(*animal)

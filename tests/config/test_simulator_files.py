"""Trainer files of ML-Agents, arena files of Animal-AI, and simulators' names."""

import os
from pathlib import Path

import numpy as np
import pytest

import outpace
from outpace.config import arenas, defaults, stored
from outpace.training.settings import merge_settings
from outpace_worker.simulators.top_down import PIXELS, SIDE, draw
from standins import ARENA

TODAY = """\
default_settings:
  max_steps: 5.0e4
  hyperparameters: {num_epoch: 5, beta: 1e-3}
behaviors:
  Roller:
    trainer_type: ppo
    hyperparameters:
      batch_size: 64
      buffer_size: 640
      learning_rate: 3.0e-4
      beta: 5.0e-4
      epsilon: 0.3
      lambd: 0.99
      learning_rate_schedule: constant
      beta_schedule: linear
    network_settings:
      normalize: true
      hidden_units: 32
      num_layers: 3
      vis_encode_type: resnet
      memory: {sequence_length: 16, memory_size: 64}
    reward_signals:
      extrinsic: {gamma: 0.9, strength: 1.0}
      curiosity: {gamma: 0.5, network_settings: {hidden_units: 7}}
    time_horizon: 64
    self_play: null
env_settings: {env_path: builds/Roller, num_envs: 3, seed: -1, base_port: 5005}
engine_settings: {time_scale: 50, quality_level: 2, no_graphics: true}
environment_parameters:
  mass: 2
  height:
    curriculum: [{name: low, value: 1}, {name: high, value: 4}]
"""
OF_2019 = """\
default:
    trainer: ppo
    batch_size: 1024
    buffer_size: 10240
    gamma: 0.99
    hidden_units: 128
    max_steps: 5.0e4
    memory_size: 256
    num_layers: 2
    sequence_length: 64
    summary_freq: 1000
    use_recurrent: false

Roller:
    batch_size: 8
    batch_size: 10
    buffer_size: 100

Hallway:
    trainer: sac
    tau: 0.005
    train_interval: 4
    init_entcoef: 0.1
"""
STOCK = """\
behaviors:
  3DBall:
    trainer_type: ppo
    hyperparameters: {beta: 0.001, epsilon: 0.2, lambd: 0.99, learning_rate_schedule: linear}
    network_settings: {normalize: true, vis_encode_type: simple, deterministic: false}
    reward_signals:
      extrinsic: {gamma: 0.99, strength: 1.0, network_settings: {hidden_units: 128}}
    time_horizon: 1000
    summary_freq: 12000
    threaded: false
env_settings: {base_port: 5005, max_lifetime_restarts: 10}
checkpoint_settings: {run_id: ball, resume: false, results_dir: results}
"""
WHOLE_RATIO = "clips the whole action's ratio and not each dimension's"


def given_by(text, env=None, behavior=None, **options):
    Path("trainer.yaml").write_text(text)
    return merge_settings(
        "trainer.yaml", None, {"behavior": behavior} if behavior else {}, {"env": env, **options}
    )


def not_honoured(caplog):
    return set(caplog.messages[0].partition("trainer.yaml: ")[2].removesuffix(".").split(", "))


def test_todays_trainer_file_is_taken_as_it_is_and_the_rest_is_listed(caplog):
    assert given_by(TODAY, behavior="Roller", epochs=7) == {
        "env": "unity:builds/Roller", "algo": "ppo", "steps": 50_000, "epochs": 7, "envs": 3,
        "minibatch": 64, "rollout_steps": 640, "learning_rate": 3e-4, "entropy": 5e-4, "clip": 0.3,
        "gae_lambda": 0.99, "lr_schedule": "constant", "normalize": True, "hidden": (32, 32, 32),
        "recurrent": True, "memory_size": 32, "memory_steps": 16, "gamma": 0.9,
        "env_args": {
            "behavior": "Roller", "time_scale": 50, "engine": {"quality_level": 2},
            "graphics": False, "parameters": {"mass": 2, "height": 1},
        },
    }  # fmt: skip
    assert not_honoured(caplog) == {
        "hyperparameters.beta_schedule",
        "network_settings.vis_encode_type",
        "reward_signals.curiosity.gamma",
        "reward_signals.curiosity.network_settings.hidden_units",
        f"hyperparameters.epsilon ({WHOLE_RATIO})",
        "environment_parameters.height.curriculum (beyond its first lesson)",
    }


def test_a_file_of_2019_has_each_brain_merged_over_its_default(caplog):
    usual = {"algo": "ppo", "steps": 50_000, "gamma": 0.99, "hidden": (128, 128)}
    for behavior, own in (("Roller?team=0", (10, 100)), ("Unlisted", (1024, 10240))):
        caplog.clear()
        given = given_by(OF_2019, "unity:editor", behavior)
        assert given.items() >= usual.items()
        assert (given["minibatch"], given["rollout_steps"], given.get("recurrent")) == (*own, None)
        (only_warning,) = caplog.messages
        assert "times the number of agents" in only_warning
    caplog.clear()
    sac = given_by(OF_2019, "unity:editor", "Hallway")
    assert [sac[key] for key in ("algo", "replay_size", "target_rate", "update_ratio")] == [
        "sac",
        10240,
        0.005,
        0.25,
    ]
    assert not_honoured(caplog) == {"init_entcoef"}


@pytest.mark.parametrize("schedule", [", learning_rate_schedule: linear", ""])
def test_a_stock_file_lists_what_is_learnt_otherwise_and_nothing_else(schedule, caplog):
    given_by(STOCK.replace(", learning_rate_schedule: linear", schedule), "unity:editor")
    assert not_honoured(caplog) == {
        "hyperparameters.beta (stays constant and does not fall to 1e-5 with the rate)",
        "hyperparameters.epsilon (stays constant and does not fall to 0.1 with the rate; "
        f"{WHOLE_RATIO})",
    }


def test_a_time_horizon_is_listed_if_it_would_cut_advantages_short(caplog):
    given_by(STOCK.replace("1000", "5").replace("linear", "constant"), "unity:editor")
    assert not_honoured(caplog) == {"time_horizon", f"hyperparameters.epsilon ({WHOLE_RATIO})"}


@pytest.mark.parametrize(
    "text",
    [
        "behaviors: {A: {reward_signals: {gail: {network_settings: {memory: {memory_size: 8}}}}}}",
        "default_settings: {network_settings: {memory: {memory_size: 8}}}\n"
        "behaviors: {A: {network_settings: {memory: null}}}",
    ],
)
def test_only_the_policys_own_memory_makes_it_recurrent(text):
    assert "recurrent" not in given_by(text, "unity:editor")


def test_an_envs_config_file_is_found_again_from_another_folder():
    Path("task.yaml").touch()
    for name, kept in (("task.yaml", str(Path("task.yaml").absolute())), ("easy", "easy")):
        given = merge_settings(None, None, {"config": name}, {"env": "task.py:Walk"})
        assert given["env_args"] == {"config": kept}


def test_a_trainer_file_serves_another_env_and_another_algorithm(train, caplog):
    given = given_by(TODAY, "Pendulum-v1", algo="sac")
    assert not {"env_args", "clip", "recurrent", "replay_size"} & given.keys()
    assert {"hyperparameters.epsilon", "engine_settings.time_scale", "trainer_type"} < not_honoured(
        caplog
    )
    assert train("CartPole-v1", config="trainer.yaml", steps=60, plan="inline").plan["envs"] == 3


@pytest.mark.parametrize(
    ("text", "behavior", "message"),
    [
        (OF_2019, None, "Roller, Hallway. Pick one with --env-arg behavior=NAME"),
        ("behaviors: {Roller: {max_steps: 9}}", "Walker", "no settings for the behaviour 'Walker'"),
        (
            "behaviors: {Roller: {max_steps: lots}}",
            None,
            "steps .from ML-Agents' trainer.yaml. must",
        ),
        (
            "behaviors: {A: {network_settings: {num_layers: two}}}",
            None,
            "num_layers in the trainer",
        ),
        ("behaviors: [Roller]", None, "behaviors in the trainer file must hold"),
    ],
)
def test_a_bad_trainer_file_gets_the_cause_and_the_fix(text, behavior, message):
    with pytest.raises(outpace.UsageError, match=message):
        given_by(text, "unity:editor", behavior)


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
def test_a_slip_in_an_arena_is_not_passed_over(item, message):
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
def test_a_file_that_the_player_cannot_play_whole_is_refused(text, message):
    with pytest.raises(outpace.UsageError, match=message):
        arena_of(text)


def test_an_agents_positions_are_alternative_starts_and_each_agent_item_is_an_agent():
    agent = "    - !Item {name: Agent, positions: [!Vector3 {x: 5, z: 5}, !Vector3 {x: 9, z: 9}]}\n"
    (arena,) = arena_of(ARENA + agent).arenas
    assert (arena.agents, arena.starts) == (2, ((20, 20), (5, 5), (9, 9)))


def test_keys_that_only_the_player_knows_pass():
    keys = "name: Wall, skins: [], spawnColors: [], symbolNames: [], delays: [], ripenTimes: []"
    assert arena_of(ARENA + f"    - !Item {{{keys}}}\n").arenas == arena_of(ARENA).arenas


def test_a_trainer_files_quoted_numbers_are_numbers():
    text = 'behaviors: {A: {network_settings: {num_layers: "3", hidden_units: "8"}}}'
    assert given_by(text, "unity:editor", None)["hidden"] == (8, 8, 8)


def test_an_old_arena_is_respelt_and_nothing_else_in_it_changes():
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


def test_paths_are_stored_so_that_a_run_resumes_from_any_folder():
    here = os.getcwd()
    assert stored.name_of("unity:builds/Game") == f"unity:{here}/builds/Game"
    for name in ("unity:editor", "carla:a:2000,b:2000", "habitat:benchmark/nav/x.yaml"):
        assert stored.name_of(name) == name
    args = merge_settings(None, None, ["arena=a.yml", "reward=r.py:pay"], {"env": "animalai:p"})[
        "env_args"
    ]
    assert args == {"arena": f"{here}/a.yml", "reward": f"{here}/r.py:pay"}


def test_each_listed_server_gets_one_instance_and_no_more():
    assert defaults.before_launch({"env": "carla:a:2000, b:2000"}).envs == 2
    assert defaults.before_launch({"env": "carla:a:2000,b:2000", "eval_every": 9}).envs == 1
    for env, message in (("unity:editor", "Build a player"), ("carla:a:1,a:1", "a server twice")):
        with pytest.raises(outpace.UsageError, match=message):
            outpace.train(env, envs=2)


@pytest.mark.parametrize(
    ("env", "package"),
    [("unity:x", "mlagents-envs==1.1.0"), ("habitat:x", "habitat-lab"), ("carla:x:1", "carla==")],
)
def test_a_missing_client_gets_what_to_install_and_where(env, package, train):
    with pytest.raises(outpace.UsageError, match=f"Python 3.* cannot import .*{package}.*--python"):
        train(env)

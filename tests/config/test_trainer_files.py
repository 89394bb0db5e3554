"""ML-Agents' trainer files."""

from pathlib import Path

import pytest

import outpace
from outpace.training.user_settings import merge_settings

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
    curriculum:
      - name: low
        value: 1
        completion_criteria: {measure: progress, behavior: Roller, threshold: 0.1}
      - {name: high, value: 4}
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
SOCCER = """\
default_settings:
  trainer_type: poca
  hyperparameters: {buffer_size: 2000, learning_rate: 3.0e-4}
  max_steps: 1.0e4
  self_play: {window: 5, save_steps: 500, team_change: 9, play_against_latest_model_ratio: 0.75}
behaviors:
  Goalie:
    hyperparameters: {learning_rate: 1.0e-3}
    network_settings: {hidden_units: 16, goal_conditioning_type: hyper}
  Striker:
    reward_signals: {rnd: {strength: 0.01, learning_rate: 1.0e-4}}
"""
IMITATION = """\
behaviors:
  Pyramids:
    reward_signals:
      gail: {strength: 0.01, demo_path: Expert.demo, use_vail: false}
      curiosity: {strength: 0}
    behavioral_cloning: {demo_path: Expert.demo, strength: 0.5, steps: 150000}
"""


def settings_from(text, env=None, behavior=None, **options):
    Path("trainer.yaml").write_text(text)
    return merge_settings(
        "trainer.yaml", None, {"behavior": behavior} if behavior else {}, {"env": env, **options}
    )


@pytest.fixture
def caplog(caplog):
    caplog.set_level("INFO", "outpace")
    return caplog


def not_honoured(caplog):
    lines = [line for line in caplog.messages if line.startswith("Not honoured")]
    return {key for line in lines for key in line.partition("yaml: ")[2][:-1].split(", ")}


def mapped(caplog):
    return {line.strip().partition(":")[0] for line in caplog.messages[0].splitlines()[1:]}


def test_todays_trainer_file_is_taken_as_it_is_and_the_rest_is_listed(caplog):
    assert settings_from(TODAY, behavior="Roller", epochs=7) == {
        "env": "unity:builds/Roller", "algo": "ppo", "steps": 50_000, "epochs": 7, "envs": 3,
        "minibatch": 64, "rollout_steps": 640, "learning_rate": 3e-4, "entropy": 5e-4, "clip": 0.3,
        "gae_lambda": 0.99, "lr_schedule": "constant", "normalize": True, "hidden": (32, 32, 32),
        "recurrent": True, "memory_size": 32, "memory_steps": 16, "gamma": 0.9,
        "kept_rollouts": 1, "input_decay": 0.0, "cnn": "large", "curiosity": 0.5,
        "self_play": False,
        "curriculum": {"height": [
            {"value": 1, "until_progress": 0.1, "min_episodes": 0, "reset": False,
             "policy": "Roller"},
            {"value": 4},
        ]},
        "env_args": {
            "behavior": "Roller", "time_scale": 50, "engine": {"quality_level": 2},
            "graphics": False, "parameters": {"mass": 2, "height": 1},
        },
    }  # fmt: skip
    assert not_honoured(caplog) == {"hyperparameters.beta_schedule"}
    assert mapped(caplog) == {"epsilon", "resnet", "curiosity"}


def test_each_behaviour_keeps_its_own_settings_unless_an_option_overrides_them(caplog):
    settings = settings_from(SOCCER, "unity:editor")
    assert settings["policy_settings"] == {
        "Goalie": {"learning_rate": 1e-3, "hidden": (16, 16)},
        "Striker": {"learning_rate": 3e-4, "curiosity": 0.5},
    }
    of_the_run = "steps", "rollout_steps", "self_play", "opponents", "opponent_every"
    assert [settings[key] for key in of_the_run] == [20_000, 4000, True, 5, 500]
    assert (settings["opponent_share"], not_honoured(caplog)) == (0.25, set())
    assert mapped(caplog) == {"poca", "rnd", "self_play", "max_steps and buffer_size"}
    overridden = settings_from(SOCCER, "unity:editor", learning_rate=0.1)["policy_settings"]
    assert overridden == {"Goalie": {"hidden": (16, 16)}, "Striker": {"curiosity": 0.5}}


def test_gail_and_cloning_become_demonstrations(caplog):
    settings = settings_from(IMITATION, "unity:editor")
    assert (settings["demos"], "curiosity" in settings) == (
        (str(Path("Expert.demo").absolute()),),
        False,
    )
    assert (mapped(caplog), not_honoured(caplog)) == ({"gail", "behavioral_cloning"}, set())


def test_a_file_of_2019_has_each_brain_merged_over_its_default(caplog):
    usual = {"algo": "ppo", "steps": 50_000, "gamma": 0.99, "hidden": (128, 128)}
    for behavior, own in (("Roller?team=0", (10, 100)), ("Unlisted", (1024, 10240))):
        caplog.clear()
        settings = settings_from(OF_2019, "unity:editor", behavior)
        assert settings.items() >= usual.items()
        assert (settings["minibatch"], settings["rollout_steps"], settings.get("recurrent")) == (
            *own,
            None,
        )
        (only_warning,) = caplog.messages
        assert "times the number of agents" in only_warning
    caplog.clear()
    sac = settings_from(OF_2019, "unity:editor", "Hallway")
    assert [sac[key] for key in ("algo", "replay_size", "target_rate", "update_ratio")] == [
        "sac",
        10240,
        0.005,
        0.25,
    ]
    assert (mapped(caplog), not_honoured(caplog)) == ({"init_entcoef"}, set())


@pytest.mark.parametrize("schedule", [", learning_rate_schedule: linear", ""])
def test_beta_and_epsilon_follow_a_linear_rate(schedule, caplog):
    text = STOCK.replace(", learning_rate_schedule: linear", schedule)
    settings = settings_from(text, "unity:editor")
    assert (settings["final_entropy"], settings["final_clip"]) == (1e-5, 0.1)
    assert (mapped(caplog), not_honoured(caplog)) == ({"epsilon"}, set())


def test_a_time_horizon_gets_a_line_if_it_would_cut_advantages_short(caplog):
    text = STOCK.replace("1000", "5").replace("linear", "constant")
    assert "final_clip" not in settings_from(text, "unity:editor")
    assert mapped(caplog) == {"time_horizon", "epsilon"}


@pytest.mark.parametrize(
    "text",
    [
        "behaviors: {A: {reward_signals: {gail: {network_settings: {memory: {memory_size: 8}}}}}}",
        "default_settings: {network_settings: {memory: {memory_size: 8}}}\n"
        "behaviors: {A: {network_settings: {memory: null}}}",
    ],
)
def test_only_the_policys_own_memory_makes_it_recurrent(text):
    assert "recurrent" not in settings_from(text, "unity:editor")


def test_a_trainer_file_serves_another_env_and_another_algorithm(train, caplog):
    settings = settings_from(TODAY, "Pendulum-v1", algo="sac")
    assert not {"env_args", "clip", "replay_size"} & settings.keys()
    assert settings["recurrent"]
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
        settings_from(text, "unity:editor", behavior)


def test_a_trainer_files_quoted_numbers_are_numbers():
    text = 'behaviors: {A: {network_settings: {num_layers: "3", hidden_units: "8"}}}'
    assert settings_from(text, "unity:editor", None)["hidden"] == (8, 8, 8)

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


def settings_from(text, env=None, behavior=None, **options):
    Path("trainer.yaml").write_text(text)
    return merge_settings(
        "trainer.yaml", None, {"behavior": behavior} if behavior else {}, {"env": env, **options}
    )


def not_honoured(caplog):
    return set(caplog.messages[0].partition("trainer.yaml: ")[2].removesuffix(".").split(", "))


def test_todays_trainer_file_is_taken_as_it_is_and_the_rest_is_listed(caplog):
    assert settings_from(TODAY, behavior="Roller", epochs=7) == {
        "env": "unity:builds/Roller", "algo": "ppo", "steps": 50_000, "epochs": 7, "envs": 3,
        "minibatch": 64, "rollout_steps": 640, "learning_rate": 3e-4, "entropy": 5e-4, "clip": 0.3,
        "gae_lambda": 0.99, "lr_schedule": "constant", "normalize": True, "hidden": (32, 32, 32),
        "recurrent": True, "memory_size": 32, "memory_steps": 16, "gamma": 0.9,
        "kept_rollouts": 1, "input_decay": 0.0,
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
    assert not_honoured(caplog) == {"init_entcoef"}


@pytest.mark.parametrize("schedule", [", learning_rate_schedule: linear", ""])
def test_a_stock_file_lists_only_the_keys_that_change_learning(schedule, caplog):
    settings_from(STOCK.replace(", learning_rate_schedule: linear", schedule), "unity:editor")
    assert not_honoured(caplog) == {
        "hyperparameters.beta (stays constant and does not fall to 1e-5 with the rate)",
        "hyperparameters.epsilon (stays constant and does not fall to 0.1 with the rate; "
        f"{WHOLE_RATIO})",
    }


def test_a_time_horizon_is_listed_if_it_would_cut_advantages_short(caplog):
    settings_from(STOCK.replace("1000", "5").replace("linear", "constant"), "unity:editor")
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

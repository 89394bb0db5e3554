"""`outpace profile` on the real libraries. The simulators behind the clients are stand-ins."""

import json
import sys

import pytest

import standins
from helpers import command
from outpace.tools.profile import causes
from profiled import ROOT, causes_in, profile, profile_benchmark, profile_command
from simulated import real_client
from viewing import report_page

pytestmark = pytest.mark.integration


def assert_agrees(truth, report):
    """Other tests keep the cores busy, which delays samples. The benchmark holds them closer."""
    assert report["shares"] == pytest.approx(truth["shares"], abs=0.3)


def test_sb3_with_one_env_acts_on_batches_of_one():
    truth, report = profile_benchmark("target", "--steps=4096")
    assert_agrees(truth, report)
    assert (report["steps"], report["inference"]) == (4096, {"batch": 1, "device": "cpu"})
    assert causes_in(report)[0] == causes.BATCH_OF_ONE.name
    assert "make_vec_env" in report["findings"][0]["fix"]


def test_sb3s_evaluation_is_told_from_its_training():
    truth, report = profile_benchmark("evaluation", "--steps=6144")
    assert_agrees(truth, report)
    assert causes_in(report)[0] == causes.EVALUATION.name


def test_sb3s_workers_get_the_scripts_class_by_value_and_are_followed():
    script = """
    import gymnasium, numpy as np
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor
    class Own(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)
        def reset(self, **_): return 0, {}
        def step(self, action): return time.sleep(0.01) or 0, 1.0, False, False, {}
    if __name__ == "__main__":
        envs = VecMonitor(SubprocVecEnv([Own] * 2))
        envs.reset()
        for _ in range(100):
            envs.step(np.zeros(2, int))
        envs.close()
    """
    report = profile(script)[1]
    assert (report["steps"], report["workers"]["count"]) == (200, 2)
    assert min(report["shares"]["ipc"], report["workers"]["shares"]["env"]) > 0.6


def test_rllib_is_followed_into_rays_workers(monkeypatch):
    python = real_client("rllib", monkeypatch)
    truth, report = profile_benchmark("bandit", "--steps=256", python=python)
    assert report["steps"] == pytest.approx(truth["steps"], abs=8)
    assert report["shares"]["learning"] == pytest.approx(truth["shares"]["learning"], abs=0.2)
    assert report["workers"]["count"] >= 1
    assert causes_in(report)[0] == causes.EPOCHS.name
    assert "num_epochs" in report["findings"][0]["fix"]


@pytest.mark.parametrize("twin", [(), ("--cured", "--steps=1200")])
def test_keras(twin, monkeypatch):
    python = real_client("keras", monkeypatch)
    truth, report = profile_benchmark("keras_predict", "--steps=24", *twin, python=python)
    assert_agrees(truth, report)
    assert (causes.KERAS_PREDICT.name in causes_in(report)) == (not twin)


def test_a_traced_tensorflow_update_is_learning(monkeypatch):
    script = """
    import tensorflow as tf
    weights = tf.Variable(tf.ones((300, 300)))
    @tf.function
    def improve(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ weights @ weights)
        weights.assign_sub(0 * tape.gradient(loss, weights))
    batch = tf.ones((300, 300))
    improve(batch)
    for _ in range(200):
        Walk().step(0)
        improve(batch)
    """
    assert profile(script, python=real_client("keras", monkeypatch))[1]["shares"]["learning"] > 0.8


@pytest.mark.parametrize(
    ("script", "steps", "cause"),
    [
        ("arena", 512, "Rendering is in the training loop"),
        ("pipes", 4096, causes.SUBPROCESSES.name),
        ("summaries", 2048, causes.LOGGING.name),
    ],
)
def test_a_hand_written_pytorch_loop(script, steps, cause):
    truth, report = profile_benchmark(script, f"--steps={steps}")
    assert_agrees(truth, report)
    assert report["steps"] == truth["steps"]
    assert causes_in(report)[0] == cause


def test_profiling_changes_no_result_and_breaks_no_compiler():
    script = """
    import gym, gymnasium, numba, pydantic, torch
    from numba.experimental import jitclass
    @jitclass([("x", numba.int64)])
    class Compiled:
        def __init__(self): self.x = 0
        def reset(self): self.x = 0
        def step(self, action): return action, 1.0, False
    def local_models():
        class Inner(pydantic.BaseModel): x: int
        class Outer(pydantic.BaseModel): inner: "Inner"
        return Outer(inner={"x": 1})
    torch.manual_seed(0)
    net = torch.compile(torch.nn.Linear(4, 2), backend="eager")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    envs = gymnasium.make_vec("CartPole-v1", 3)
    old = gym.make("Pendulum-v1", disable_env_checker=True)
    seen, _ = envs.reset(seed=0), old.reset(seed=0)
    for _ in range(200):
        logits = net(torch.tensor(seen[0]))
        seen = envs.step(torch.distributions.Categorical(logits=logits).sample().numpy())
        logits.square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), old.step([0.0])
    print(Compiled().step(1), local_models(), [each.tolist() for each in net.parameters()])
    """
    done, report = profile(script)
    assert (done.returncode, report["steps"]) == (0, 800), done.stderr
    assert done.stdout == profile_command((), [sys.executable, "-E", "train.py"])[0].stdout


def test_carlas_ticks_are_steps(monkeypatch):
    python = real_client("carla", monkeypatch)
    script = """
    import carla
    client = carla.Client("127.0.0.1", int(sys.argv[1]))
    world = client.get_world()
    settings = world.get_settings()
    settings.synchronous_mode, settings.fixed_delta_seconds = True, 0.05
    world.apply_settings(settings)
    time.sleep(1)  # The sampler wraps `tick`, and the stand-in answers before it has had a turn.
    for _ in range(300):
        world.tick()
    """
    with standins.carla_server() as server:
        done, report = profile(script, python=python, args=[server.port])
    assert (done.returncode, report["steps"], report["libraries"]) == (0, 300, ["carla"])


def test_each_of_unitys_agents_makes_a_step(monkeypatch):
    python = real_client("unity", monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    # The stock client would listen on every interface.
    script = """
    from mlagents_envs.environment import UnityEnvironment
    from outpace_worker.simulators.unity_connection import connect
    env = connect(UnityEnvironment, 0, 60, file_name=sys.argv[1])
    env.reset()
    decisions, (team,) = 0, env.behavior_specs
    for _ in range(100):
        env.step()
        decisions += len(env.get_steps(team)[0])
    env.close()
    print(decisions)
    """
    player = standins.program("Game.x86_64", "unity", "unity_player.py", "--agents=4")
    done, report = profile(script, python=python, args=[player])
    assert report["steps"] == int(done.stdout.split()[-1]) > 100
    assert "mlagents" in report["libraries"]


def test_habitats_env_is_counted_once_above_its_task_and_its_simulator(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", standins.HABITAT_PATH)
    script = """
    import habitat
    env = habitat.Env(habitat.get_config(sys.argv[1], sys.argv[2:]))
    env.reset()
    for _ in range(60):
        env.step("turn_left")
        if env.episode_over:
            env.reset()
    """
    args = [standins.POINTNAV, *standins.habitat_overrides(".")]
    done, report = profile(script, python=real_client("habitat", monkeypatch), args=args)
    assert (done.returncode, report["steps"]) == (0, 60), done.stderr
    assert report["shares"]["reset"] > 0


def test_outpaces_own_run_and_its_page_in_a_browser():
    options = "--steps=60k", "--plan=inline", "--set=overlap=false", "--json"
    env = f"{ROOT}/benchmarks/workloads/target.py:Target"
    done, report = profile_command(["--html=page.html"], command("train", env, *options))
    assert report["steps"] == pytest.approx(json.loads(done.stdout)["steps"], rel=0.05)
    assert min(report["shares"][phase] for phase in ("env", "inference", "learning")) > 0.02
    with report_page("page.html") as page:
        assert page.get_by_label("Phases over time").locator("rect.learning").first.is_visible()

"""The profiler recognises the real libraries. The simulators behind their clients are stand-ins.

These tests check only what does not depend on timing: counts, and the phase of every sample that
is inside a known function. benchmarks/profiler.py measures how accurate the shares are.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import standins
from helpers import command
from outpace.tools.profile.stats import compute_stats
from outpace.tools.profile.usage import MachineUsage
from outpace_worker.profiler import libraries
from profiled import profile, profile_threads, write_script
from simulated import real_client
from viewing import report_page

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[3]


@pytest.fixture
def benchmark(monkeypatch):
    """Profile one of the benchmark's scripts. Return its report, its threads and its own count."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def benchmark(name, *args, python=sys.executable):
        script = ROOT / f"benchmarks/scripts/{name}.py"
        report, run = profile_threads(python, script, "--truth=truth.json", *args)
        return report, run, json.loads(Path("truth.json").read_text())["steps"]

    return benchmark


def entries_inside(thread, *functions):
    """Classify the samples that have all these functions on their stack, except for imports."""
    entries = [
        thread.classifier.classify(state)
        for state in thread.samples
        if {frame.function for frame in state.stack} >= set(functions)
    ]
    return [entry for entry in entries if entry.phase != "startup"]


def phases_inside(thread, *functions):
    return {entry.phase for entry in entries_inside(thread, *functions)}


def test_sb3s_acting_and_learning_are_told_apart(benchmark):
    report, run, _ = benchmark("target", "--steps=2048")
    assert (report.steps, report.inference) == (2048, {"batch": 1, "device": "cpu"})
    assert "sb3" in report.libraries
    assert phases_inside(run.trainer, "collect_rollouts", "forward") == {"inference"}
    assert phases_inside(run.trainer, "train", "forward") == {"learning"}


def test_sb3s_evaluation_is_told_apart_from_its_training(benchmark):
    _, run, _ = benchmark("evaluation", "--steps=2048")
    for function, is_evaluation in ("evaluate_policy", True), ("evaluate_actions", False):
        assert {e.is_evaluation for e in entries_inside(run.trainer, function)} == {is_evaluation}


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
        for _ in range(50):
            envs.step(np.zeros(2, int))
        envs.close()
    """
    report, run = profile_threads(sys.executable, write_script(script))
    assert (report.steps, [worker.record.steps for worker in run.workers]) == (100, [50, 50])
    assert phases_inside(run.trainer, "step_wait", "recv") == {"ipc"}


def test_rllib_is_followed_into_rays_workers(benchmark, monkeypatch):
    report, run, steps = benchmark(
        "bandit", "--steps=256", python=real_client("rllib", monkeypatch)
    )
    assert report.steps == pytest.approx(steps, abs=8)  # RLlib may have collected a few more.
    assert report.workers["count"] >= 1
    assert "rllib" in report.libraries
    assert phases_inside(run.trainer, "compute_gradients") == {"learning"}
    assert run.trainer.time.of("learning").forward.epochs > 6


@pytest.mark.parametrize("options", [("--steps=24",), ("--cured", "--steps=600")])
def test_keras_predict_is_told_apart_from_predict_on_batch(options, benchmark, monkeypatch):
    _, run, _ = benchmark("keras_predict", *options, python=real_client("keras", monkeypatch))
    activities = {entry.activity for entry in run.trainer.time.of("inference")}
    assert activities
    assert (libraries.PREPARING in activities) == ("--cured" not in options)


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
    for _ in range(100):
        Walk().step(0)
        improve(batch)
    """
    _, run = profile_threads(real_client("keras", monkeypatch), write_script(script))
    assert phases_inside(run.trainer, "quick_execute") == {"learning"}


@pytest.mark.parametrize(
    ("script", "steps", "activity"),
    [
        ("arena", 256, libraries.RENDERING),
        ("pipes", 2048, libraries.MESSAGING),
        ("summaries", 1024, libraries.LOGGING),
    ],
)
def test_a_hand_written_pytorch_loop_is_understood(script, steps, activity, benchmark):
    report, run, true_steps = benchmark(script, f"--steps={steps}")
    assert report.steps == true_steps
    assert run.trainer.time.of(activity=activity)
    assert compute_stats(run, MachineUsage(cores=2), frozenset()).gradient_steps > 0


def test_profiling_changes_no_result_and_breaks_no_compiler(capfd):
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
    obs, _ = envs.reset(seed=0), old.reset(seed=0)
    for _ in range(200):
        logits = net(torch.tensor(obs[0]))
        obs = envs.step(torch.distributions.Categorical(logits=logits).sample().numpy())
        logits.square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), old.step([0.0])
    print(Compiled().step(1), local_models(), [each.tolist() for each in net.parameters()])
    """
    report = profile(script)
    assert (report.exit_status, report.steps) == (0, 800)
    alone = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert capfd.readouterr().out == alone.stdout


def test_carlas_ticks_are_steps(monkeypatch):
    python = real_client("carla", monkeypatch)
    script = """
    import carla
    client = carla.Client("127.0.0.1", int(sys.argv[1]))
    world = client.get_world()
    settings = world.get_settings()
    settings.synchronous_mode, settings.fixed_delta_seconds = True, 0.05
    world.apply_settings(settings)
    for _ in range(300):
        world.tick()
    """
    with standins.carla_server() as server:
        report = profile(script, server.port, python=python)
    assert (report.exit_status, report.steps, report.libraries) == (0, 300, ["carla"])


def test_each_of_unitys_agents_makes_a_step(monkeypatch, capfd):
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
    report = profile(script, player, python=python)
    assert report.steps == int(capfd.readouterr().out.split()[-1]) > 100
    assert "mlagents" in report.libraries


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
    report = profile(script, *args, python=real_client("habitat", monkeypatch))
    assert (report.exit_status, report.steps) == (0, 60)
    assert report.shares["reset"] > 0


def test_outpaces_own_run_is_understood_and_its_page_draws_in_a_browser(capfd):
    options = "--steps=60k", "--plan=inline", "--set=overlap=false", "--json"
    env = f"{ROOT}/benchmarks/workloads/target.py:Target"
    report, _ = profile_threads(*command("train", env, *options))
    # Outpace also steps the env a little outside training, to check it.
    assert report.steps == pytest.approx(json.loads(capfd.readouterr().out)["steps"], rel=0.05)
    assert min(report.shares[phase] for phase in ("env", "inference", "learning")) > 0
    Path("page.html").write_text(report.to_html())
    with report_page("page.html") as page:
        assert page.get_by_label("Phases over time").locator("rect.learning").first.is_visible()

"""The probe counts a real script's steps, and changes nothing that the script does."""

import importlib.util
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from helpers import cli
from outpace_worker.profiler.libraries import LIBRARIES
from outpace_worker.profiler.step_counts import steps_in_result
from profiled import profile, profile_threads, write_script

integration = pytest.mark.integration
WORKERS = """
import multiprocessing.connection

def serve(pipe):
    env = Walk()
    while True:
        pipe.send(env.step(pipe.recv()))

class Batch:
    def __init__(self, context):
        self.pipes = []
        for _ in range(2):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs,), daemon=True).start()
            self.pipes.append(ours)

    def reset(self): pass

    def send_and_receive(self):
        for pipe in self.pipes:
            pipe.send(0)
        wait_until_sampled(lambda: multiprocessing.connection.wait([], 0.005))
        return tuple(zip(*[pipe.recv() for pipe in self.pipes]))

    def step(self, actions):
        return self.send_and_receive()

if __name__ == "__main__":
    batch = Batch(multiprocessing.get_context(sys.argv[1]))
    for _ in range(5):
        batch.step(0) if sys.argv[2] == "step" else batch.send_and_receive()
"""


@pytest.fixture(
    params=[
        None,
        pytest.param("OUTPACE_TEST_PYTHON37", marks=integration),
        pytest.param("OUTPACE_TEST_PYTHON314", marks=integration),
    ]
)
def python(request):
    if request.param is None:
        return sys.executable
    return os.environ.get(request.param) or pytest.skip(f"{request.param} is unset")


def test_each_part_of_a_loop_is_timed_or_sampled_as_its_own_phase(python):
    script = """
    class Slow(Walk):
        def reset(self): wait_until_sampled()
        def render(self): wait_until_sampled()
    def tidy():
        wait_until_sampled()
    env = Slow(wait_until_sampled)
    for _ in range(2):
        env.step(0), env.render(), tidy(), env.reset()
    """
    report, run = profile_threads(python, write_script(script))
    phases = {
        frame.function: run.trainer.classifier.classify(state).phase
        for state in run.trainer.samples
        for frame in state.stack[1:2]
        if len(state.stack) > 2 and (state.section or frame.function == "tidy")
    }
    assert phases == {"step": "env", "render": "render", "tidy": "other", "reset": "reset"}
    assert report.steps == 2
    assert min(report.shares[phase] for phase in phases.values()) > 0


def test_the_script_runs_as_it_would_alone(python, monkeypatch):
    script = """
    import inspect, random, threading
    class Peeks(type):
        def __init__(cls, *args): print(sys._getframe(1).f_code.co_name)
    def build():
        class Plain(metaclass=Peeks): pass
    build()
    random.seed(0)
    for _ in range(500):
        Walk().step(action=1)
    print(sys.argv, __name__, sys.path, input(), random.random(), threading.active_count())
    print(inspect.getfullargspec(Walk.step), Walk.step.__qualname__, "numpy" in sys.modules)
    print(sys.modules["sitecustomize"].THEIRS)
    sys.exit(3)
    """
    os.mkdir("site")
    Path("site/sitecustomize.py").write_text("THEIRS = 1")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    words = [python, write_script(script), "--json", "a b", "--", "-h"]
    done = cli("profile", "--json=report.json", "--", *words, input="typed")
    alone = subprocess.run(words, input="typed", capture_output=True, text=True)
    assert (done.stdout, done.returncode) == (alone.stdout, 3)
    assert "500 steps in" in done.stderr
    report = json.loads(Path("report.json").read_text())
    assert (report["steps"], report["exit_status"]) == (500, 3)


def test_a_wrapped_env_counts_once_and_other_classes_do_not_count():
    script = """
    class Skip:
        def __init__(self, env): self.env = env
        def reset(self): return self.env.step(0)
        def step(self, action): return [self.env.step(action) for _ in range(4)][-1]
    class Agent:
        def reset(self): pass
        def step(self, *obs): return 1, 2, 3
    class Average:
        def reset(self): pass
        def step(self): return 0.5
    class Session:
        def reset(self): pass
        def step(self): env.step(0), Agent().step(), Average().step()
    class Resets:
        def reset(self, *, seed=None, **options): assert (seed, options) == (None, {"level": 2})
    class Steps:
        def step(self, actions): return {}, {"a": 1, "b": 1}, {"a": False, "b": False}, {}, {}
    class PairEnv(Resets, Steps): pass
    PairEnv().reset(level=2)
    assert "seed" in PairEnv.reset.__code__.co_varnames
    env = Skip(Walk())
    for _ in range(300):
        Session().step()
        PairEnv().step({})
    env.reset()
    """
    report = profile(script)
    assert (report.exit_status, report.steps) == (0, 3 * 300)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        ("os._exit(5)", 5),
        ("os.kill(os.getpid(), 9)", 137),
        pytest.param("import ctypes; ctypes.string_at(0)", 139, marks=integration),
    ],
)
def test_a_crash_gives_a_report_with_every_step(ending, status, capfd):
    script = f"""
    import os
    def crash():
        {ending}
    for step in range(1001):
        Walk(crash if step == 1000 else int).step(0)
    """
    report = profile(script)
    assert (report.exit_status, report.steps) == (status, 1000)
    assert f"failed, with status {status}" in report.summary
    if sys.version_info >= (3, 11):
        alone = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
        assert capfd.readouterr().err == alone.stderr


@pytest.mark.parametrize(
    ("start_method", "call"),
    [("fork", "step"), ("fork", "plain"), ("spawn", "step"), ("forkserver", "plain")],
)
def test_workers_are_followed_and_their_steps_are_counted_once(start_method, call):
    report, run = profile_threads(sys.executable, write_script(WORKERS), start_method, call)
    assert (report.steps, [worker.record.steps for worker in run.workers]) == (10, [5, 5])
    assert report.shares["ipc"] > 0


def test_steps_are_found_behind_a_shell_a_subprocess_and_a_thread():
    script = """
    import subprocess, threading
    if sys.argv[1:]:
        thread = threading.Thread(target=lambda: [Walk().step(0) for _ in range(50)])
        thread.start()
        thread.join()
    else:
        subprocess.run([sys.executable, __file__, "inner"])
    """
    report, _ = profile_threads("sh", "-c", f"{sys.executable} {write_script(script)}; true")
    assert report.steps == 50


@pytest.mark.parametrize("path", ["folder", "carla.egg"])
def test_a_simulators_tick_is_counted_from_the_moment_of_its_import(path, python):
    source = "class World:\n    def tick(self): return 7\n"
    Path("folder/carla").mkdir(parents=True)
    Path("folder/carla/__init__.py").write_text(source)
    with zipfile.ZipFile("carla.egg", "w") as egg:
        egg.writestr("carla/__init__.py", source)
    script = """
    sys.path.insert(0, sys.argv[1])
    import carla
    assert [carla.World().tick() for _ in range(300)] == [7] * 300
    assert carla.__loader__ is carla.__spec__.loader
    assert type(carla.__loader__).__name__ in ("SourceFileLoader", "zipimporter")
    """
    report = profile(script, path, python=python)
    assert (report.exit_status, report.steps, report.libraries) == (0, 300, ["carla"])


def test_a_pickled_env_class_loads_where_there_is_no_profiler():
    script = """
    import cloudpickle
    Walk().step(0)
    open("env.pickle", "wb").write(cloudpickle.dumps(Walk))
    cloudpickle.loads(open("env.pickle", "rb").read())().step(0)
    """
    assert profile(script).steps == 2
    assert pickle.loads(Path("env.pickle").read_bytes())().step(0) == (0, 1.0, False, {})


@pytest.mark.parametrize(
    ("result", "steps"),
    [
        ((np.zeros(9), 1.0, False, False, {}), 1),
        ((np.zeros(9), np.ones(3), np.False_, {}), 1),  # One reward for each of three objectives.
        ((np.zeros((4, 9)), np.ones(4), np.zeros(4, bool), [{}] * 4), 4),
        ([(0, 1.0, False, {})] * 3, 3),
        ((False, 1.0, np.zeros(9)), 1),
        (None, 1),
    ],
)
def test_a_steps_result_shows_how_many_env_steps_it_holds(result, steps):
    assert steps_in_result(None, result) == steps


def test_outpaces_own_modules_in_the_table_of_libraries_exist():
    ours = [each.modules for each in LIBRARIES if each.modules.startswith("outpace")]
    assert [name for name in "|".join(ours).split("|") if not importlib.util.find_spec(name)] == []

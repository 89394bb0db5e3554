"""`outpace profile` on scripts that need only Python. Their times are far apart, and not tested."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from envs import Counter
from helpers import cli, command, living, metrics, wait_for
from html_tags import Tags
from outpace.tools.profile import causes
from profiled import WALK, causes_in, line_of, profile, profile_command, slices_in, write

integration = pytest.mark.integration
ENDLESS = """
import os, pathlib
env = Walk(lambda: time.sleep(0.002))
try:
    env.step(0)
    pathlib.Path("pid").write_text(str(os.getpid()))
    while True:
        env.step(0)
except KeyboardInterrupt:
    time.sleep(0.7)  # A second interrupt would end it here.
    print("saved")
    sys.exit(7)
"""
WORKERS = """
import multiprocessing

def serve(pipe, seconds):
    env = Walk(lambda: time.sleep(seconds))
    while True:
        pipe.send(env.step(pipe.recv()))

class Batch:
    def __init__(self, context):
        self.pipes = []
        for seconds in (0.001, 0.001, 0.03):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, seconds), daemon=True).start()
            self.pipes.append(ours)

    def reset(self): pass

    def round(self):
        for pipe in self.pipes:
            pipe.send(0)
        return tuple(zip(*[pipe.recv() for pipe in self.pipes]))

    def step(self, actions):
        return self.round()

if __name__ == "__main__":
    batch = Batch(multiprocessing.get_context(sys.argv[1]))
    for _ in range(40):
        batch.step(0) if sys.argv[2] == "step" else batch.round()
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


def test_time_is_split_as_the_script_itself_measures_it(python):
    script = """
    import json
    class Slow(Walk):
        def reset(self): time.sleep(0.05)
        def render(self): time.sleep(0.005)
    def tidy():
        burn(0.01)
    def timed(phase, work, spent={}):
        began = time.perf_counter()
        work()
        spent[phase] = spent.get(phase, 0) + time.perf_counter() - began
        return spent
    time.sleep(0.4)
    env = Slow(lambda: time.sleep(0.012))
    for step in range(1, 41):
        timed("env", lambda: env.step(0))
        timed("render", env.render)
        spent = timed("other", tidy)
        if step % 10 == 0:
            timed("reset", env.reset)
    print(json.dumps(spent))
    """
    done, report = profile(script, "--trace=trace.json", python=python)
    spent = json.loads(done.stdout)
    assert report["steps"] == 40
    assert report["startup_seconds"] > 0.4
    assert report["seconds"] == pytest.approx(sum(spent.values()), rel=0.15)
    assert sum(report["shares"].values()) == pytest.approx(1)
    for phase, share in report["shares"].items():
        assert share == pytest.approx(spent.get(phase, 0) / sum(spent.values()), abs=0.08)
    assert report["waiting"]["env"] > 0.9 * report["shares"]["env"]
    computed = (report["shares"]["other"] - report["waiting"]["other"]) * report["seconds"]
    assert computed == pytest.approx(0.4, rel=0.3)
    assert f"burn  train.py:{line_of('while time.thread_time()')}  under timed" in done.stderr
    rows = {name: slices for (_, name), slices in slices_in("trace.json").items()}
    assert [event["name"] for event in rows["main: env calls over 1 ms"]].count("env") == 40
    assert {"other", "tidy", "burn"} <= {event["name"] for event in rows["main: samples"]}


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
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))
    args = ["--json", "a b", "--", "-h"]
    done, report = profile(script, python=python, args=args, input="typed")
    alone = subprocess.run(
        [python, "train.py", *args], input="typed", capture_output=True, text=True
    )
    assert (done.stdout, done.returncode) == (alone.stdout, 3)
    assert (report["steps"], report["exit_status"]) == (500, 3)


def test_wrappers_are_counted_once_and_what_is_no_env_not_at_all():
    script = """
    class Skip:
        def __init__(self, env): self.env = env
        def reset(self): return self.env.step(0)
        def step(self, action): return [self.env.step(action) for _ in range(4)][-1]
    class Agent:
        def reset(self): pass
        def step(self, *seen): return 1, 2, 3
    class Meter:
        def reset(self): pass
        def step(self): return 0.5
    class Session:
        def reset(self): pass
        def step(self): env.step(0), Agent().step(), Meter().step()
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
    assert profile(script)[1]["steps"] == 3 * 300


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        pytest.param("os._exit(5)", 5, marks=integration),
        ("os.kill(os.getpid(), 9)", 137),
        pytest.param("import ctypes; ctypes.string_at(0)", 139, marks=integration),
    ],
)
def test_a_crash_gives_a_report_with_every_step(ending, status):
    script = f"""
    import os
    def crash():
        {ending}
    for step in range(1001):
        Walk(crash if step == 1000 else int).step(0)
    """
    done, report = profile(script)
    assert (done.returncode, report["steps"]) == (status, 1000)
    assert f"failed, with status {status}" in done.stderr
    if sys.version_info >= (3, 11):
        alone = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
        assert done.stderr.startswith(alone.stderr)


def test_a_duration_interrupts_the_script_and_is_no_failure():
    done, report = profile("time.sleep(0.2)" + ENDLESS, "--duration=0.6s")
    assert (done.returncode, done.stdout, report["stopped_by"]) == (0, "saved\n", "duration")
    assert report["seconds"] >= 0.55
    assert report["shares"]["env"] > 0.7  # Its saving is no part of the run.


@pytest.mark.parametrize("send", [os.killpg, pytest.param(os.kill, marks=integration)])
def test_ctrl_c_reaches_the_script_once_and_gives_a_report(send):
    run = command("profile", "--json=report.json", "--", sys.executable, write(ENDLESS))
    with subprocess.Popen(run, start_new_session=True, stdout=subprocess.PIPE, text=True) as ours:
        wait_for(Path("pid").exists)
        send(ours.pid, signal.SIGINT)
        assert (ours.communicate()[0], ours.returncode) == ("saved\n", 7)
    report = json.loads(Path("report.json").read_text())
    assert report["stopped_by"] == "signal"
    assert report["steps"] > 0


@integration
@pytest.mark.parametrize("launch", ["exec {}", "{} & wait"])
def test_a_script_that_ignores_its_interrupt_is_ended(launch):
    ignores = "import signal\nfor number in 2, 15: signal.signal(number, signal.SIG_IGN)"
    script = launch.format(f"{sys.executable} {write(ignores + ENDLESS)}")
    done, report = profile_command(["--duration=0.5"], ["sh", "-c", script])
    assert done.returncode == 0
    assert report["steps"] > 0
    assert not living([int(Path("pid").read_text())])


@integration
def test_a_step_that_hangs_is_the_envs_time():
    script = "Walk().step(0); Walk(lambda: time.sleep(999)).step(0)"
    report = profile(script, "--duration=1.5")[1]
    assert (report["steps"], round(report["shares"]["env"])) == (1, 1)


@pytest.mark.parametrize(
    ("start", "call"),
    [
        ("fork", "step"),
        *(
            pytest.param(*case, marks=integration)
            for case in [("fork", "round"), ("spawn", "step"), ("forkserver", "round")]
        ),
    ],
)
def test_workers_are_followed_and_their_steps_counted_once(start, call):
    report = profile(WORKERS, args=(start, call))[1]
    assert report["steps"] == 120
    assert report["workers"]["count"] > 1
    assert report["shares"]["ipc"] > 0.8
    assert causes_in(report)[0] == causes.STRAGGLERS.name


@integration
def test_an_env_factory_and_a_thread_are_seen_through():
    script = """
    import subprocess, threading
    def play():
        for _ in range(50):
            Walk(lambda: time.sleep(0.02)).step(0)
    if sys.argv[1:]:
        thread = threading.Thread(target=play)
        thread.start()
        thread.join()
    else:
        subprocess.run([sys.executable, __file__, "inner"])
    """
    report = profile_command((), ["sh", "-c", f"{sys.executable} {write(script)}; true"])[1]
    assert report["steps"] == 50
    assert report["shares"]["env"] > 0.8


def test_a_list_of_waiting_envs_is_found_and_so_is_a_stall():
    script = """
    envs = [Walk(lambda: time.sleep(0.004)) for _ in range(6)]
    for turn in range(40):
        for env in envs:
            env.step(0)
        if turn == 20:
            burn(0.3)
    """
    report = profile(script)[1]
    assert report["findings"][0]["cause"] == causes.SERIES.name
    assert "Each of 6 envs" in report["findings"][0]["evidence"]
    stall = report["stalls"]["longest"][0]
    assert stall["phase"] == "other"
    assert stall["seconds"] >= 0.3
    assert stall["start"] > 0.5
    assert min(column["steps_per_second"] for column in report["timeline"]) < 100


@integration
def test_workers_that_live_only_briefly_are_all_counted():
    script = """
    import multiprocessing
    def play(_):
        for _ in range(50): Walk(lambda: burn(1e-4)).step(0)
    for generation in range(25):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(play, range(4))
        time.sleep(0.15)
    """
    assert profile(script)[1]["steps"] == 25 * 4 * 50


@integration
@pytest.mark.parametrize("every", [1, 60])
def test_saving_is_a_finding_only_if_training_goes_on_after_it(every):
    script = f"""
    import json
    def note(step):
        with open("log.json", "w") as file:
            json.dump(list(range(20_000 * {every})), file)
    for step in range(1, 61):
        Walk(lambda: burn(0.003)).step(0)
        if step % {every} == 0:
            note(step)
    """
    assert (causes.LOGGING.name in causes_in(profile(script)[1])) == (every == 1)


def test_a_pickled_env_class_loads_where_there_is_no_profiler():
    script = """
    import cloudpickle
    Walk().step(0)
    open("env.pickle", "wb").write(cloudpickle.dumps(Walk))
    cloudpickle.loads(open("env.pickle", "rb").read())().step(0)
    """
    assert profile(script)[1]["steps"] == 2
    assert pickle.loads(Path("env.pickle").read_bytes())().step(0) == (0, 1.0, False, {})


def test_with_no_env_it_says_so_and_shows_the_hot_spots():
    script = "def crunch():\n    while True: sum(range(999))\ncrunch()"
    done, report = profile(script, "--duration=0.5")
    assert (report["steps"], report["findings"], report["shares"]["other"]) == (0, [], 1)
    assert "No env was seen" in done.stderr
    assert f"crunch  train.py:{line_of('range(999)')}" in done.stderr


def test_a_python_that_ignores_the_probe_is_told_of():
    done, report = profile_command((), [sys.executable, "-I", write("Walk().step(0)")])
    assert (done.returncode, sum(report["shares"].values())) == (0, 1)
    assert "No Python process was seen" in done.stderr


def test_the_scripts_text_stays_text():
    markup = "<img src=x onerror=alert(1)>\x1b[2J"
    script = WALK + "for _ in range(20): Walk().step(0); burn(0.01)"
    Path(f"{markup}.py").write_text(script)
    done, _ = profile_command(["--html=new/page.html"], [sys.executable, f"{markup}.py"])
    tags = Tags(Path("new/page.html").read_text())
    assert not tags.names & {"script", "img", "onerror", "src", "href"}
    assert f"{markup}.py:" in tags.text
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["--", "train.py"], "outpace profile -- python train.py"),
        (["--json", "--", "python", "train.py"], "--json needs a file"),
        (["--duration=soon", "--", "python", "train.py"], "such as 90s"),
        (["--html=.", "--", "python", "train.py"], "is a folder"),
        (["--html=a", "--json=a", "--", "python", "train.py"], "the same file"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(args, advice):
    write("print('ran')")
    done = cli("profile", *args)
    assert (done.returncode, done.stdout) == (2, "")
    assert advice in done.stderr


@pytest.mark.parametrize("overlap", [False, True])
def test_a_run_of_our_own_leaves_a_trace_of_every_update(train, overlap):
    run = train(Counter, steps=512, rollout_steps=128, minibatch=64, overlap=overlap)
    rows = slices_in(Path(run, "trace.json"))
    assert sum(event["args"]["steps"] for event in rows[1, "collecting"]) == run.steps
    names = [event["name"] for event in rows[1, "learning"]]
    assert (names.count("update"), names[-1]) == (len(metrics(run)), "checkpoint")

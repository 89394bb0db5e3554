"""The doctor's checks find each planted bug and overhead in a real env, and nothing else."""

import inspect
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

import faulty_envs
from faulty_envs import Film, Walker
from helpers import open_pool
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import EnvMeasurements
from outpace.tools.doctor.bug_rules import find_bugs
from outpace.tools.doctor.checks import ENDLESS_STEPS, find_leak, run_checks
from outpace.training.session import prepare_settings
from outpace.training.user_settings import merge_settings
from outpace_worker.checks import hot_spots
from outpace_worker.checks.timing import StepTimer
from outpace_worker.profiler.lines import line_to_change

integration = pytest.mark.integration
MEASURED = EnvMeasurements(step=1e-5, step_cpu=1e-5)


class CountingProbe:
    """Makes each round of random play last a number of steps, so that its speed cannot matter."""

    def __init__(self, probe, steps_per_round):
        self._probe, self._steps_per_round, self._steps = probe, steps_per_round, 0
        self.process_usage = probe.process_usage

    def ask(self, name, *args):
        if name != "sanity_check":
            return self._probe.ask(name, *([0.01] if name == "hot_spots" else args))
        goal = self._steps + self._steps_per_round
        while True:
            seen = self._probe.ask(name, 0.005)
            self._steps = seen["steps"]
            if seen["fault"] or self._steps >= goal:
                return seen


@contextmanager
def probe_for(env, **env_args):
    with closing(
        EnvProbe(prepare_settings(merge_settings(None, None, env_args, {"env": env}))[0])
    ) as probe:
        yield probe


def diagnose(env, steps_per_round=ENDLESS_STEPS // 3, **env_args):
    with probe_for(env, **env_args) as probe:
        return run_checks(CountingProbe(probe, steps_per_round), MEASURED)


def bugs_in(env, **env_args):
    return list(find_bugs(diagnose(env, **env_args), MEASURED, SimpleNamespace(free_bytes=8e9)))


def line_of(text):
    lines = inspect.getsource(faulty_envs).splitlines()
    return f"faulty_envs.py:{1 + next(i for i, line in enumerate(lines) if text in line)}"


@integration
@pytest.mark.parametrize("env", [Walker, "CartPole-v1", "Pendulum-v1"])
def test_a_correct_env_has_no_bugs(env):
    assert bugs_in(env) == []


@integration
@pytest.mark.parametrize(
    ("ailment", "cause", "evidence"),
    [
        ("NaN", "The env returns NaN", "observation[1] was nan after 30 steps"),
        ("NaN reward", "The env returns NaN", "The reward was nan after 30 steps"),
        ("outside", "Observations are outside their space", "observation[1] was 99 after 50 steps"),
        ("unseeded", "The env ignores its seed", "no run can be repeated"),
        ("global seed", "The env ignores its seed", "to make up for that"),
        ("endless", "Episodes never end", "None ended in"),
        ("constant", "The reward is constant", "It was 0.5"),
        ("leak", "The env leaks memory", "It grew by"),
        ("raises later", "The env raised an error", line_of("the gearbox fell out")),
    ],
)
def test_a_planted_bug_is_the_only_one_found(ailment, cause, evidence):
    (finding,) = bugs_in(Walker, ailment=ailment)
    assert finding.cause == cause
    assert evidence in finding.evidence


@integration
def test_pixels_outside_their_space_are_a_bug():
    (finding,) = bugs_in(Film, side=20, declared=1)
    assert "outside its declared bounds [0, 1]" in finding.evidence


@integration
def test_the_size_of_info_is_measured():
    info = diagnose(Walker, steps_per_round=20, ailment="heavy info").seen["info"]
    assert (info["largest"], round(info["bytes"], -4)) == (faulty_envs.MARKUP, 400_000)


@integration
@pytest.mark.parametrize(
    ("ailment", "kind", "line"),
    [("renders", "rendering", "self.render()"), ("sleeps", "sleeping", "time.sleep(0.01)")],
)
def test_the_line_that_renders_or_sleeps_is_named(ailment, kind, line):
    with probe_for(Walker, ailment=ailment) as probe:
        profiles = (probe.ask("hot_spots", 0.05)[kind] for _ in range(200))
        assert next(place for share, place in profiles if share).endswith(line_of(line))


@integration
def test_time_in_numpy_is_charged_to_the_envs_own_line():
    with probe_for(Walker, ailment="computes") as probe:
        spots = (spot for _ in range(200) for spot in probe.ask("hot_spots", 0.05)["functions"])
        for spot in spots:
            assert spot["file"] == faulty_envs.__file__
            if spot["function"] == "solve":
                break
    assert f"{spot['file']}:{spot['line']}".endswith(line_of("eigvals"))


@pytest.mark.parametrize(
    ("megabytes", "leak"),
    [([50, 55, 60], (10e6, 200)), ([50, 90, 90], None), ([50, 450], (400e6, 100))],
)
def test_a_leak_is_steady_or_huge_growth_and_not_a_cache_that_fills(megabytes, leak):
    assert find_leak([(size * 1e6, 100 * i) for i, size in enumerate(megabytes)]) == leak


def test_a_sample_between_two_lines_counts_for_its_function():
    code = sys._getframe().f_code
    profiled = SimpleNamespace(f_code=hot_spots.profiled.__code__)
    tally = hot_spots._StackSamples()
    tally.add(SimpleNamespace(f_code=code, f_globals={}, f_lineno=None, f_back=profiled), 1.0)
    (spot,) = tally.summary()["functions"]
    assert (spot["function"], spot["line"]) == (code.co_name, code.co_firstlineno)


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        (["own.step", "own.tidy", "pandas.concat", "pandas.core.inner"], "own.tidy"),
        (["own.step", "highway.step", "highway.road.act", "scipy.solve"], "highway.road.act"),
        (["highway.step", "own.reward", "pandas.groupby"], "own.reward"),
    ],
)
def test_time_in_a_library_is_charged_to_the_line_that_called_it(stack, expected):
    def frame(name):
        module, _, function = name.rpartition(".")
        return (
            module,
            "/work/own.py" if module == "own" else f"/site-packages/{module}.py",
            function,
        )

    assert stack[line_to_change([frame(name) for name in stack])] == expected


def test_an_episodes_length_leaves_out_the_unfinished_one():
    timer = StepTimer(open_pool("Pendulum-v1", max_episode_steps=50)._envs, None, lambda _: None)
    timer.run(0, min_steps=130)
    assert timer.timings()["episode_steps"] == 50

"""`outpace doctor` from end to end. Nothing here depends on what the timings turn out to be."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import pytest

import faulty_envs
import outpace
from envs import Endless
from faulty_envs import Film, Walker
from helpers import cli
from outpace.tools.report import other_programs

pytestmark = pytest.mark.integration


def bugs_in(report):
    return [finding.cause for finding in report.findings if finding.kind == "bug"]


def test_the_command_prints_a_consistent_report_and_leaves_no_run():
    done = cli("doctor", "CartPole-v1", "--envs=4", "--steps=1k", "--out=run", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert report["plan"].keys() >= {"kind", "envs", "workers", "device"}
    candidates = {(candidate["kind"], candidate["envs"]) for candidate in report["candidates"]}
    assert candidates == {("inline", 4), ("central", 4), ("actors", 4)}
    assert 0 < report["predicted_steps_per_second"] < report["ceiling_steps_per_second"]
    assert sum(report["shares"].values()) == pytest.approx(1)
    for finding in report["findings"]:
        assert finding.keys() >= {"cause", "evidence", "fix", "predicted_speedup"}
        assert finding["kind"] == "speed"
    speedups = [finding["predicted_speedup"] for finding in report["findings"]]
    if speedups and report["findings"][0]["cause"] == other_programs.CAUSE:  # Such as other tests.
        del speedups[0]
    assert speedups == sorted(speedups, reverse=True)
    assert list(Path().iterdir()) == []


def test_the_report_names_the_algorithm_and_the_time_of_the_budget():
    report = outpace.doctor(partial(Endless, delay=0.02), steps=50_000)
    assert report.algo == "sac"
    assert report.predicted_seconds == pytest.approx(50_000 / report.predicted_steps_per_second)
    assert "50,000 steps would take about" in report.outlook
    assert outpace.doctor(Endless, time=60).predicted_seconds == 60


def test_an_env_that_fails_after_a_while_still_gets_its_named_plan_and_a_page():
    options = {"env_arg": {"ailment": "raises later"}, "plan": "inline", "html": "new/page.html"}
    report = outpace.doctor(Walker, **options)
    assert bugs_in(report) == ["The env raised an error"]
    assert (report.plan["kind"], report.plan["envs"], report.plan["settings"]) == ("inline", 8, {})
    assert "the gearbox fell out" in Path("new/page.html").read_text()


def test_large_images_are_reported():
    report = outpace.doctor(Film, env_arg={"side": 320}, device="cpu")
    assert "At 320x320 a gradient step takes" in str(report.findings)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Walker("NaN"),
        lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(
            gymnasium.vector.SyncVectorEnv([lambda: Walker("NaN")] * 2)
        ),
        lambda: gymnasium.vector.SyncVectorEnv([lambda: Walker("NaN")] * 2),
    ],
)
def test_an_env_object_is_checked_and_left_unchanged(make):
    env = make()
    assert bugs_in(outpace.doctor(env)) == ["The env returns NaN"]
    assert "step" not in vars(env)


@pytest.mark.parametrize(
    ("ailment", "cause", "where"),
    [
        ("fails to start", "The env raised an error", "in __init__, at "),
        ("raises", "The env raised an error", "in step, at "),
        ("hangs", "The env hangs", "in step, at "),
        ("segfaults", "The env crashed its process", "SIGSEGV"),
    ],
)
def test_a_broken_env_gets_one_finding_and_no_plan(ailment, cause, where):
    step_timeout = 2 if ailment == "hangs" else 100
    report = outpace.doctor(Walker, env_arg={"ailment": ailment}, step_timeout=step_timeout)
    (finding,) = report.findings
    assert (report.plan, report.candidates, finding.cause) == (None, [], cause)
    assert where in finding.evidence


def test_the_command_exits_with_1_and_no_traceback_for_a_broken_env():
    env = f"{faulty_envs.__file__}:Walker"
    done = cli("doctor", env, "--env-arg=ailment=raises", "--html=a.html", "--json")
    assert (done.returncode, json.loads(done.stdout)["plan"]) == (1, None)
    assert "Traceback" not in done.stderr
    assert "The env raised an error" in Path("a.html").read_text()


@pytest.mark.parametrize(
    ("options", "advice"), [({"html": "."}, "is a folder"), ({"epoch": 1}, "Did you mean")]
)
def test_bad_usage_is_an_error_and_not_a_finding(options, advice):
    with pytest.raises(outpace.UsageError, match=advice):
        outpace.doctor(Walker, **options)

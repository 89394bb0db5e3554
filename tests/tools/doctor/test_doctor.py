"""`outpace doctor` finds what is wrong with an env, and nothing that is not."""

import functools
import inspect
import json
from pathlib import Path

import gymnasium
import pytest

import faulty_envs
import outpace
from faulty_envs import MARKUP, Film, Walker
from helpers import cli
from html_tags import Tags
from viewing import report_page

pytestmark = pytest.mark.integration

WALKER = f"{faulty_envs.__file__}:Walker"


@functools.cache
def examined(ailment=None):
    # On a busy machine the learner can be timed so slow that no reset would be worth curing.
    light = {"epochs": 1} if ailment == "slow reset" else {}
    return outpace.doctor(Walker, env_arg={"ailment": ailment}, step_timeout=2, **light)


def causes(report, kind):
    return [finding.cause for finding in report.findings if finding.kind == kind]


def found(report, cause):
    (finding,) = [finding for finding in report.findings if cause in finding.cause]
    return finding


def line_of(text):
    lines = inspect.getsource(faulty_envs).splitlines()
    return f"faulty_envs.py:{1 + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("env", [Walker, "CartPole-v1", "Pendulum-v1"])
def test_a_sound_env_has_no_bugs_and_no_waste(env):
    report = outpace.doctor(env)
    assert causes(report, "bug") == []
    assert not any(word in str(report) for word in ("renders", "real time", "heavy", "Resets"))
    assert 0 < report.predicted_steps_per_second <= report.ceiling_steps_per_second
    assert {candidate["kind"] for candidate in report.candidates} == {"inline", "central", "actors"}
    assert sum(report.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("ailment", "cause", "evidence"),
    [
        ("NaN", "The env returns NaN", "observation[1] was nan after 30 steps"),
        ("NaN reward", "The env returns NaN", "The reward was nan after 30 steps"),
        ("outside", "Observations are outside their space", "observation[1] was 99 after 50 steps"),
        ("unseeded", "The env ignores its seed", "no run can be repeated"),
        ("global seed", "The env ignores its seed", "Outpace makes up for that"),
        ("endless", "Episodes never end", "None ended in"),
        ("constant", "The reward is constant", "It was 0.5"),
        ("leak", "The env leaks memory", "It gained"),
        ("raises later", "The env raised an error", line_of("the gearbox fell out")),
    ],
)
def test_a_bug_is_named_alone_and_there_is_still_a_plan(ailment, cause, evidence):
    report = examined(ailment)
    assert causes(report, "bug") == [cause]
    assert evidence in found(report, cause).evidence
    assert report.plan["envs"] >= 1


def test_pixels_outside_their_space_are_a_bug():
    report = outpace.doctor(Film, env_arg={"side": 20, "declared": 1})
    assert "outside its declared bounds [0, 1]" in found(report, "Images are outside").evidence


@pytest.mark.parametrize(
    ("ailment", "cause", "evidence", "least_gain"),
    [
        ("renders", "Rendering is in", line_of("self.render()"), 5),
        ("sleeps", "locked to real time", line_of("time.sleep(0.01)"), 10),
        ("sleeps", "More copies", "With 1 copy", 8),
        ("sleeps", "off-policy", "rule of thumb", 1.5),
        ("slow reset", "Resets are slow", "One takes 2", 2),
        ("heavy info", "info is heavy", "400 kB", 1),
    ],
)
def test_waste_is_found_with_its_gain(ailment, cause, evidence, least_gain):
    report = examined(ailment)
    finding = found(report, cause)
    assert evidence in finding.evidence
    assert finding.predicted_speedup >= least_gain
    gains = [finding.predicted_speedup for finding in report.findings]
    assert gains == sorted(gains, reverse=True)


def test_large_images_and_a_decision_at_every_tick_are_found():
    report = outpace.doctor(Film, device="cpu", image_size=160)
    assert "The limit is learning" in report.bottleneck
    assert "image_size=84" in found(report, "images are large").fix
    assert 3 < found(report, "every tick").predicted_speedup <= 4.01


def test_images_that_train_would_shrink_are_found_too():
    report = outpace.doctor(Film, device="cpu")
    assert "They are 160x160. The plan above shrinks them to 80x80" in str(report.findings)


def test_the_hottest_function_is_the_envs_own_line_and_not_numpys():
    hottest = examined("computes").hot_spots[0]
    assert hottest["function"] == "solve"
    assert f"{hottest['file']}:{hottest['line']}".endswith(line_of("eigvals"))
    assert hottest["share"] > 0.5


def test_a_named_plan_is_the_one_examined_and_a_better_one_is_offered():
    report = outpace.doctor(faulty_envs.indexed_sleeper, plan="inline")
    assert (report.plan["kind"], report.plan["envs"], report.plan["settings"]) == ("inline", 8, {})
    assert found(report, "rule out a faster plan").predicted_speedup > 8


@pytest.mark.parametrize(
    "make",
    [
        lambda: Walker("NaN"),
        lambda: gymnasium.vector.SyncVectorEnv([lambda: Walker("NaN")] * 2),
        lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(
            gymnasium.vector.SyncVectorEnv([lambda: Walker("NaN")] * 2)
        ),
    ],
)
def test_an_env_that_is_already_made_is_examined_and_left_as_it_was(make):
    env = make()
    assert causes(outpace.doctor(env), "bug") == ["The env returns NaN"]
    assert "step" not in vars(env)


@pytest.mark.parametrize(
    ("ailment", "cause", "where"),
    [
        ("fails to start", "The env raised an error", line_of("no licence")),
        ("raises", "The env raised an error", line_of("ValueError(MARKUP)")),
        ("hangs", "The env hangs", line_of("sleep(600)")),
        ("segfaults", "The env crashed its process", "SIGSEGV"),
    ],
)
def test_a_broken_env_gets_a_diagnosis_and_no_traceback(ailment, cause, where):
    options = f"--env-arg=ailment={ailment}", "--step-timeout=1", "--html=a.html"
    done = cli("doctor", WALKER, *options, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["plan"], report["candidates"]) == (1, None, [])
    assert [finding["cause"] for finding in report["findings"]] == [cause]
    assert where in report["findings"][0]["evidence"]
    assert "Traceback" not in done.stderr
    assert cause in Path("a.html").read_text()


def test_the_command_gives_the_contracts_keys_and_leaves_no_run():
    done = cli("doctor", "CartPole-v1", "--envs=4", "--steps=1k", "--out=run", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert report["plan"].keys() >= {"kind", "envs", "workers", "device"}
    assert all(candidate["envs"] == 4 for candidate in report["candidates"])
    assert report["ceiling_steps_per_second"] > report["predicted_steps_per_second"]
    for finding in report["findings"]:
        assert finding.keys() >= {"cause", "evidence", "fix", "predicted_speedup"}
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("options", "advice"), [({"html": "."}, "is a folder"), ({"epoch": 1}, "Did you mean")]
)
def test_bad_usage_is_an_error_and_no_diagnosis(options, advice):
    with pytest.raises(outpace.UsageError, match=advice):
        outpace.doctor(Walker, **options)


def test_the_report_fits_one_screen_however_much_was_found(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("LINES", "40")
    report = examined("sleeps")
    many = outpace.Report(**vars(report) | {"findings": report.findings * 4})
    lines = str(many).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert sum(report.findings[0].cause in line for line in lines) == 4


@pytest.mark.parametrize("ailment", ["raises", "heavy info"])
def test_the_envs_text_stays_text(ailment):
    report = outpace.doctor(Walker, env_arg={"ailment": ailment}, html="new/page.html")
    tags = Tags(Path("new/page.html").read_text())
    assert not tags.names & {"script", "img", "onerror", "src", "href"}
    assert "<img src=x onerror=alert(1)>" in tags.text
    assert "\x1b" not in str(report)


def test_the_page_draws_its_charts_in_a_browser_and_fetches_nothing():
    report = outpace.doctor(Walker, env_arg={"ailment": "heavy info"}, html="page.html")
    with report_page("page.html") as page:
        assert page.title().startswith("Outpace doctor")
        assert MARKUP.split("\x1b")[0] in page.inner_text("body")
        ceiling, chosen = (page.locator(".track i").nth(n).bounding_box()["width"] for n in (0, 1))
        share = report.predicted_steps_per_second / report.ceiling_steps_per_second
        assert chosen / ceiling == pytest.approx(share, abs=0.02)
        assert page.locator("svg rect").first.is_visible()

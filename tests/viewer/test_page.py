"""The live page, in headless Chromium."""

import shutil
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from numbered_envs import MARKUP, Numbered
from viewing import NUMBERED_ENVS, serving

pytestmark = pytest.mark.integration
expect.set_options(timeout=60_000)

# What the page shows for a frame: a pixel of each image, and the numbers.
READ = """() => {
    const find = (query) => document.querySelector(query);
    const pixel = (query) => [...find(query).getContext("2d").getImageData(1, 1, 1, 1).data];
    const text = (query) => find(query).textContent;
    const step = (query) => Number(text(query).match(/[0-9]+/)[0]);
    return {
        obs: pixel("#images canvas"), render: pixel("#render canvas"),
        steps: ["#step", "#observation .step", "#render .step"].map(step),
        action: text("#action"), reward: text("#reward"),
    };
}"""
COLLECT = f"""(count) => new Promise((done, fail) => {{
    setTimeout(() => fail("too few frames"), 300000);
    const frames = [];
    const note = ({{ detail }}) =>
        frames.push({{ ...({READ})(), ...detail }}) === count && done([...frames]);
    document.getElementById("live").addEventListener("frame", note);
}})"""
PAINTS = "async (count) => { while (count-- > 0) await new Promise(requestAnimationFrame); }"
CURVES = """() => Bokeh.documents.map((each) => each.roots()[0].renderers
    .filter((line) => line.name && line.visible && line.data_source.data.x.length).length)"""
# As a browser treats a tab that has been hidden for some minutes.
HIDE = """() => {
    Object.defineProperty(document, "hidden", { value: true });
    window.setTimeout = window.requestAnimationFrame = () => 0;
}"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", errors.append)
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or errors.append(r.url))
        yield page
        assert not errors


def training(*args):
    options = "--time=10m", "--out=run", "--watch", "--env-arg=camera=1"
    settings = "--set=rollout_steps=64", "--set=watch_share=0.3"
    return serving("train", f"{NUMBERED_ENVS}:Numbered", *options, *settings, *args)


def test_observation_and_render_show_the_same_step_and_the_controls_move_both(page):
    slow = "--env-arg=length=200", "--env-arg=delay=0.015"
    with training("--plan=central", "--envs=2", *slow) as (address, trainer):
        page.goto(address)
        frames = page.evaluate(COLLECT, 90)
        assert len({frame["obs"][0] for frame in frames}) > 20
        for frame in frames:
            assert frame["obs"] == frame["render"]
            assert frame["steps"] == [frame["obs"][0]] * 3
            if frame["action"] in ("0", "1") and frame["obs"][0] < 99:
                assert float(frame["reward"]) == frame["obs"][0] + int(frame["action"]) / 2

        page.get_by_label("The env instance to follow").select_option("1")
        assert {frame["render"][1] for frame in page.evaluate(COLLECT, 30)[1:]} == {1}

        page.get_by_label("Pause").click()
        expect(page.locator("#age")).to_contain_text("Paused")
        page.evaluate(PAINTS, 2)
        held = page.evaluate(READ)
        page.evaluate(PAINTS, 20)
        assert page.evaluate(READ) == held
        page.get_by_label("Step back").click()
        expect(page.locator("#step")).not_to_have_text(str(held["obs"][0]))
        page.keyboard.press("ArrowRight")
        expect(page.locator("#step")).to_have_text(str(held["obs"][0]))
        assert page.evaluate(READ) == held

        page.keyboard.press(" ")  # A button that was clicked has the focus.
        expect(page.locator("#age")).to_have_text("Training, live")
        expect(page.locator("#time-note")).to_contain_text("left")

        trainer.terminate()
        expect(page.locator("#state")).to_have_text("Interrupted")
        expect(page.get_by_label("The env instance to follow")).to_be_disabled()


def test_no_frame_is_shown_twice_and_a_hidden_tab_learns_how_the_run_ended(page):
    with training("--plan=inline", "--until-return=1000") as (address, trainer):
        page.goto(address)
        frames = page.evaluate(COLLECT, 60)
        expect(page.locator("#age")).to_have_text("The newest policy, in real time")
        expect(page.locator("#return-note")).to_contain_text("target 1,000")
        times = [frame["time"] for frame in frames[10:]]  # At first, the layout redraws some.
        assert all(earlier < later for earlier, later in pairwise(times))
        page.evaluate(HIDE)
        trainer.terminate()
        trainer.wait()
        expect(page.locator("#state")).to_have_text("Interrupted")
        expect(page.locator("#reason")).to_contain_text(f"outpace watch {Path('run').absolute()}")


def test_the_page_says_when_steps_stop_and_when_the_trainer_is_killed(page):
    with training("--plan=inline") as (_, trainer), serving("watch", "run", "--port=0") as server:
        page.goto(server[0])
        expect(page.locator("#state")).to_have_text("Training")
        psutil.Process(trainer.pid).children()[0].suspend()
        expect(page.locator("#state")).to_have_text("No steps")
        expect(page.locator("#rate")).to_have_text("0")
        trainer.kill()
        expect(page.locator("#state")).to_have_text("Not running")
        expect(page.locator("#reason")).to_contain_text("outpace resume")


def test_a_slow_browser_drops_frames_and_keeps_moving(page):
    page.add_init_script("window.requestAnimationFrame = (draw) => setTimeout(draw, 400)")
    with training("--plan=inline", "--env-arg=length=200") as (address, _):
        page.goto(address)
        steps = [frame["obs"][0] for frame in page.evaluate(COLLECT, 12)]
        assert any(later - earlier > 1 for earlier, later in pairwise(steps))


def test_text_from_a_run_is_never_parsed_as_html(page):
    faults = "--env-arg=scene=raises", "--env-arg=fails_at=300", "--env-arg=delay=0.01"
    with training("--plan=central", "--envs=1", *faults) as (address, _):
        page.goto(address)
        expect(page.locator("#render-problem")).to_contain_text(f"RuntimeError: {MARKUP}")
        expect(page.locator("#faults")).to_contain_text(MARKUP)
        expect(page.locator("#plan")).to_contain_text("<img src=x")
        assert page.locator("main img").count() == 0


def test_finished_runs_overlay_and_fit_a_phone(page, train):
    def stop_after_a_video(update):
        if any(Path("<b>one/videos").glob("*.mp4")):
            update.stop()

    train(Numbered, time="10m", out="<b>one", video_every="1s", callback=stop_after_a_video)
    train("CartPole-v1", steps=5000, out="two", seeds=2, entropy=0.5)
    with serving("watch", "<b>one", "two", "--port=0") as (address, _):
        page.goto(address)
        page.wait_for_selector("#charts[aria-busy=false]")
        assert page.evaluate(CURVES) == [2] * 6
        expect(page.locator("#differences tbody tr").last).to_contain_text("two/seed-1")
        expect(page.locator("#differences thead")).to_contain_text("entropy")
        page.get_by_role("checkbox", name="two").uncheck()
        assert page.evaluate(CURVES) == [1] * 6
        expect(page.locator("h1")).to_have_text("<b>one")
        expect(page.locator("video")).to_have_js_property("videoHeight", 424)
        assert page.locator("#videos option").count() == len(list(Path("<b>one/videos").iterdir()))
        page.get_by_role("button", name="two/seed-0").click()
        expect(page.locator("#steps-note")).to_have_text("of 5,000")
        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360")

"""The doctor's report is shown correctly in a terminal and as a page."""

from dataclasses import replace
from pathlib import Path

import pytest

from faulty_envs import MARKUP
from html_tags import Tags
from outpace import Report
from outpace.tools.doctor.page import render_page
from outpace.tools.report.findings import Finding, bug
from outpace.tools.report.outputs import ReportFile
from viewing import report_page

REPORT = Report(
    env=MARKUP,
    findings=[Finding("Resets are slow", f"{MARKUP} " * 3, "Fix it. " * 20, predicted_speedup=2)],
    plan={"kind": "inline"},
    predicted_steps_per_second=250.0,
    ceiling_steps_per_second=1000.0,
    shares={"env": 0.25, "learning": 0.75},
    candidates=[{"label": "inline", "predicted_steps_per_second": 250.0}],
    devices=[{"name": "cpu", "model": "", "acting_seconds": 1e-5, "gradient_step_seconds": 1e-3}],
    hot_spots=[{"function": "solve", "file": MARKUP, "line": 7, "share": 0.9}],
    measured={"summary": "a step takes 1 ms", "step_samples": [1e-3, 1e-3, 2e-2]},
)


def test_the_report_fits_one_screen_and_names_every_finding_with_bugs_first(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("LINES", "40")
    findings = [*REPORT.findings * 12, bug("The env returns NaN", "It did.", "Do not.")]
    lines = str(replace(REPORT, findings=findings)).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    badges = [line.split()[0] for line in lines if "Resets are slow" in line or "NaN" in line]
    assert badges == ["BUG"] + ["2.0x"] * 12


@pytest.mark.parametrize("report", [REPORT, Report("broken", [bug("It raised", MARKUP, "")])])
def test_markup_and_escape_codes_from_the_env_are_shown_as_text(report):
    tags = Tags(render_page(report))
    assert not tags.names & {"script", "img", "onerror", "src", "href"}
    assert "<img src=x onerror=alert(1)>" in tags.text
    assert "\x1b" not in str(report)


@pytest.mark.integration
def test_the_page_draws_its_charts_in_a_browser_and_fetches_nothing():
    Path("page.html").write_text(render_page(REPORT))
    with report_page("page.html") as page:
        assert page.title().startswith("Outpace doctor")
        assert MARKUP.split("\x1b")[0] in page.inner_text("body")
        ceiling, chosen = (page.locator(".bar i").nth(n).bounding_box()["width"] for n in (0, 1))
        assert chosen / ceiling == pytest.approx(0.25, abs=0.02)
        assert page.locator("svg rect").first.is_visible()


def test_a_report_is_written_through_a_link_to_a_file_that_does_not_exist_yet():
    Path("link.html").symlink_to("target.html")
    file = ReportFile("link.html", "--html", "doctor.html")
    assert not Path("target.html").exists()
    file.write("the page")
    assert Path("link.html").is_symlink()
    assert Path("target.html").read_text() == "the page"

"""The doctor's speed findings, for envs and machines that are written down as numbers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from outpace.config import defaults
from outpace.config.plan import allowed_kinds
from outpace.planner.measurements import (
    Acting,
    Device,
    EnvMeasurements,
    Learning,
    Machine,
    PlanRequest,
)
from outpace.tools.doctor.checks import Diagnostics
from outpace.tools.doctor.speed_rules import Scenario, find_speedups
from outpace_worker.checks.shared_state import INDEPENDENT
from outpace_worker.envs.spaces import read_spec

VECTORS = read_spec(Box(-1, 1, (2,)), Discrete(2))
PIXELS = read_spec(Box(0, 255, (160, 160, 3), np.uint8), Discrete(2))
FAST = EnvMeasurements(step=2e-5, step_cpu=2e-5, episode_steps=50, sharing=INDEPENDENT)
COMPUTES = replace(FAST, step=2e-3, step_cpu=2e-3)
WAITS = replace(FAST, step=0.01, step_median=0.01, waits=True)
RENDERS = Diagnostics(profile={"rendering": (0.99, "env.py:7")})
SLEEPS = Diagnostics(profile={"sleeping": (0.99, "env.py:7")})
HEAVY_INFO = Diagnostics(seen={"info": {"bytes": 400_000, "largest": "map", "seconds": 1e-5}})


def cpu(backend, acting, gradient_step):
    learning = Learning(gradient_step, gradient_step / 200)
    return Device(
        name="cpu",
        backend=backend,
        act_backend=backend,
        acting=acting,
        acting_alone=acting,
        learning=learning,
        learning_alone=learning,
        minibatch=64,
    )


def time_network(network):
    if not network.spec.images:
        return (cpu("compiled", Acting(8e-6, 1e-6), 5e-5),)
    pixels = np.prod(network.spec.images[0].stored_shape[:2])
    return (cpu("torch", Acting(3e-4, 2e-4), 3e-6 * pixels),)


def machine_for(job):
    return Machine(cores=2, free_bytes=8e9, round_trip=6e-5, devices=time_network(job.network))


def findings_for(env, found=None, spec=VECTORS, **settings):
    settings = defaults.before_launch({"env": "an id", "seed": 0, "algo": "ppo", **settings})
    job = PlanRequest.of(settings, None, spec, allowed_kinds(settings), None, False)
    case = Scenario(job, env, machine_for(job), found or Diagnostics(), machine_for)
    return list(find_speedups(case))


def named(cause, findings):
    (finding,) = [finding for finding in findings if cause in finding.cause]
    return finding


@pytest.mark.parametrize("env", [FAST, COMPUTES])
def test_an_env_with_no_overhead_is_not_said_to_have_any(env):
    causes = " ".join(finding.cause for finding in findings_for(env))
    assert not any(word in causes for word in ("Rendering", "real time", "heavy", "Resets"))


@pytest.mark.parametrize(
    ("env", "found", "cause", "evidence", "min_speedup"),
    [
        (COMPUTES, RENDERS, "Rendering is in", "env.py:7", 5),
        (WAITS, SLEEPS, "The env sleeps", "env.py:7", 10),
        (WAITS, None, "side by side", "With 1 ", 8),
        (WAITS, None, "off-policy", "would take 100 steps/s", 1),
        (replace(FAST, reset=0.02), None, "Resets are slow", "takes 20 ms", 2),
        (FAST, HEAVY_INFO, "info is heavy", "400 kB", 1),
    ],
)
def test_an_overhead_is_found_with_its_speedup(env, found, cause, evidence, min_speedup):
    finding = named(cause, findings_for(env, found))
    assert evidence in finding.evidence
    assert finding.predicted_speedup >= min_speedup


@pytest.mark.parametrize(("function", "is_found"), [("keep_books", True), ("step", False)])
def test_a_part_of_the_step_that_takes_most_of_it_is_found(function, is_found):
    spot = {"function": function, "file": str(Path("env.py").absolute()), "line": 7, "share": 0.9}
    findings = findings_for(COMPUTES, Diagnostics(profile={"functions": [spot]}))
    assert [f.badge[0] for f in findings if "env.py:7" in f.evidence] == ["<"] * is_found


def test_only_a_measured_gain_is_shown_as_a_prediction():
    Path("env.py").write_text("\n" * 6 + "time.sleep(1 / fps)")
    capped = Diagnostics(profile={"sleeping": (0.99, f"{Path('env.py').absolute()}:7")})
    at_50_hz = replace(WAITS, step=0.02, step_median=0.02)
    assert named("locked to real time", findings_for(at_50_hz, capped)).badge[0].isdigit()
    assert named("seems locked", findings_for(at_50_hz)).badge[0] == "<"
    assert named("off-policy", findings_for(WAITS)).badge == "?"


def test_large_images_and_a_decision_at_every_tick_are_found():
    findings = findings_for(replace(FAST, episode_steps=200), spec=PIXELS, plan="inline", envs=8)
    assert named("Learning is the limit", findings)
    assert "image_size=84" in named("images are large", findings).fix
    assert 3 < named("every tick", findings).predicted_speedup <= 4


def test_a_setting_that_rules_out_a_faster_plan_is_found():
    findings = findings_for(replace(WAITS, takes_index=True), plan="inline")
    assert named("rule out a faster plan", findings).predicted_speedup > 8

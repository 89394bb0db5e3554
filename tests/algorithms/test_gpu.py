"""What only a CUDA device can show. The other back-end tests also run on one, when it is there."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import outpace
from device_cases import every_network
from envs import MIXED_ACTIONS, bit_quiz, picture_quiz
from helpers import latest, same_arrays
from outpace.config import defaults
from outpace.config.plan import Plan
from outpace.nn import cuda
from outpace.nn.policy import NetworkSpec
from outpace.planner.fast_paths import with_fast_paths
from outpace_worker.envs.spaces import read_spec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

PIXELS = read_spec(Box(0, 255, (84, 84, 3), np.uint8), Discrete(4))
VECTORS = read_spec(Box(-1, 1, (9,)), MIXED_ACTIONS)


def checked(spec, **settings):
    config = defaults.resolve(defaults.before_launch({"seed": 0, **settings}), spec, None, False)
    plan = Plan("inline", 8, 0, "cuda:0", "torch", False, "cuda:0", "torch", 1, 1)
    return with_fast_paths(plan, config, NetworkSpec.of(spec, config, None))


@pytest.mark.parametrize("spec", [PIXELS, VECTORS])
def test_graphs_match_plain_calls_and_bfloat16_is_used_only_for_a_cnn(spec):
    plan = checked(spec, mixed_precision=True)
    assert plan.cuda_graphs
    assert plan.mixed_precision == (spec is PIXELS)


@pytest.mark.parametrize("spec", [PIXELS, VECTORS])
@pytest.mark.parametrize("graph", [cuda.GraphedStep, cuda.GraphedForward])
def test_a_graph_that_gives_other_results_is_not_used(spec, graph, monkeypatch):
    call = graph.__call__
    wrong = {
        cuda.GraphedStep: lambda self, share, *rest: call(self, share.flip(0).cumsum(0), *rest),
        cuda.GraphedForward: lambda self, arrays: call(self, arrays)[::-1] + np.float32(0.5),
    }
    monkeypatch.setattr(graph, "__call__", wrong[graph])
    assert not checked(spec).cuda_graphs


@pytest.mark.parametrize("plan", ["auto", "inline", "central", "actors"])
@pytest.mark.parametrize("env", [bit_quiz, picture_quiz])
def test_ppo_learns_on_the_fast_paths_and_the_policy_loads_on_the_cpu(train, env, plan):
    run = train(env, plan=plan, device="cuda", steps=6000, envs=4)
    assert (run.plan["device"], run.plan["cuda_graphs"]) == ("cuda:0", True)
    policy, show = outpace.load(run), env().show
    assert [policy.act(show(bit)) for bit in (0, 1)] == [0, 1]


@pytest.mark.parametrize("env", [bit_quiz, picture_quiz])
@pytest.mark.parametrize(
    "settings", [{"algo": "impala"}, {"algo": "rainbow"}, {"recurrent": True}], ids=str
)
def test_the_other_learners_learn_on_the_gpu(train, env, settings):
    run = train(env, plan="auto", device="cuda", steps=8000, envs=4, **settings)
    assert run.plan["cuda_graphs"] == ("algo" in settings)
    assert outpace.evaluate(run, env).mean_return == 1


@pytest.mark.parametrize("observed", [Box(-1, 1, (9,)), Box(0, 255, (84, 84, 3), np.uint8)])
def test_sacs_graph_matches_plain_calls(observed):
    assert checked(read_spec(observed, Box(-1, 1, (3,))), algo="sac").cuda_graphs


@every_network
def test_every_network_trains_with_overlap_and_loads_on_the_cpu(train, env, settings, caplog):
    run = train(env, device="cuda", steps=600, envs=2, overlap=True, **settings)
    assert run.plan["cuda_graphs"] == settings.keys().isdisjoint({"recurrent", "encoder"})
    assert "so it is off" not in caplog.text
    outpace.load(run, encoder=settings.get("encoder"))


def test_ppo_learns_in_bfloat16(train):
    run = train(picture_quiz, device="cuda", steps=6000, mixed_precision=True)
    assert run.plan["mixed_precision"]
    assert run.mean_return > 0.9


def test_a_deterministic_run_repeats(train):
    runs = [train(picture_quiz, device="cuda", steps=1000, deterministic=True) for _ in range(2)]
    assert same_arrays(*(latest(run).snapshot.weights for run in runs))


def test_a_run_resumes_without_its_gpu(train):
    run = train(picture_quiz, device="cuda", steps=500, out="run")
    again = train(picture_quiz, device="cpu", steps=1000, out="run", resume=True)
    assert (run.plan["device"], again.plan["device"], again.steps) == ("cuda:0", "cpu", 1000)

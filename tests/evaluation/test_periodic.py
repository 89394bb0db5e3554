"""Evaluation during training: where it runs, what it leaves unchanged, and which policy is best."""

import csv
import os
import re
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from gymnasium.vector import SyncVectorEnv

import outpace
from envs import Endless, bit_quiz
from helpers import latest, living, metrics, same_arrays, wait_for
from outpace.training.run_writer import RunWriter
from sims import Sim, events

slow = partial(pytest.param, marks=pytest.mark.integration)


def evaluations(run):
    with Path(run, "evaluations.csv").open(newline="") as file:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]


class Fading(Endless):
    """One-step episodes. The reward falls with each in evaluation, and rises in training."""

    def __init__(self, index=0):
        super().__init__()
        self.sign, self.reward = -1 if index == 2 else 1, 0

    def reset(self, *, seed=None, options=None):
        self.reward += self.sign
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action)[0], self.reward, True, False, {"mood": 3}


class Gated(Sim):
    """Instance 2, the evaluation env, blocks in `step` until a file appears."""

    def step(self, action):
        while self.index == 2 and not Path("open").exists():
            time.sleep(0.01)
        return super().step(action)


def test_the_best_checkpoint_is_the_best_evaluated_one_across_sessions(train):
    run = train(Fading, envs=2, steps=2000, eval_every=500, eval_episodes=3)
    first, *_, last = evaluations(run)
    assert (first["episodes"], first["info/mood"], last["steps"]) == (3, 3, 2000)
    assert first["mean_return"] > last["mean_return"]
    best = {"steps": first["steps"], "mean_return": -2, "is_evaluated": True}
    assert run.best == best
    assert outpace.load(run, checkpoint="best")._snapshot.version == first["steps"] // 256
    assert outpace.resume(run, quiet=True).best == best


def test_evaluation_neither_blocks_training_nor_changes_what_it_learns(train):
    def open_at_the_end(update):
        if update.steps >= 3000:
            Path("open").touch()

    settings = {"envs": 2, "steps": 3000, "deterministic": True}
    run = train(Gated, eval_every=200, callback=open_at_the_end, **settings)
    assert [row["steps"] for row in evaluations(run)] == [256, 3000]
    assert len({made["pid"] for made in events(what="made")}) == 2
    assert same_arrays(*(latest(r).snapshot.weights for r in (run, train(Sim, **settings))))


@pytest.mark.parametrize(
    ("plan", "algo"), [("inline", "ppo"), ("central", "impala"), slow("actors", "rainbow")]
)
def test_with_one_simulator_evaluation_runs_between_rollouts_uncounted(train, plan, algo):
    settings = {"plan": plan, "algo": algo, "rollout_steps": 100, "eval_episodes": 5}
    run = train(Sim, max_copies=1, steps=900, eval_every=300, **settings)
    assert len(events(what="made")) == 1
    assert [row["steps"] // 300 for row in evaluations(run)] == [1, 2, 3]
    assert {row["mean_return"] for row in evaluations(run)} == {20}
    assert run.steps == 900
    assert 43 <= run.episodes <= 45 <= len(events(what="episode")) - 13


def test_evaluation_between_rollouts_is_greedy_and_training_still_explores(train):
    settings = {"steps": 1024, "rollout_steps": 128, "epochs": 1, "eval_episodes": 40}
    run = train(bit_quiz(), eval_every=512, **settings)
    assert evaluations(run)[0]["mean_return"] == 1
    assert max(float(row["mean_return"]) for row in metrics(run)) < 0.9


def test_max_copies_includes_the_evaluation_env(train):
    assert train(Sim, max_copies=3, steps=50, eval_every="1h").plan["envs"] == 2
    assert {made["index"] for made in events(what="made")} == {0, 1, 2}


def test_evaluation_uses_trainings_envs_if_its_own_cannot_be_made(train, capsys):
    args = {"fault": "make", "victim": 2, "once": False}
    run = train(Sim, envs=2, env_arg=args, steps=300, eval_every=100)
    assert re.search(r"runs between rollouts\. Env (\w+ )?2", capsys.readouterr().err)
    assert evaluations(run)[-1]["steps"] == 300


@pytest.mark.integration
def test_an_evaluation_that_faults_in_every_episode_is_left_out(train, capsys):
    args = {"fault": "raise", "victim": 2, "once": False, "at": 15}
    run = train(Sim, envs=2, env_arg=args, steps=300, eval_every="1h")
    assert "evaluation at step 300 is left out" in capsys.readouterr().err
    assert evaluations(run) == []


@pytest.mark.parametrize("instances", [1, slow(2)])
def test_the_last_evaluation_stops_at_the_time_limit(train, capsys, instances):
    run = train(partial(Endless, delay=0.01), max_copies=instances, time=1, eval_every="1M")
    assert (evaluations(run), run.stopped_by) == ([], "time")
    assert "no time left" in capsys.readouterr().err


def test_evaluation_between_rollouts_waits_for_a_training_episode_to_end(train):
    run = train(Endless(), max_episode_steps=200, rollout_steps=50, steps=800, eval_every=100)
    assert (run.episodes, len(evaluations(run))) == (4, 4)


def test_a_vector_env_is_not_made_twice_if_that_exceeds_max_copies(train):
    train(lambda: SyncVectorEnv([Sim] * 4), max_copies=5, steps=100, eval_every="1h")
    assert len(events(what="made")) == 4


def test_a_signal_ends_a_run_whose_evaluation_is_stuck(train):
    def interrupt():
        wait_for(lambda: list(Path("run/checkpoints").glob("step-*0")))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    run = train(Gated, envs=2, steps=1000, eval_every=100, out="run")
    assert (run.steps, evaluations(run)) == (1000, [])
    assert living({made["pid"] for made in events(what="made")}) == [os.getpid()]


def test_a_signal_during_the_last_save_skips_the_last_evaluation(train, monkeypatch):
    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        save(*args)

    save = RunWriter.checkpoint
    monkeypatch.setattr(RunWriter, "checkpoint", interrupted)
    run = train(bit_quiz, envs=1, max_copies=1, steps=100, eval_every=1000)
    assert (latest(run).steps, evaluations(run)) == (100, [])


def test_a_deterministic_run_refuses_timed_evaluations_on_trainings_envs(train):
    with pytest.raises(outpace.UsageError, match="eval_every in steps"):
        train(Endless(), deterministic=True, eval_every="5s")

"""Settings that change on resume, callbacks that log, and means of every step's info."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import outpace
from games import Zoo
from helpers import metrics
from outpace import UsageError
from outpace.run import journal
from outpace.run.folder import RunFolder


def test_resume_changes_a_setting_and_the_journal_has_it(train):
    run = train("CartPole-v1", steps=512)
    outpace.resume(run, steps=1024, set=["lr_schedule=constant"], learning_rate=1e-5, quiet=True)
    assert float(metrics(run)[-1]["learning_rate"]) == 1e-5
    session = journal.sessions(run.path / "journal.jsonl")[-1]
    assert session["steps"] == run.steps
    assert session["changes"]["learning_rate"] == {"from": 1e-3, "to": 1e-5}


@pytest.mark.parametrize("pair", ["hidden=8", "frame_stack=2", "seed=9", "algo=sac", "n_step=2"])
def test_resume_refuses_what_cannot_change_and_keeps_the_config(train, pair):
    run = train("CartPole-v1", steps=64)
    before = (run.path / "config.yaml").read_text()
    with pytest.raises(UsageError, match=pair.partition("=")[0]):
        outpace.resume(run, steps=128, set=[pair], quiet=True)
    assert (run.path / "config.yaml").read_text() == before


def test_on_resume_a_setting_of_the_run_reaches_every_policy(train):
    run = train(Zoo, steps=300)
    first, *others = run.policies
    changes = {"learning_rate": 1e-5, "policy_settings": {first: {"learning_rate": 2e-5}}}
    outpace.resume(run, env=Zoo, steps=900, lr_schedule="constant", quiet=True, **changes)
    rates = [float(metrics(run)[-2][f"policies/{name}/learning_rate"]) for name in run.policies]
    assert rates == [2e-5] + [1e-5] * len(others)


def log_half(update):
    update.log("half steps", np.float32(update.steps / 2))


def log_double(update):
    update.log("my/double", 4 * update.metrics["half steps"])


@pytest.mark.parametrize("overlap", [False, True])
def test_callbacks_run_in_order_and_log_into_their_own_row_also_after_resume(train, overlap):
    run = train("CartPole-v1", steps=768, overlap=overlap, callback=[log_half, log_double])
    outpace.resume(run, steps=1280, quiet=True)
    rows = metrics(run)
    assert int(rows[-1]["steps"]) >= 1280
    assert [float(row["my/double"]) for row in rows] == [2 * int(row["steps"]) for row in rows]
    assert not list(run.path.glob("*.edited*"))


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("mean_return", 1, "itself"),
        ("info/x", 1, "itself"),
        ("=cmd()", 1, "Begin with a letter"),
        ("a,b", 1, "Begin with a letter"),
        ("x", "1", "one number"),
        ("x", np.zeros(2), "one number"),
    ],
)
def test_a_bad_name_or_value_is_refused_and_the_run_is_saved(train, name, value, problem):
    with pytest.raises(UsageError, match=problem):
        train("CartPole-v1", out="run", callback=lambda update: update.log(name, value))
    assert RunFolder("run").checkpoints.latest().steps == int(metrics("run")[-1]["steps"])


def test_a_callback_gets_the_folder_and_every_evaluation(train):
    class Notes(list):
        def __call__(self, update):
            self.folder = update.folder

        def on_evaluation(self, steps, evaluation):
            self.append((steps, evaluation.episodes))

    notes = Notes()
    settings = {"eval_every": 512, "eval_episodes": 2, "max_copies": 1}
    run = train("CartPole-v1", steps=1400, callback=notes, **settings)
    written = (run.path / "evaluations.csv").read_text().splitlines()[1:]
    assert notes == [(int(line.split(",")[0]), 2) for line in written]
    assert (notes[-1][0], notes.folder) == (run.steps, run.path)


def test_a_callback_may_log_nothing_or_take_only_evaluations(train):
    class Notes(list):
        def on_evaluation(self, steps, evaluation):
            self.append(steps)

    callbacks = [notes := Notes(), lambda update: update.log("unknown", None)]
    run = train("CartPole-v1", steps=600, callback=callbacks, eval_every=512, max_copies=1)
    assert notes[-1] == run.steps
    assert "unknown" not in (run.path / "metrics.csv").read_text()


class Reports(gymnasium.Env):
    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t, self.info = 0, {}
        return 0, {"t": 1000}

    def step(self, action):
        self.t += 1
        self.info |= {"t": self.t, "arm": {"load": np.float32(self.t > 3)}, "words": "no"}
        info = self.info | {"odd": float(self.t) if self.t % 2 else np.nan, "image": np.zeros(3)}
        info |= {"early": 7} if self.t == 1 else {"success": True} if self.t == 4 else {}
        return 0, 0.0, self.t == 4, False, info


def in_a_vector(mode):
    vector = gymnasium.vector.SyncVectorEnv([Reports] * 2, autoreset_mode=mode)
    return gymnasium.vector.VectorWrapper(vector)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Reports, {}),
        (Reports, {"plan": "central", "envs": 2}),
        *((partial(in_a_vector, mode), {}) for mode in gymnasium.vector.AutoresetMode),
    ],
)
def test_numbers_in_every_steps_info_get_a_mean_for_each_episode(train, env, settings):
    run = train(env, steps=64, **settings)
    means = {"t": 2.5, "arm.load": 0.25, "odd": 2, "early": 7}
    last = {"t": 4, "arm.load": 1, "success": 1}
    assert run.info == last | {f"{key}.episode_mean": mean for key, mean in means.items()}
    assert float(metrics(run)[-1]["info/t.episode_mean"]) == 2.5

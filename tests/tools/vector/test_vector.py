"""`outpace.vector` and `outpace.sb3_vector`, step by step against the originals."""

import gc
import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit, TransformObservation
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize
from vector_envs import InfoEnv, Interrupter, Uneven

import outpace
from envs import Anything, Counter, Faulty, Quiz
from helpers import living, wait_for
from sims import Sim, events

IMAGE = Dict(image=Box(0, 255, (128, 128, 3), np.uint8), gear=Discrete(3))
MAKERS = {
    "cartpole": partial(gymnasium.make, "CartPole-v1", max_episode_steps=15),
    "nested": partial(InfoEnv, Anything().observation_space, Anything().action_space),
    "image": partial(InfoEnv, IMAGE, Box(-1, 1, (2,))),
    "text": partial(InfoEnv, Dict(words=Text(5), n=Discrete(3)), Discrete(2)),
}


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), (ours, theirs)


@pytest.fixture
def closing():
    opened = []
    yield lambda envs: opened.append(envs) or envs
    for envs in opened:
        envs.close()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("cartpole", AutoresetMode.NEXT_STEP),
        ("cartpole", AutoresetMode.SAME_STEP),
        ("nested", AutoresetMode.DISABLED),
        ("nested", AutoresetMode.SAME_STEP),
        ("image", AutoresetMode.NEXT_STEP),
        ("text", AutoresetMode.NEXT_STEP),
        ("text", AutoresetMode.SAME_STEP),
    ],
)
def test_steps_and_resets_match_gymnasiums_sync_vector_env(name, mode, closing):
    workers = 1 if name == "image" else 2  # One worker has a core to spin on.
    options = {"workers": workers, "autoreset_mode": mode, "check_copies": False}
    ours = closing(outpace.vector(MAKERS[name], 3, **options))
    theirs = SyncVectorEnv([MAKERS[name]] * 3, autoreset_mode=mode)
    assert isinstance(ours, VectorEnv)
    for attribute in ("observation_space", "single_action_space", "metadata", "render_mode"):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    theirs.action_space.seed(0)
    history = []
    for seed in (5, [9, None, 2], None):
        history.append([envs.reset(seed=seed, options={"a": 1}) for envs in (ours, theirs)])
        for count in range(30):
            actions = theirs.action_space.sample()
            if name == "image":
                actions = [actions, actions.astype(float), list(actions)][count % 3]
            history.append([envs.step(actions) for envs in (ours, theirs)])
            ended = history[-1][1][2] | history[-1][1][3]
            if ended.any() and (mode == AutoresetMode.DISABLED or count % 2):
                history.append([e.reset(options={"reset_mask": ended}) for e in (ours, theirs)])
    for pair in history:  # Compared last, to show that later steps overwrote nothing.
        assert_same(*pair)
    assert ours.np_random_seed == theirs.np_random_seed


def test_calls_attributes_and_rendering_match_gymnasium(closing, transport):
    def make():
        return TimeLimit(MAKERS["nested"](), 9)

    def use(envs):
        envs.set_attr("gain", [1, 2, 3])
        first = envs.call("add", 10, b=100), envs.get_attr("gain"), envs.render()
        envs.set_attr("gain", 5)
        with pytest.raises(AttributeError):
            envs.get_attr("loss")
        with pytest.raises(ValueError, match="3"):
            envs.set_attr("gain", [1, 2])
        return first, envs.call("add", 0)

    ours = closing(outpace.vector(make, 3, workers=2, check_copies=False))
    assert_same(use(ours), use(SyncVectorEnv([make] * 3)))


def test_gymnasiums_vector_wrappers_work(closing):
    def play(envs):
        envs = NormalizeObservation(statistics := RecordEpisodeStatistics(envs))
        envs.reset(seed=0)
        observations = [envs.step(np.ones(4, int))[0] for _ in range(40)]
        return observations, list(statistics.return_queue)

    theirs = gymnasium.make_vec("CartPole-v1", 4, "sync")
    assert_same(play(closing(outpace.vector("CartPole-v1", 4, workers=2))), play(theirs))


def test_instances_get_their_index_and_a_reused_array_keeps_its_final_observation(closing):
    envs = closing(outpace.vector(Counter, 2, env_arg={"length": 1}, autoreset_mode="SameStep"))
    envs.reset()
    observations, *_, info = envs.step(np.ones(2, int))
    assert observations.tolist() == [[0, 1, 0, 0], [1, 1, 0, 0]]
    assert info["final_obs"][1].tolist() == [1, 0, 1, 1]


def test_observations_are_overwritten_only_with_copy_false(closing):
    envs = closing(outpace.vector(MAKERS["image"], 1))
    corner = envs.reset(seed=0)[0]["image"][0, :8, :8].T
    kept = corner.copy()
    for _ in range(6):
        envs.step(envs.action_space.sample())
    assert np.array_equal(corner, kept)
    envs.copy = False
    assert np.shares_memory(envs.reset()[0]["image"], envs.reset()[0]["image"])


def test_an_envs_exception_is_raised_as_itself_with_its_traceback(closing):
    envs = closing(outpace.vector(Faulty, 2, env_arg={"fault": "raise", "at": 1}))
    envs.reset()
    with pytest.raises(RuntimeError, match="gearbox") as caught:
        envs.step(np.zeros(2, int))
    assert "in explode" in str(caught.value.__cause__)
    assert envs.get_attr("steps") == (1, 1)


def test_fractions_are_not_truncated_and_a_pending_step_is_not_dropped(closing):
    envs = closing(outpace.vector(lambda: Quiz(Box(0, 9, (1,), np.uint8), lambda _: [0.7]), 1))
    envs.reset_async()
    with pytest.raises(gymnasium.error.AlreadyPendingCallError):
        envs.get_attr("bit")
    with pytest.raises(TypeError, match="same_kind"):
        envs.reset_wait()


def test_an_id_of_legacy_gym_is_refused_with_advice():
    Path("old.py").write_text(
        "import gym\nclass Old(gym.Env): pass\ngym.register('OnlyInGym-v0', entry_point=Old)\n"
    )
    with pytest.raises(outpace.UsageError, match="Shimmy"):
        outpace.vector("old.py:OnlyInGym-v0", 1)


def test_a_wrong_shape_is_not_broadcast(closing):
    envs = closing(outpace.vector(Faulty, 2, env_arg={"fault": "shape", "at": 1}))
    envs.reset()
    with pytest.raises(ValueError, match=r"Env 1's observation\['arm'\]\['angles'\] has shape"):
        envs.step(np.zeros(2, int))


def test_two_wrong_lengths_that_add_up_are_refused(closing):
    envs = closing(outpace.vector(Uneven, 2, workers=1, check_copies=False))
    envs.reset()
    with pytest.raises(ValueError, match=r"Env 0's observation has shape \(2,\)"):
        envs.step(np.zeros(2, int))


@pytest.mark.parametrize(("fault", "words"), [("segfault", "SIGSEGV"), ("hang", "within 1 s")])
def test_a_crash_or_a_hang_is_an_error_and_leaves_no_process(fault, words):
    args = {"fault": fault, "at": 1, "children": True}
    timeout = 1 if fault == "hang" else None
    envs = outpace.vector(Sim, 2, workers=2, env_arg=args, step_timeout=timeout)
    # There is no reset first, because on a busy machine the timeout could hit that.
    with pytest.raises(outpace.OutpaceError, match=f" 0: .*{words}"):
        envs.step(np.zeros(2, int))
    assert not living(pid for e in events(what="made") for pid in (e["pid"], *e["children"]))
    with pytest.raises(outpace.OutpaceError, match="closed"):
        envs.reset()


def test_stepping_continues_after_ctrl_c_and_an_unreferenced_env_closes():
    Path("trainer").write_text(str(os.getpid()))
    envs = outpace.vector(Interrupter, 1)
    envs.reset()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        envs.step(np.zeros(1, int))
    signal.signal(signal.SIGINT, handler)
    Path("continue").touch()
    assert envs.step(np.zeros(1, int))[0].tolist() == [[2]]
    del envs
    gc.collect()
    wait_for(lambda: events(what="closed"))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((Counter,), "how many"),
        ((Counter, 0), "whole number"),
        (([Counter] * 2, 3), "one for each instance"),
        ((Counter(), 2), "Give a function"),
        (("CartPol-v1", 1), "Did you mean"),
        ((lambda: time, 1), "needs a gymnasium.Env"),
        (("unity:editor", 1), "can be given to outpace.train"),
        (([Counter, Anything],), "Env 1 has other spaces"),
    ],
)
def test_bad_input_is_refused(args, words):
    with pytest.raises(outpace.UsageError, match=words):
        outpace.vector(*args)


@pytest.mark.parametrize("name", ["cartpole", "image"])
def test_steps_and_calls_match_sb3s_subproc_vec_env(name, closing):
    def make():
        return TransformObservation(MAKERS[name](), lambda observation: observation, None)

    ours = closing(outpace.sb3_vector(make, 3, workers=2))
    theirs = closing(SubprocVecEnv([make] * 3, "fork" if hasattr(os, "fork") else None))
    assert isinstance(ours, VecEnv)
    theirs.action_space.seed(0)
    actions = np.array([[theirs.action_space.sample() for _ in range(3)] for _ in range(40)])

    def play(envs):
        envs.seed(3)
        envs.set_options([{"a": 1}, {}, {}])
        seen = [envs.reset(), list(envs.reset_infos), envs.reset()]
        for batch in actions:
            *arrays, infos = envs.step(batch)
            seen += [arrays, list(infos), list(envs.reset_infos)]
        envs.set_attr("extra", 4, indices=[0, 2])
        seen += [envs.get_attr("extra", [2, 0]), envs.has_attr("extra"), envs.has_attr("spec")]
        seen += [envs.env_is_wrapped(w, -1) for w in (TransformObservation, TimeLimit, Monitor)]
        if name == "image":
            seen += [envs.env_method("add", 1, b=2, indices=1), envs.render(), envs.get_images()]
        return seen

    for pair in zip(play(ours), play(theirs), strict=True):
        assert_same(*pair)


@pytest.mark.integration
def test_sb3s_ppo_reaches_the_same_weights_as_with_its_own_vec_env(closing):
    def trained(**options):
        envs = closing(make_vec_env("CartPole-v1", 8, seed=0, **options))
        envs = VecNormalize(VecFrameStack(envs, 2), norm_reward=False)
        settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 10, "learning_rate": 1e-3}
        return PPO("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(1_000)

    ours = trained(vec_env_cls=outpace.sb3_vector, vec_env_kwargs={"workers": 2})
    assert ours.ep_info_buffer
    assert_same(ours.policy.parameters_to_vector(), trained().policy.parameters_to_vector())

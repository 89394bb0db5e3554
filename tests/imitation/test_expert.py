"""`--expert`: it plays first, labels the policy's steps, and is then left behind."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest

import experts
import outpace
from experts import Aim, Dot, Lock, Remember
from helpers import cli, latest, metrics, same_arrays
from off_policy_cases import SMALL
from tasks import Errand, Lobby, Shelf

FILE = experts.__file__
OFF_POLICY = {key: SMALL[key] for key in ("hidden", "minibatch")}


def settings_for(algo):
    return {"algo": algo} | (OFF_POLICY if algo in ("sac", "rainbow") else {})


def greedy_return(run, env=None, episodes=30):
    return outpace.evaluate(run, env, episodes=episodes, sample=False).mean_return


@pytest.mark.parametrize("algo", ["ppo", "impala", "sac", "rainbow"])
def test_every_algorithm_learns_what_chance_would_never_find(train, algo):
    run = train(Lock, expert=experts.pick_lock, steps=2500, **settings_for(algo))
    assert (run.expert_return, greedy_return(run)) == (1, 1)
    assert "The expert's return: 1." in str(run)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_choice_and_a_number_are_cloned_in_the_envs_units(train, algo, backend):
    run = train(Aim, expert=experts.aim, steps=1500, backend=backend, **settings_for(algo))
    assert greedy_return(run) > 0.85


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_cnn_is_cloned_too(train, algo):
    run = train(Dot, expert=experts.name_the_side, steps=1200, **settings_for(algo))
    assert greedy_return(run) == 1


@pytest.mark.integration
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_memory_is_cloned_from_an_expert_that_has_one(train, algo):
    env = partial(Errand, length=3, masked=True)
    memory = {"recurrent": True, "memory_size": 16, "memory_steps": 3}
    run = train(env, expert=Remember, steps=1200, **memory, **settings_for(algo))
    assert (run.expert_return, greedy_return(run, env)) == (1, 1)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_bad_expert_does_not_cap_the_result(train, algo):
    ratio = {"update_ratio": 0.5} if algo == "sac" else {}
    run = train(Aim, expert=experts.miss, steps=30_000, **ratio, **settings_for(algo))
    assert run.expert_return < -0.5
    assert greedy_return(run) > 0.8


def test_the_experts_episodes_are_not_the_policys(train):
    run = train(Lock, expert=experts.pick_lock, steps=3000, until_return=0.99)
    took_over = run.learning["decisions"][0]["steps"]
    assert 0 < took_over < run.steps
    rows = [row for row in metrics(run) if int(row["steps"]) <= took_over]
    assert {(row["episodes"], row["mean_return"]) for row in rows} == {("0", "")}


@pytest.mark.parametrize("plan", ["inline", "central", "actors"])
def test_an_expert_that_takes_the_env_runs_beside_it_until_imitation_ends(train, plan):
    run = train(Lock, expert=f"{FILE}:look_inside", plan=plan, envs=2, steps=70_000)
    rows = [row for row in metrics(run) if row["mean_return"]]
    assert float(rows[0]["info/asked"]) > 1
    assert (rows[-1]["imitation_weight"], rows[-1]["info/asked"]) == ("0", "0")
    assert greedy_return(run) == 1


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_each_instance_of_a_vector_env_gets_its_own_expert(mode):
    env = gymnasium.vector.SyncVectorEnv([partial(Errand, length=3)] * 3, autoreset_mode=mode)
    wrapped = gymnasium.vector.VectorWrapper(env)
    assert outpace.evaluate(Remember(), wrapped, episodes=12).mean_return == 1
    with pytest.raises(outpace.UsageError, match="a vector env hides its instances"):
        outpace.evaluate(experts.look_inside, wrapped)


def test_many_agents_are_each_asked_for(train):
    def say_the_bit(obs, agent):
        assert obs[1] == agent
        return obs[3]

    run = train(partial(Lobby, masked=True), expert=say_the_bit, steps=1500)
    policy = outpace.load(run, sample=False)
    assert [policy.act([0, 1, 1, bit], mask=[1, 1, 0]) for bit in (0, 1)] == [0, 1]


def test_actions_that_the_mask_forbids_are_not_cloned(train, capfd):
    run = train(partial(Shelf, lenient=True), expert=lambda obs: 4, steps=1500, quiet=False)
    assert (capfd.readouterr().err.count("the mask forbids"), run.restarts) == (1, 0)
    assert max(float(row["imitation_loss"]) for row in metrics(run)) < 2


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_resumed_run_goes_on_imitating_and_is_not_pretrained_again(train, algo):
    first = train(Lock, expert=f"{FILE}:pick_lock", steps=4000, **settings_for(algo))
    weight = latest(first).progress.imitation_weight
    run = outpace.resume(first, steps=5000, quiet=True)
    assert 0 < latest(run).progress.imitation_weight < weight
    assert len(run.learning["decisions"]) == 1
    assert (run.expert_return, greedy_return(run)) == (1, 1)


def test_a_deterministic_run_repeats(train):
    runs = [train(Aim, expert=experts.aim, steps=2000, deterministic=True) for _ in range(2)]
    assert same_arrays(*(latest(run).snapshot.weights for run in runs))


@pytest.mark.parametrize(
    ("expert", "problem"),
    [
        (lambda obs: None, "the expert's action is None, but the env takes action in Discrete"),
        (lambda obs: 0, r"is \[0.0\], but the env takes action in Discrete\(4, start=1\)"),
        (lambda obs: 1.5, r"is \[1.5\]"),
        (lambda obs: [1, 2], r"is \[1, 2\]"),
        (lambda obs: np.nan, r"is \[nan\]"),
        (lambda obs: 1 / 0, "the expert raised ZeroDivisionError"),
        (f"{FILE}:pick_lok", "Did you mean 'pick_lock'"),
        (f"{FILE}:np", "is a module, which cannot be called"),
    ],
)
def test_a_faulty_expert_is_named_as_the_cause(expert, problem):
    with pytest.raises(outpace.OutpaceError, match=problem):
        outpace.evaluate(Lock, expert=expert)


def test_a_baseline_plays_the_same_seeds_as_a_run_and_each_row_has_its_own(train):
    run = train("CartPole-v1", steps=256)
    ours = outpace.evaluate(run, episodes=4, seed=3).rows
    capped = outpace.evaluate(lambda obs: 0, "CartPole-v1", episodes=4, seed=3, max_steps=9).rows
    assert [row["seed"] for row in ours] == [row["seed"] for row in capped]
    assert {row["capped"] for row in capped} == {True, False}
    env = gymnasium.make("CartPole-v1")
    for row in outpace.evaluate(lambda obs: 0, "CartPole-v1", episodes=8).rows:
        env.reset(seed=row["seed"])
        assert next(step for step in range(1, 99) if env.step(0)[2]) == row["length"]


def test_random_play_takes_every_allowed_action_equally_often():
    outpace.evaluate(Shelf, expert="random", episodes=200, record="steps")  # Shelf checks them.
    records = [np.load(f"steps/episode-{number:03}.npz") for number in range(200)]
    steps = [
        (mask, action)
        for record in records
        for mask, action in zip(record.get("action_mask", ()), record["action"], strict=False)
    ]
    shares = [action == 1 for mask, action in steps if mask.sum() == 2]
    assert np.mean(shares) == pytest.approx(0.5, abs=0.08)
    assert np.isnan(records[0]["value"]).all()


def test_the_command_plays_an_expert_on_an_env_or_on_a_runs_env(train):
    run = train(f"{FILE}:Lock", env_arg={"length": 3}, steps=256)
    for where, length in ((f"{FILE}:Lock", 12), (run.path, 3)):
        result = json.loads(cli("eval", where, f"--expert={FILE}:pick_lock", "--json").stdout)
        assert (result["mean_return"], result["rows"][0]["length"]) == (1, length)


def test_a_method_gets_an_object_of_its_own_which_is_reset(train):
    class Counting:
        steps = 0

        def reset(self):
            self.steps = 0

        def act(self, obs):
            self.steps += 1
            assert self.steps <= 3
            return {"push": [0], "door": 0}

    run = train(partial(Errand, length=3), expert=Counting().act, steps=200, envs=4)
    student = train(
        Errand, expert=outpace.load(run).act, env_arg={"length": 3}, steps=200, plan="central"
    )
    assert student.expert_return is not None


@pytest.mark.parametrize(
    "expert",
    [
        lambda env, obs: int(obs[3] > 0),
        lambda mask, obs, gain=1: int(obs[3] > 0),
        lambda env, gain=1: int(env.unwrapped.state[3] > 0),
        lambda obs=None: int(obs[3] > 0),
    ],
)
def test_an_experts_parameters_come_in_any_order(expert):
    usual = outpace.evaluate(lambda obs: int(obs[3] > 0), "CartPole-v1", episodes=2)
    assert outpace.evaluate(expert, "CartPole-v1", episodes=2) == usual


def test_the_experts_return_does_not_favour_short_episodes(train):
    class Uneven(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, index):
            self.length = 400 if index else 10

        def reset(self, *, seed=None, options=None):
            self.age = 0
            return 0, {}

        def step(self, action):
            self.age += 1
            return 0, 1.0, self.age == self.length, False, {}

    assert train(Uneven, expert=lambda obs: 0, envs=4, steps=8000).expert_return == 302.5


def test_the_doctor_asks_the_expert_and_reads_the_demonstrations():
    assert "the expert's action is" in str(outpace.doctor("CartPole-v1", expert=lambda obs: 5))
    with pytest.raises(outpace.UsageError, match="There are no demonstrations at"):
        outpace.doctor("CartPole-v1", demos="nothing")

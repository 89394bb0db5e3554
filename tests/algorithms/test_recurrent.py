"""Recurrent policies: the learner sees the same GRU states as acting, and they solve tasks."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import outpace
from backends import any_device
from envs import Anything, Counter
from helpers import PPO_SETTINGS, metrics, open_pool, open_workers
from outpace.algorithms.on_policy_backend import Batch
from outpace.algorithms.on_policy_torch import OnPolicyTorchBackend
from outpace.algorithms.ppo.ppo import PPO_LOSS
from outpace.collect.actor import ActorConfig
from outpace.collect.actor_pool import ActorPool
from outpace.collect.collector import Collector
from outpace.collect.worker_pool import WorkerPool
from outpace.data.sequences import along_trajectories, shuffled_in_chunks
from outpace.nn.policy import NetworkSpec
from outpace.nn.pytorch import TorchPolicy
from outpace.planner.synthetic import perturbed_snapshot
from outpace.utils.threads import Cores
from ragged import RaggedPool
from sims import Sim
from tasks import Errand, Lobby

slow = partial(pytest.param, marks=pytest.mark.integration)


def recurrent(spec, device="cpu"):
    network = NetworkSpec(spec, (8,), rnn_size=6)
    backend = OnPolicyTorchBackend(network, PPO_SETTINGS, device, Cores(1, 1))
    snapshot = perturbed_snapshot(backend.weights(), network, True)
    backend.restore(snapshot.weights, None)
    return network, backend, snapshot


def collector_of(pool, network, snapshot):
    policy = TorchPolicy(network, len(pool.slots.status), 0, "cpu")
    collector = Collector(pool, policy, 500, overlap=True)
    collector.reset(0)
    collector.load(snapshot)
    return collector


def assert_states_are_those_of_whole_episodes(source, backend, snapshot, rollouts=25):
    """Each episode is followed here from its start, one step at a time, by a GRU cell."""
    cell, states, starts = torch.nn.GRUCell(backend._net.memory.input_size, 6), {}, 0
    cell.load_state_dict({k[:-3]: v for k, v in backend._net.memory.state_dict().items()})
    for _ in range(rollouts):
        rollout = source.collect(7)
        steps, inputs = rollout.steps(), snapshot.normalizer.inputs(rollout, 0, rollout.size)
        for row in steps:
            trajectory, start = rollout["trajectory"][row], rollout["start"][row]
            states[trajectory] = cell(
                torch.from_numpy(inputs[row]), None if start else states[trajectory]
            )
            assert rollout.rnn_state[row] == pytest.approx(states[trajectory].detach(), abs=1e-5)
            starts += start
        backend.load_rollout(rollout, snapshot.normalizer)
        assert backend.log_probs(steps) == pytest.approx(rollout["log_prob"][steps], abs=1e-4)
    assert len(states) < starts < source.steps / 2


@pytest.mark.parametrize(("env", "stack"), [(Counter, 1), (Anything, 3), (Lobby, 1)])
def test_states_run_on_across_ragged_rollouts_and_end_with_their_episodes(env, stack):
    pool = open_pool(env, 3, frame_stack=stack)
    pool = pool if env is Lobby else RaggedPool(pool._envs)
    network, backend, snapshot = recurrent(pool.spec)
    collector = collector_of(pool, network, snapshot)
    assert_states_are_those_of_whole_episodes(collector, backend, snapshot)


@pytest.mark.parametrize("plan", ["central", slow("actors")])
def test_a_restarted_instance_begins_with_a_zero_state(plan):
    with open_workers(Sim, 2, 1, {"fault": "raise", "at": 33}) as workers:
        network, backend, snapshot = recurrent(workers.spec)
        if plan == "central":
            source = collector_of(WorkerPool(workers, lock_step=False), network, snapshot)
        else:
            config = ActorConfig(network, "torch", snapshot, max_fragment=100)
            source = ActorPool(workers, config, 500, overlap=True, max_steps=np.inf)
            source.reset(0)
            source.load(snapshot)
        assert_states_are_those_of_whole_episodes(source, backend, snapshot)
        assert source.restarts == 1


@any_device
def test_the_gradient_through_packed_sequences_is_that_of_each_sequence_alone(device):
    pool = RaggedPool(open_pool(Anything, 3)._envs)
    network, backend, snapshot = recurrent(pool.spec, device)
    collector = collector_of(pool, network, snapshot)
    rollout = [collector.collect(80) for _ in range(2)][-1]
    rows, rng = along_trajectories(rollout, rollout.steps()), np.random.default_rng(0)
    target, ones = rng.normal(size=rollout.size), np.ones(rollout.size)
    rollout.rnn_state[rollout.size :] = rollout.rnn_state[rows] = np.nan  # Only the first is read.
    backend._config = replace(PPO_SETTINGS, entropy=0.0, value_weight=1.0, max_grad_norm=1e9)
    backend.load_rollout(rollout, snapshot.normalizer)
    backend.fit(
        Batch(rows[None], np.array([0, len(rows)]), ones, 0 * ones, target, ones), PPO_LOSS, 0.0
    )

    net, loss = recurrent(pool.spec)[1]._net, 0
    inputs = torch.from_numpy(snapshot.normalizer.inputs(rollout, 0, rollout.size))
    for last, row in zip([rows[-1], *rows], rows, strict=False):
        if rollout["successor"][last] != row:
            state = torch.from_numpy(rollout.rnn_state_before(row[None]))
        features = net.unroll(inputs[row][None], state)
        state, loss = features[:, -6:], loss + (net.values(features) - target[row]).square()
    (loss / len(rows)).backward()
    for name, weight in net.memory.named_parameters():
        found = 10 * backend.optimizer_state()[f"mean.memory.{name}"]
        assert found == pytest.approx(weight.grad, abs=1e-2 * weight.grad.abs().max().item())


def test_chunks_hold_every_step_once_and_stay_whole():
    pool = RaggedPool(open_pool(Counter, 3, args={"length": 11})._envs)
    network, _, snapshot = recurrent(pool.spec)
    rollout = collector_of(pool, network, snapshot).collect(200)
    first, second = shuffled_in_chunks(rollout, 4, 2, np.random.default_rng(0))
    assert sorted(first) == sorted(second) == rollout.steps().tolist()
    assert first.tolist() != second.tolist()
    within = rollout.observations.vector[first[1:], 2] % 4 != 0
    assert (rollout["successor"][first[:-1]] == first[1:])[within].all()


def test_the_task_that_needs_a_gru_is_not_solved_without_one(train):
    env = partial(Errand, masked=True)
    assert train(env, steps=30_000, lr_schedule="constant").mean_return < 0.65


@pytest.mark.parametrize(
    ("algo", "plan"),
    [
        ("ppo", "inline"),
        ("impala", "inline"),
        slow("ppo", "auto"),
        slow("ppo", "actors"),
        slow("impala", "central"),
    ],
)
def test_a_gru_with_masks_and_hybrid_actions_solves_a_memory_task(train, algo, plan):
    env = partial(Errand, masked=True)
    settings = {"algo": algo, "steps": 60_000, "until_return": 0.95, "lr_schedule": "constant"}
    run = train(env, recurrent=True, plan=plan, **settings)
    assert run.stopped_by == "return"
    run = outpace.resume(run, steps=run.steps + 300, env=env, quiet=True)
    assert outpace.evaluate(run, env).mean_return == 1
    policy, blank, question = outpace.load(run), [0, 0, 0], [0, 0, 1]
    act = partial(policy.act, mask={"door": [1, 1, 0, 1]})
    for bit in (0, 1, 1, 0):
        policy.reset()
        for obs in ([bit, 1 - bit, 0], blank, blank, blank):
            act(obs)
            policy.value([1 - bit, bit, 0])  # Asking for a value must not change the GRU's state.
        action = act(question)
        assert (action["door"], action["push"][0] > 0) == (bit, bit)
    policy.reset()
    first = act(question)["push"]
    act([0, 1, 0])
    policy.reset()
    assert act(question)["push"] == first


def test_the_ratio_is_one_at_zero_lag_though_the_weights_moved_in_mid_episode(train):
    settings = {"rollout_steps": 256, "minibatch": 256, "epochs": 1, "clip": 1e-4}
    run = train(Anything, recurrent=True, steps=1024, **settings)
    assert [row["clip_fraction"] for row in metrics(run)] == ["0"] * 4

"""Nothing is dropped, doubled or shifted, whatever steps the envs."""

import contextlib
import itertools
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TransformObservation

from envs import Counter, Endless
from helpers import actor_pool_for, collector_for, open_pool, open_workers, random_snapshot
from outpace.collect.actor_pool import ActorPool
from outpace.collect.collector import Collector
from outpace.collect.worker_pool import WorkerPool
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from ragged import EPISODE, LAST_ACTION, PENDING, STEP, RaggedPool


def copying_counter(index, length):
    return TransformObservation(Counter(index, length), np.copy, None)


def vector_pool(kind, mode, length=None, **preprocessing):
    make = copying_counter if mode == AutoresetMode.SAME_STEP else Counter
    makers = [partial(make, index, length) for index in range(3)]
    options = {"context": "spawn"} if kind is AsyncVectorEnv else {}
    env = VectorWrapper(kind(makers, copy=False, autoreset_mode=mode, **options))
    return open_pool(env, **preprocessing)


def single_pool(length=None, **preprocessing):
    return open_pool(Counter, 3, args={"length": length}, **preprocessing)


POOLS = {
    "single": single_pool,
    "ragged": lambda **options: RaggedPool(single_pool(**options)._envs),
    **{mode.name: partial(vector_pool, SyncVectorEnv, mode) for mode in AutoresetMode},
}
IN_WORKERS = {
    "workers": lambda host: collector_for(WorkerPool(host, lock_step=False), overlap=True),
    "threads": lambda host: collector_for(WorkerPool(host, lock_step=False, threaded=True)),
    "lock-step": lambda host: collector_for(WorkerPool(host, lock_step=True)),
    "actors": actor_pool_for,
}


@pytest.fixture(params=[*POOLS, *IN_WORKERS])
def make_collector(request):
    """A collector of three counting envs, wherever they may step."""
    with contextlib.ExitStack() as stack:

        def make(length=None, **preprocessing):
            if request.param in POOLS:
                return collector_for(POOLS[request.param](length=length, **preprocessing))
            host = open_workers(Counter, 3, 2, {"length": length}, **preprocessing)
            return IN_WORKERS[request.param](stack.enter_context(host))

        yield make


def transitions(collector):
    """For each stream: observation, row, action and next observation, over several rollouts."""
    seen = defaultdict(list)
    for size in itertools.cycle((7, 1, 20, 13, 50)):
        if len(seen) == 3 and min(map(len, seen.values())) > 20:
            return seen
        before, rollout = collector.steps, collector.collect(size)
        most = size + (20 if isinstance(collector, ActorPool) else 3)
        assert size <= len(rollout.steps()) == collector.steps - before < most
        vectors = rollout.observations.vector.copy()
        for row in rollout.steps():
            facts, action = rollout.table[row].copy(), rollout.actions[row, 0] - 1
            seen[facts["trajectory"]].append(
                (vectors[row], facts, action, vectors[facts["successor"]])
            )
    return None


def check_counting(collector):
    for trajectory, steps in transitions(collector).items():
        for count, (before, facts, action, after) in enumerate(steps):
            episode, step = divmod(count, 3 + trajectory)
            is_last = step == 2 + trajectory
            assert before[:LAST_ACTION].tolist() == [trajectory, episode, step]
            assert after.tolist() == [trajectory, episode, step + 1, action]
            assert (facts["reward"], facts["start"]) == (step + 1, step == 0)
            assert facts["terminated"] == (is_last and episode % 2 == 0)
            assert facts["truncated"] == (is_last and episode % 2 == 1)
    episodes = collector.take_episodes()
    for trajectory, length in enumerate((3, 4, 5)):
        own = [episode[1:4] for episode in episodes if episode.trajectory == trajectory]
        total = length * (length + 1) / 2
        infos = ({"success": success, "midway.episode_mean": 1} for success in (1, 0))
        assert own[:2] == [(total, length, info) for info in infos]


def test_every_step_is_recorded_once_and_in_its_place(make_collector):
    check_counting(make_collector())


def test_so_it_is_with_envs_in_subprocesses():
    check_counting(collector_for(vector_pool(AsyncVectorEnv, AutoresetMode.SAME_STEP)))


@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper], ids=["plain", "next-step"])
def test_so_it_is_with_a_vector_env_in_a_worker(wrap, transport):
    def make():
        return wrap(SyncVectorEnv([partial(Counter, i) for i in range(3)]))

    with open_workers(make, 3, workers=1) as host:
        check_counting(collector_for(WorkerPool(host, lock_step=False)))


def test_a_reused_array_under_same_step_autoreset_is_saved_or_else_warned_of(caplog):
    def make():
        return SyncVectorEnv([partial(Counter, i) for i in range(3)], autoreset_mode="SameStep")

    check_counting(collector_for(open_pool(make)))
    assert not caplog.records
    collector_for(open_pool(VectorWrapper(make()))).collect(100)
    assert ["overwritten" in record.message for record in caplog.records] == [True]


def test_a_repeated_action_sums_its_rewards_and_stops_at_the_end_of_an_episode(make_collector):
    for trajectory, steps in transitions(make_collector(action_repeat=2)).items():
        for before, facts, action, after in steps:
            assert before[STEP] % 2 == 0
            assert after[STEP] == min(before[STEP] + 2, 3 + trajectory)
            assert after[LAST_ACTION] == action
            assert facts["reward"] == sum(range(int(before[STEP]) + 1, int(after[STEP]) + 1))


def test_max_episode_steps_truncates_after_that_many_decisions(make_collector):
    collector = make_collector(length=100, max_episode_steps=3, action_repeat=2)
    for steps in transitions(collector).values():
        for count, (_, facts, _, after) in enumerate(steps):
            assert after[EPISODE : STEP + 1].tolist() == [count // 3, 2 * (count % 3 + 1)]
            assert (facts["terminated"], facts["truncated"]) == (False, count % 3 == 2)


def test_stacked_frames_reach_across_rollouts_but_not_across_episodes(make_collector):
    collector = make_collector(length=9, frame_stack=4)
    for size in (5, 1, 1, 17, 40, 2):
        rollout = collector.collect(size)
        rows = np.union1d(rollout.steps(), rollout["successor"][rollout.steps()])
        for stack in rollout.observations.vector[rollout.frames(rows)]:
            assert (stack[:, :STEP] == stack[-1, :STEP]).all()
            assert stack[:, STEP].tolist() == [
                max(stack[-1, STEP] - age, 0) for age in (3, 2, 1, 0)
            ]


def test_a_delayed_action_is_observed_at_once_and_takes_effect_a_step_later(make_collector):
    for steps in transitions(make_collector(action_delay=1)).values():
        for before, facts, action, after in steps:
            assert after[STEP] == before[STEP] + 1 == facts["reward"]
            assert (after[PENDING], after[LAST_ACTION]) == (action, before[PENDING])
            assert before[PENDING] == 0 or not facts["start"]


def test_the_fragments_of_an_actor_join_without_a_seam():
    with open_workers(Endless, 4, workers=2) as host:
        rollout = actor_pool_for(host).collect(400)
    assert rollout.size - len(rollout.steps()) == len(set(rollout["trajectory"]))


def test_with_overlap_a_rollout_stays_whole_while_the_next_is_collected():
    collector = collector_for(single_pool(frame_stack=2), overlap=True)
    first = collector.collect(30)
    kept = [column.copy() for column in first.used()]
    collector.collect(30)
    assert all(map(np.array_equal, kept, first.used()))


def test_an_action_in_flight_keeps_the_version_that_chose_it():
    pool = POOLS["ragged"]()
    collector, first = collector_for(pool), random_snapshot(NetworkSpec(pool.spec, (8,)))
    late = 0
    for version in range(2, 12):
        in_flight = len(pool.in_flight)
        collector.load(Snapshot(version, first.weights, first.normalizer))
        rollout = collector.collect(60)
        assert (rollout["version"][rollout.steps()] == version - 1).sum() == in_flight
        late += in_flight
    assert late > 0


def test_a_rollout_that_runs_out_of_room_ends_early_and_loses_nothing():
    pool = single_pool(length=1)
    collector = Collector(pool, collector_for(pool)._policy, rows_needed(60, 3, 1, endings=0))
    collector.reset(seed=0)
    taken = [len(collector.collect(60).steps()) for _ in range(3)]
    assert 30 <= min(taken) <= max(taken) < 60
    assert len(collector.take_episodes()) == sum(taken)


def test_a_deadline_or_a_halt_ends_a_rollout():
    collector = collector_for(open_pool(Endless))
    assert len(collector.collect(100, deadline=0.0).steps()) == 0
    collector.halt = True
    assert len(collector.collect(100).steps()) == 0
    collector.halt = False
    assert len(collector.collect(100).steps()) == 100

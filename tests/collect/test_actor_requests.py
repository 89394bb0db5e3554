"""Which actors are asked for fragments, with stand-in actors that answer one at a time."""

import math
import pickle
import sys
from collections import deque
from types import SimpleNamespace

import pytest
from gymnasium.spaces import Box, Discrete

from outpace.collect import actor_pool
from outpace.collect.actor import ActorConfig
from outpace.collect.actor_pool import ActorPool, Scheduling
from outpace.collect.env_workers import EnvWorker, EnvWorkers
from outpace.collect.fragments import Fragment, FragmentMerger
from outpace.nn.policy import NetworkSpec
from outpace_worker.envs.spaces import read_spec
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig

SPEC = read_spec(Box(-1, 1, (1,)), Discrete(2))


class Process:
    status = None

    def __init__(self, transport, worker):
        self.transport, self.worker, self.outbox = transport, worker, []

    def send(self, kind, payload=b""):
        if kind == protocol.STEP:
            self.transport.asked.append(self.worker.instances.start)
            if self.worker.instances.start not in self.transport.silent:
                self.transport.requests.append((self, int(payload)))
        elif kind in (protocol.START, protocol.ALIVE):
            stage = payload if kind == protocol.ALIVE else protocol.FIRST_RESET
            self.outbox.append((protocol.ALIVE, stage))
            self.transport.ready.append(self.worker)

    def receive(self):
        messages, self.outbox = self.outbox, []
        return messages


class Transport:
    """The oldest request is answered first."""

    def __init__(self):
        self.asked, self.ready, self.requests, self.silent = [], [], deque(), set()
        self.now = 0.0

    def start(self, worker):
        return Process(self, worker)

    def wait(self, timeout):
        self.now += 0.001
        assert self.now < 60, "The pool waits for a fragment that will never come."
        if self.requests:
            process, steps = self.requests.popleft()
            fragment = Fragment([], None, [], {}, steps, [], {}, False)
            process.outbox.append((protocol.REPORT, pickle.dumps(fragment)))
            self.ready.append(process.worker)
        ready, self.ready = self.ready, []
        return ready

    def disconnect(self, process):
        self.requests = deque(each for each in self.requests if each[0] is not process)

    def reap(self, process, is_hung):
        return -11, ""

    def close(self):
        pass


@pytest.fixture
def pool_of(monkeypatch):
    monkeypatch.setattr(FragmentMerger, "add", lambda *_: True)
    actors = []

    def pool_of(count, is_elastic=False):
        transport = Transport()
        monkeypatch.setattr(actor_pool, "perf_counter", lambda: transport.now)
        actors.append(own := EnvWorkers(transport, EnvConfig("an env", {}, {}, seed=0), 1e6))
        own.spec = SPEC
        own.workers += [EnvWorker(range(i, i + 1)) for i in range(count)]
        for worker in own.workers:
            own._start(worker)
        config = ActorConfig(NetworkSpec(SPEC, ()), "compiled", None, max_fragment=100)
        pool = ActorPool(own, config, 0, False, math.inf, Scheduling(is_elastic=is_elastic))
        pool.reset(0)
        return SimpleNamespace(collect=pool.collect, actors=own, transport=transport)

    yield pool_of
    for own in actors:
        own.close()


def test_actors_are_asked_in_turn_when_a_rollout_is_too_short_for_all(pool_of):
    pool = pool_of(5)
    for _ in range(4):
        pool.collect(3)
    assert pool.transport.asked == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]


def test_the_requests_of_an_actor_that_stops_go_to_the_others(pool_of):
    pool = pool_of(3)
    pool.transport.silent = {1}

    def stop_it():
        if pool.actors.workers[1].process:
            pool.actors._supervisor.stop(pool.actors.workers[1])
            pool.actors.workers[1].exit_due = math.inf  # It is not started again.

    pool.collect(6, between_steps=stop_it)
    assert pool.transport.asked == [0, 1, 2, 0, 1, 2, 0, 2]


def test_on_a_cluster_so_do_those_of_an_actor_that_is_overdue(pool_of):
    pool = pool_of(3, is_elastic=True)
    pool.transport.silent = {1}
    pool.collect(6)
    assert pool.transport.asked == [0, 1, 2, 0, 1, 2, 0, 2]


def test_the_work_for_each_fragment_does_not_grow_with_the_number_of_actors(pool_of):
    def calls_per_fragment(count):
        pool, calls = pool_of(count), []
        sys.setprofile(lambda *_: calls.append(1))
        try:
            pool.collect(4 * count)
        finally:
            sys.setprofile(None)
        return len(calls) / len(pool.transport.asked)

    assert calls_per_fragment(128) < 1.5 * calls_per_fragment(8)

"""Supervision and restarts, with stand-in processes and a clock that the test moves."""

import math
import pickle
from functools import partial

import pytest

import outpace
from outpace.collect import env_workers
from outpace.collect.env_workers import EnvWorker, EnvWorkers
from outpace.processes.restart_policy import RestartPolicy
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig
from outpace_worker.ipc.waiting import AwakeClock

TIMEOUT = 8.0


class FakeProcess:
    """It makes its envs and resets them at once, and then answers nothing."""

    status = None

    def __init__(self):
        self.got, self.outbox = [], []

    def send(self, kind, payload=b""):
        self.got.append((kind, payload))
        if kind == protocol.START:
            self.outbox.append((protocol.ALIVE, protocol.FIRST_RESET))
        elif kind == protocol.ALIVE:
            self.outbox.append((kind, payload))

    def receive(self):
        messages, self.outbox = self.outbox, []
        return messages


class FakeTransport:
    def __init__(self):
        self.now = 0.0
        self.running, self.started = {}, []

    def start(self, key):
        self.running[key] = process = FakeProcess()
        self.started.append((self.now, process))
        return process

    def wait(self, timeout):
        self.now += 0.1
        return [key for key, process in self.running.items() if process.outbox]

    def disconnect(self, process):
        self.running = {key: p for key, p in self.running.items() if p is not process}

    def reap(self, process, is_hung):
        return -11, ""

    def close(self):
        pass


@pytest.fixture
def workers(monkeypatch):
    transport = FakeTransport()
    monkeypatch.setattr(env_workers, "AwakeClock", partial(AwakeClock, now=lambda: transport.now))
    workers = EnvWorkers(transport, EnvConfig("an env", {}, {}, seed=0), TIMEOUT)
    workers.workers += [EnvWorker(range(1)), EnvWorker(range(1, 2))]
    for worker in workers.workers:
        workers._start(worker)
    workers.start_jobs(lambda _: b"job", lambda *_: None)
    workers.reset(7)
    run_for(workers, 1)
    workers.causes = []
    workers.faults.listen(workers.causes.append)
    yield workers
    workers.close()


def run_for(workers, seconds):
    until = workers.transport.now + seconds
    while workers.transport.now < until:
        workers.poll()
        for worker in workers.workers:
            if worker.exit:
                worker.exit.result()


def crash_until_restarted(workers, worker):
    """Returns the seconds between the crash and the restart."""
    worker.process.status, crashed_at = -11, workers.transport.now
    generation = worker.generation
    while worker.generation == generation or not worker.is_running:
        run_for(workers, 0.05)
    return workers.transport.started[-1][0] - crashed_at


def test_an_idle_worker_is_never_taken_for_hung(workers):
    run_for(workers, 100 * TIMEOUT)
    workers.workers[0].pending = 1
    run_for(workers, 0.9 * TIMEOUT)
    assert workers.causes == []


def test_waiting_for_the_other_workers_to_start_is_no_hang(workers):
    workers._seed, workers.workers[0].stage = None, protocol.FIRST_RESET
    run_for(workers, 100 * TIMEOUT)
    assert workers.causes == []


def test_a_worker_that_owes_an_answer_is_restarted_after_the_timeout(workers):
    workers.workers[1].pending = 1
    run_for(workers, 1.2 * TIMEOUT)
    (cause,) = workers.causes
    assert " 1: it did not answer within 8 s" in cause
    assert [worker.generation for worker in workers.workers] == [0, 1]


def test_time_while_the_job_is_suspended_does_not_count(workers):
    workers.workers[0].pending = 1
    workers.transport.now += 100 * TIMEOUT
    run_for(workers, 0.5 * TIMEOUT)
    assert workers.restarts == 0


def test_immediate_faults_back_off_and_then_end_the_run(workers):
    worker = workers.workers[0]
    delays = [crash_until_restarted(workers, worker) for _ in range(4)]
    assert delays == pytest.approx([0.4, 0.65, 1.15, 2.15], abs=0.11)
    with pytest.raises(outpace.OutpaceError, match=r"SIGSEGV.*failed at once 5 times"):
        crash_until_restarted(workers, worker)
    assert workers.restarts == 4


def test_a_restarted_worker_gets_its_job_again_and_a_new_seed(workers):
    crash_until_restarted(workers, workers.workers[0])
    first, second = (dict(workers.transport.started[i][1].got) for i in (0, -1))
    assert first[protocol.START] == second[protocol.START] == b"job"
    assert pickle.loads(first[protocol.RESET])[0] == 7 != pickle.loads(second[protocol.RESET])[0]


def test_bad_data_is_not_tried_again(workers):
    fault = Fault(Fault.INVALID, "the reward is nan")
    workers.workers[0].process.outbox.append((protocol.FAULT, pickle.dumps(fault)))
    with pytest.raises(outpace.OutpaceError, match="the reward is nan"):
        workers.poll()


def test_recycling_is_not_a_fault(workers):
    for _ in range(10):
        workers.recycle(workers.workers[0])
        run_for(workers, 1)
    assert (workers.workers[0].generation, workers.restarts, workers.causes) == (10, 0, [])


@pytest.mark.parametrize(("seconds_each", "gives_up_after"), [(1, 5), (601, math.inf)])
def test_an_env_that_ends_no_episode_is_given_up_unless_it_runs_for_long(
    seconds_each, gives_up_after
):
    now = [0.0]
    policy = RestartPolicy(lambda: now[0])
    for count in range(1, 30):
        now[0] += seconds_each
        policy.add_fault(steps=100, instances=1)
        assert bool(policy.reason_to_give_up(Fault(Fault.RAISED, ""))) == (count >= gives_up_after)

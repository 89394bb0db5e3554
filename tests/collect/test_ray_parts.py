"""What can be said of a cluster without starting one."""

import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import outpace
from envs import Counter
from helpers import collector_for, open_pool
from outpace.collect.actor_pool import ActorTotals
from outpace.collect.fragments import Fragment, FragmentMerger
from outpace.collect.ray.bottleneck import Bottleneck
from outpace.collect.ray.connection import ActorLost
from outpace.collect.ray.host import RayHost
from outpace.collect.ray.layout import ClusterLayout
from outpace.collect.ray.transport import RayTransport
from outpace.collect.ray.user_code import pack
from outpace.config.schema import Settings
from outpace.data.env_weights import EnvWeights
from outpace.nn.policy import NetworkSpec
from outpace.planner.inspection import InspectedEnv
from outpace.planner.measurements import EnvMeasurements
from outpace.planner.ray_layout import lay_out
from outpace.run.summary import _cluster_bottleneck
from outpace_worker.checks.shared_state import INDEPENDENT, SHARED
from outpace_worker.errors import Fault
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import EnvConfig

CHEAP = {"step": 1e-5, "step_cpu": 1e-5, "sharing": INDEPENDENT}
WAITING = {
    "step": 0.02,
    "step_cpu": 1e-4,
    "waits": True,
    "sharing": INDEPENDENT,
    "takes_index": True,
}


def laid_out(measured, cpus=4, most=1000, vector_size=None, **settings):
    spec = SimpleNamespace(usual_agents=1)
    inspected = InspectedEnv(spec, vector_size, False, {}, EnvMeasurements(**measured), 2, 10**10)
    return lay_out(Settings.of(settings), inspected, cpus, 2, most)


@pytest.mark.parametrize(
    ("measured", "each", "workers"),
    [
        (CHEAP, 8, 0),
        (CHEAP | {"sharing": SHARED}, 1, 1),
        (WAITING, 8, 1),
        (WAITING | {"sharing": SHARED}, 8, 8),
        (WAITING | {"has_children": True}, 1, 1),
        (WAITING | {"instance_bytes": 10**9}, 4, 1),
    ],
)
def test_an_actor_has_workers_where_the_env_needs_them(measured, each, workers):
    layout = laid_out(measured)
    assert ([len(share) for share in layout.shares], layout.can_grow) == ([each] * 4, True)
    assert layout.actor.workers_for(each) == workers


def test_what_may_be_one_server_gets_one_client_unless_more_are_asked_for():
    server = WAITING | {"takes_index": False}
    assert (laid_out(server).shares, laid_out(server).can_grow) == ([range(1)], False)
    assert (len(laid_out(server, envs=6).shares), laid_out(server, envs=6).can_grow) == (4, False)


@given(st.integers(1, 40), st.integers(1, 300), st.none() | st.integers(1, 99), st.booleans())
def test_shares_cover_the_instances_once_and_keep_to_the_limits(cpus, most, envs, is_cheap):
    shares = laid_out(CHEAP if is_cheap else WAITING, cpus, most, envs=envs).shares
    instances = [instance for share in shares for instance in share]
    assert instances == list(range(envs or len(instances)))
    assert all(shares)
    assert len(shares) <= cpus
    assert envs or len(instances) <= most


def test_a_vector_env_stays_whole_in_each_actor():
    assert laid_out(CHEAP, 2, vector_size=3).shares == [range(3), range(3, 6)]
    with pytest.raises(outpace.UsageError, match="vector env of 3"):
        laid_out(CHEAP, vector_size=3, envs=4)


def test_fragments_of_two_actors_join_into_unbroken_trajectories():
    collectors = [collector_for(open_pool(Counter, 2)) for _ in range(2)]
    merger = FragmentMerger(NetworkSpec(collectors[0].rollout.spec, (8,)), overlap=False)
    rollout = merger.begin(500)
    for turn in range(10):
        collector = collectors[turn % 2]
        collector.collect(6)
        assert merger.add(
            Fragment.of(collector, 6, is_fresh=turn < 2), first_instance=5 * (turn % 2)
        )
    steps, table = rollout.steps(), rollout.table
    assert (len(steps), set(table["trajectory"][steps])) == (60, {0, 1, 5, 6})
    later, step_in_episode = table["successor"][steps], rollout.observations.vector[:, 2]
    assert np.array_equal(step_in_episode[later], step_in_episode[steps] + 1)
    assert rollout.size == 60 + len(merger.take_episodes()) + 4  # No seam has left a spare row.


@pytest.mark.parametrize("known", [2, 4])
def test_an_instance_that_joins_or_is_back_is_not_weighted_as_a_slow_one(known):
    weights, rollout = EnvWeights(known), collector_for(open_pool(Counter, 2)).collect(40)
    for _ in range(30):
        weights.weigh(rollout)
    rollout = collector_for(open_pool(Counter, 4)).collect(80)
    rollout.newcomers = [2, 3]
    weights.weigh(rollout)
    assert np.allclose(rollout["weight"], 1)


def test_a_new_instance_may_have_a_row_and_no_step_yet():
    rollout = collector_for(open_pool(Counter, 2)).collect(40)
    rollout["trajectory"][rollout["successor"] < 0] = 5
    EnvWeights(2).weigh(rollout)
    assert np.allclose(rollout["weight"][rollout.steps()], 1)


@pytest.mark.parametrize(
    ("row", "learner", "more"),
    [
        ({"update_seconds": 0.1}, 1000, 8),
        ({"update_seconds": 1.0}, 100, 0),
        ({"update_seconds": 1.0, "update_ratio": 2.5}, 1000, 8),  # Nine tenths were for free.
    ],
)
def test_the_bottleneck_counts_the_actors_that_the_learner_could_keep_up_with(row, learner, more):
    actors = [("a", range(4)), ("b", range(4))]
    host = SimpleNamespace(running_actors=lambda: actors, totals=ActorTotals(1000, 10.0, 0.01))
    bottleneck = Bottleneck(host, overlap=True, min_update_ratio=0.25)
    for steps in (100, 200, 300):
        figures = bottleneck.update({"steps": steps, "learning_rate": 1e-3} | row)
    assert figures == {
        "nodes": 2,
        "actors": 2,
        "envs": 8,
        "limit": "simulators" if more else "learner",
        "simulators_steps_per_second": 200,
        "learner_steps_per_second": pytest.approx(learner),
        "more_actors": more,
    }


@pytest.mark.parametrize(
    ("awaited", "update_seconds", "limit"),
    [(12.0, 0.1, "simulators"), (50.0, 0.1, "network"), (50.0, 5.0, "learner")],
)
def test_the_network_is_the_limit_if_round_trips_slow_a_run_the_most(
    awaited, update_seconds, limit
):
    totals = ActorTotals(1000, 10.0, 0.01, awaited)
    host = SimpleNamespace(running_actors=lambda: [("a", range(4))], totals=totals)
    bottleneck = Bottleneck(host, overlap=True, min_update_ratio=1)
    for steps in (50, 100):
        row = {"steps": steps, "learning_rate": 1e-3, "update_seconds": update_seconds}
        figures = bottleneck.update(row)
    assert (figures["limit"], figures["more_actors"] > 0) == (limit, limit == "simulators")
    assert _cluster_bottleneck(figures).startswith(f"The {limit} ")


@pytest.mark.parametrize(
    ("stop", "told"), [(lambda *_: (-9, ""), "did not answer"), (None, "its actor was lost")]
)
def test_silence_is_blamed_on_the_env_only_if_its_node_answers(stop, told):
    cluster = mock.MagicMock(**{"get.side_effect": stop or ActorLost})
    layout = ClusterLayout([range(1)], 1, None)
    host = RayHost(RayTransport(cluster, 1, b""), EnvConfig("", {}, {}, 0), None, {}, layout, 0, 0)
    causes, worker = [], host.workers[0]
    host.faults.listen(causes.append)
    worker.process.node, worker.stage = "far", protocol.RUNNING
    host._supervisor.stop(worker, Fault(Fault.HUNG, protocol.overdue(60)))
    host.on_exit(worker, worker.exit.result())
    host.close()
    assert told in causes[0]


def test_the_env_file_travels_with_what_it_imports_and_names_and_no_more():
    sources = {
        "task/__init__.py": "",
        "task/env.py": "import json\nfrom . import parts\nimport beside\nMAP = 'maps/one.txt'",
        "task/parts.py": "def later():\n    from task.deep import thing",
        "task/deep.py": "",
        "task/maps/one.txt": "#.#",
        "beside.py": "",
        "level.json": "{}",
        "task/unused.py": "",
        "secrets.txt": "",
    }
    for name, text in sources.items():
        Path("from", name).parent.mkdir(parents=True, exist_ok=True)
        Path("from", name).write_text(text)
    home = Path("from").absolute()
    settings = Settings(env=f"{home}/task/env.py:Env", env_args={"level": f"{home}/level.json"})
    user_files = pack(settings, {})
    assert {str(Path(path).relative_to(home)) for path in user_files.files} == set(
        list(sources)[:-2]
    )
    assert user_files.is_in_place()
    Path("from/beside.py").write_text("changed")
    assert not user_files.is_in_place()
    for value in (settings.env, f"{home}/level.json"):
        assert user_files.local_path(Path("/to"), value) == f"/to{value}"
    assert user_files.local_path(Path("/to"), f"{home}/secrets.txt") == f"{home}/secrets.txt"


@pytest.mark.parametrize("listener", ["none", "silent", "another server"])
def test_an_address_with_no_ray_behind_it_is_a_clear_error(listener, monkeypatch):
    monkeypatch.setattr("outpace.collect.ray.addresses._ANSWER_SECONDS", 0.2)

    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        if listener != "none":
            server.listen()
        if listener == "another server":
            threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(outpace.UsageError, match=f"No Ray cluster can be reached at {address}"):
            outpace.train("CartPole-v1", ray=address, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"ray": "head"}, "must be local, auto or HOST:PORT"),
        ({"ray": "ray://127.0.0.1:10001"}, "must be local, auto or HOST:PORT"),
        ({"ray": 6379}, "ray must be HOST:PORT"),
        ({"deterministic": True}, "cannot be deterministic"),
        ({"plan": "inline"}, "runs the actors plan"),
        ({"env": Counter()}, "already made"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused_before_it_starts(settings, problem):
    with pytest.raises(outpace.UsageError, match=problem):
        outpace.train(**{"env": "CartPole-v1", "ray": "local"} | settings)


def test_without_ray_the_error_says_how_to_get_it():
    code = "import sys; sys.modules['ray'] = None; from outpace.cli import main; main()"
    words = [sys.executable, "-c", code, "train", "CartPole-v1", "--ray=local"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "pip install" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("library", "home"), [("ray", "collect/ray/connection.py"), ("optuna", "tools/tune/study.py")]
)
def test_one_module_imports_each_extra(library, home):
    package = Path(outpace.__file__).parent
    starts = f"import {library}", f"from {library}"
    importers = [
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if any(line.strip().startswith(starts) for line in path.read_text().splitlines())
    ]
    assert importers == [home]

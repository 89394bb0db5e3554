"""Training on real Ray clusters of several nodes, all on loopback."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter as Tally
from pathlib import Path

import psutil
import pytest

import crashing
import experts
import games
import outpace
from benchmarks.nodes import Nodes
from helpers import ENVS, SIMS, cli, command, living, metrics, wait_for
from sims import events

pytestmark = pytest.mark.integration

SIM = f"{SIMS}:Sim"
# It stops any Python process of the run that turns to another machine, and notes where.
GUARD = """
import os, sys

def refuse(event, args):
    place = args[1] if event in ("socket.connect", "socket.sendto") else None
    named = args[0] if event == "socket.getaddrinfo" else None
    host = place[0] if isinstance(place, tuple) else named
    if host not in (None, "127.0.0.1", "localhost", "::1", "::ffff:127.0.0.1"):
        with open(os.environ["STRAYS"], "a") as file:
            print(event, host, file=file)
        raise OSError("not loopback")

sys.addaudithook(refuse)
with open(os.environ["STRAYS"] + ".guarded", "a") as file:
    print(os.getpid(), file=file)
"""


@pytest.fixture(scope="module")
def two_nodes():
    with Nodes(1, 1) as nodes:
        yield nodes.address


def trained(*args):
    done = cli(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@contextlib.contextmanager
def training(*args):
    with Path("errors").open("w") as errors:
        words = command("train", *args, "--steps=1B", "--out=run", "--json")
        trainer = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True)
        try:
            yield trainer
        except AssertionError as error:
            raise AssertionError(Path("errors").read_text()) from error
        finally:
            trainer.kill()
            trainer.communicate()


def interrupted(trainer):
    trainer.send_signal(signal.SIGINT)
    summary = json.loads(trainer.communicate(timeout=60)[0])
    assert trainer.returncode == 130, Path("errors").read_text()
    return summary


def playing_since(moment):
    return {event["index"] for event in events("log", "episode") if event["time"] > moment}


def steps_so_far():
    rows = metrics("run")[:-1] if Path("run/metrics.csv").exists() else []  # The last may be torn.
    return int(rows[-1]["steps"]) if rows else 0


def await_more_steps(count=1000):
    goal = steps_so_far() + count
    wait_for(lambda: steps_so_far() > goal)


@pytest.mark.parametrize(
    ("algo", "env", "goal"),
    [
        ("ppo", "CartPole-v1", 200),
        ("impala", "CartPole-v1", 150),
        ("rainbow", f"{ENVS}:bit_quiz", 0.9),
        ("sac", "Pendulum-v1", -900),
    ],
)
def test_every_algorithm_learns_across_nodes(two_nodes, algo, env, goal):
    limits = f"--until-return={goal}", "--time=150s"
    run, _ = trained("train", env, f"--ray={two_nodes}", f"--algo={algo}", *limits, "--out=run")
    assert run["stopped_by"] == "return"
    assert (run["cluster"]["nodes"], run["cluster"]["actors"], run["restarts"]) == (2, 2, 0)
    assert max(float(row["policy_lag"] or 0) for row in metrics("run")) <= 4


def test_instances_have_numbers_and_seeds_of_their_own_and_calls_reach_them_all(two_nodes):
    Path("task.py").write_text(
        "import gymnasium, json, random\n"
        "class Task(gymnasium.Wrapper):\n"
        "    def __init__(self, index):\n"
        "        super().__init__(gymnasium.make('CartPole-v1'))\n"
        "        self.own = [index, random.random()]\n"
        "    def reset(self, *, seed=None, options=None):\n"
        "        self.own += [seed] * (seed is not None)\n"
        "        return super().reset(seed=seed)\n"
        "    def tell(self):\n"
        "        return self.own[:2] + self.own[-1:]\n"
        "def note(update):\n"
        "    json.dump(update.call('tell'), open('told', 'w'))\n"
    )
    options = "--envs=6", "--steps=2000", "--set=callback=task.py:note"
    run, _ = trained("train", "task.py:Task", f"--ray={two_nodes}", *options)
    numbers, draws, seeds = zip(*json.loads(Path("told").read_text()), strict=True)
    assert numbers == tuple(range(6))
    assert len(set(draws)) == len(set(seeds)) == 6
    assert 2000 <= run["steps"] < 2006


def test_an_env_that_fails_at_every_episodes_end_stops_the_run(two_nodes):
    args = "--env-arg=how=raise", f"--env-arg=at={crashing.LENGTH}", "--envs=2", "--steps=2000"
    done = cli("train", f"{crashing.__file__}:FailsAlways", f"--ray={two_nodes}", *args)
    assert (done.returncode, "the line dropped. It failed 5 times" in done.stderr) == (1, True)


def test_an_env_sees_a_scripts_options_and_never_the_commands(two_nodes):
    env = f"{crashing.__file__}:OwnFlags"
    assert trained("train", env, f"--ray={two_nodes}", "--steps=500")[0]["mean_return"] == 7
    script = f"import outpace; outpace.train({env!r}, ray={two_nodes!r}, steps=500, out='run')"
    subprocess.run([sys.executable, "-c", script, "--steps=3"], check=True, timeout=200)
    assert metrics("run")[-1]["mean_return"] == "3"


def test_the_summary_names_the_limit(two_nodes):
    slow = SIM, "--env-arg=delay=0.02", "--envs=2", "--time=4s"
    done = cli("train", *slow, f"--ray={two_nodes}", "--out=slow")
    figures = json.loads(Path("slow/summary.json").read_text())["cluster"]
    assert "The simulators are the limit: 2 actors on 2 nodes" in done.stdout
    assert figures["simulators_steps_per_second"] < 2 / 0.02 * 1.2
    each = figures["simulators_steps_per_second"] / 2
    assert figures["more_actors"] == pytest.approx(
        figures["learner_steps_per_second"] / each - 2, abs=1
    )
    heavy = "CartPole-v1", "--set=hidden=[256,256]", "--set=epochs=40", "--time=4s"
    done = cli("train", *heavy, f"--ray={two_nodes}", "--out=heavy")
    assert "The learner is the limit" in done.stdout
    assert max(float(row["policy_lag"]) for row in metrics("heavy")) <= 3


@pytest.mark.parametrize(
    ("fault", "options", "told"),
    [
        ("raise", (), "Env 3"),
        ("kill", (), "was killed (SIGKILL)"),
        ("hang", ("--step-timeout=2s",), "Env 3: it did not answer"),
    ],
)
def test_a_fault_costs_one_restart(two_nodes, fault, options, told):
    faulty = f"--env-arg=fault={fault}", "--env-arg=victim=3", "--env-arg=at=200"
    with training(SIM, f"--ray={two_nodes}", "--envs=4", *faulty, *options) as trainer:
        wait_for(lambda: Tally(e["index"] for e in events("log", "made"))[3] == 2)
        now = time.time()
        wait_for(lambda: playing_since(now) == {0, 1, 2, 3})
        assert interrupted(trainer)["restarts"] == 1
    assert told in Path("errors").read_text()
    assert told in Path("run/journal.jsonl").read_text()
    wait_for(lambda: not living({event["pid"] for event in events("log", "made")}))


def test_an_env_that_cannot_start_is_a_clear_error(two_nodes):
    faulty = "--env-arg=fault=make", "--env-arg=victim=3", "--env-arg=once=false"
    done = cli("train", SIM, f"--ray={two_nodes}", "--envs=4", *faulty)
    assert (done.returncode, "no licence" in done.stderr.splitlines()[-1]) == (1, True)
    done = cli("train", "nowhere.py:Env", f"--ray={two_nodes}")
    assert (done.returncode, "nowhere.py" in done.stderr.splitlines()[-1]) == (2, True)


def test_an_actor_that_the_user_did_not_ask_for_may_fail_to_start(two_nodes):
    faulty = "--env-arg=fault=make", "--env-arg=victim=9", "--env-arg=once=false"
    run, errors = trained("train", SIM, f"--ray={two_nodes}", "--steps=3000", *faulty)
    assert "no licence. No more actors will be added." in errors
    assert run["cluster"]["actors"] == 1


def test_images_and_an_encoder_of_the_users_cross_the_cluster_and_are_evaluated(two_nodes):
    Path("own.py").write_text(
        "import torch\n"
        "class Encoder(torch.nn.Flatten):\n"
        "    def __init__(self, *_):\n"
        "        super().__init__()\n"
    )
    options = "--set=encoder=own.py:Encoder", "--set=eval_every=1000", "--set=frame_stack=2"
    run, _ = trained("train", f"{ENVS}:picture_quiz", f"--ray={two_nodes}", "--steps=4k", *options)
    assert (run["best"]["is_evaluated"], run["best"]["mean_return"]) == (True, 1)


def test_training_outlives_a_node_uses_new_ones_and_resumes_on_another_cluster():
    Path("code").mkdir()
    shutil.copy(SIMS, "code/parts.py")
    Path("code/task.py").write_text("from parts import Sim\n")
    task = "code/task.py:Sim", f"--env-arg=log={os.path.abspath('log')}"
    with Nodes(1, 1) as nodes, training(*task, f"--ray={nodes.address}") as trainer:
        wait_for(lambda: playing_since(0) == set(range(16)))
        os.rename("code", "elsewhere")  # A node that joins now has only what travels.
        nodes.kill(1)
        wait_for(lambda: "its actor was lost" in Path("errors").read_text())
        now = time.time()
        wait_for(lambda: playing_since(now) >= set(range(8)))
        await_more_steps()
        assert playing_since(now) == set(range(8))
        nodes.add(2)
        wait_for(lambda: playing_since(now) == set(range(24)))
        await_more_steps(20_000)
        before = interrupted(trainer)
    assert (before["restarts"], before["cluster"]["actors"]) == (1, 3)
    os.rename("elsewhere", "code")
    with Nodes(1) as nodes:
        # `cluster` needs two updates, and a rollout may pass its size by a fragment.
        steps = before["steps"] + 10_000
        after, _ = trained("resume", "run", f"--steps={steps}", f"--ray={nodes.address}")
    assert (after["plan"]["envs"], after["cluster"]["actors"], after["restarts"]) == (8, 1, 1)
    alone, _ = trained("resume", "run", f"--steps={steps + 3000}", "--ray=none")
    assert (alone["cluster"], alone["stopped_by"]) == (None, "steps")


def test_a_new_node_that_cannot_make_the_env_does_not_end_the_run():
    Path("task.py").write_text(
        "import gymnasium, os\n"
        "def make():\n"
        "    assert not os.path.exists('broken'), 'no licence here'\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    with Nodes(1, 1) as nodes, training("task.py:make", f"--ray={nodes.address}") as trainer:
        await_more_steps()
        Path("broken").touch()
        nodes.kill(1)
        nodes.add(1)
        wait_for(lambda: "no licence here. No more actors" in Path("errors").read_text())
        await_more_steps()
        assert interrupted(trainer)["cluster"]["actors"] == 1


def test_a_local_cluster_stays_on_loopback_and_leaves_nothing_behind(monkeypatch):
    Path("guard").mkdir()
    Path("guard/sitecustomize.py").write_text(GUARD)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("guard"))
    monkeypatch.setenv("STRAYS", os.path.abspath("strays"))
    hosts, family = set(), set()

    def has_trained():
        for process in (psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(True)):
            family.add(process.pid)
            with contextlib.suppress(psutil.Error):
                ends = [end for c in process.net_connections() for end in (c.laddr, c.raddr)]
                hosts.update(end.ip.removeprefix("::ffff:") for end in ends if end)
        time.sleep(0.1)
        return steps_so_far() > 20_000

    with training("CartPole-v1", "--ray=local") as trainer:
        wait_for(has_trained)
        interrupted(trainer)
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts
    assert len(Path("strays.guarded").read_text().split()) > 3
    assert not Path("strays").exists()
    wait_for(lambda: not living(family), 30)


def test_a_script_trains_twice_with_a_class_of_its_own():
    Path("script.py").write_text(
        "import gymnasium, os, outpace\n"
        "class Own(gymnasium.Wrapper):\n"
        "    def __init__(self, home):\n"
        "        assert os.path.expanduser('~') == home\n"
        "        super().__init__(gymnasium.make('CartPole-v1'))\n"
        "args = {'home': os.path.expanduser('~')}\n"
        "run = outpace.train(Own, env_arg=args, ray='local', workers=2, steps=2000)\n"
        "run = outpace.resume(run, env=Own, steps=4000)\n"
        "assert (run.cluster['actors'], run.steps // 1000) == (2, 4)\n"
    )
    subprocess.run([sys.executable, "script.py"], check=True, timeout=200)


def test_an_expert_runs_beside_the_envs_on_the_nodes(two_nodes):
    env, expert = (f"{experts.__file__}:{name}" for name in ("Lock", "look_inside"))
    run, _ = trained("train", env, f"--expert={expert}", f"--ray={two_nodes}", "--steps=70k")
    assert (run["expert_return"], run["info"]["asked"]) == (1, 0)
    assert run["mean_return"] > 0.8


def test_several_policies_and_their_opponents_act_on_the_nodes(two_nodes):
    settings = "--set=policies={late: [second]}", f"--ray={two_nodes}", "--steps=30k"
    run, _ = trained("train", f"{games.__file__}:Nim", *settings)
    assert list(run["policies"]) == ["first", "late"]
    assert outpace.evaluate(run["run"], opponent="random", episodes=100).won > 0.7
    assert run["rating"] > 1200

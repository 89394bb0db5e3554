"""The simulators' adapters, against stand-ins: `python -m benchmarks.adapters [ROW...]`.

It needs the clients: `.ci/clients DIR unity animalai habitat carla mlagents`, and
OUTPACE_CLIENTS=DIR.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import outpace_worker
from benchmarks.harness import alternating, main, rate, rate_ratio, spread
from outpace.config.simulators import args_for_an_instance
from outpace_worker.simulators.carla_server import free_ports
from tests import standins

LOOPS = Path(__file__).with_name("adapter_loops.py")
STEPS_PER_AGENT = 10_000
# The values of ML-Agents' 3DBall example.
TRAINER = """\
env_settings: {{num_envs: 1, seed: {seed}}}
behaviors:
  Roller:
    trainer_type: ppo
    hyperparameters:
      {{batch_size: 64, buffer_size: 12000, learning_rate: 0.0003, beta: 0.001, epsilon: 0.2,
        lambd: 0.99, num_epoch: 3, learning_rate_schedule: linear}}
    network_settings: {{normalize: true, hidden_units: 128, num_layers: 2}}
    reward_signals: {{extrinsic: {{gamma: 0.99, strength: 1.0}}}}
    max_steps: {steps}
    time_horizon: 1000
    summary_freq: 12000
"""
# mlagents-learn, patched to listen on loopback instead of on every interface.
MLAGENTS_LEARN = """\
from grpc._server import _Server
listen = _Server.add_insecure_port
_Server.add_insecure_port = lambda self, at: listen(self, at.replace("[::]", "127.0.0.1"))
from mlagents.trainers.learn import main
main()
"""


def python_of(client: str) -> str:
    return standins.python_of(client) or sys.exit(f"There is no {client} client. {__doc__}")


def player(folder: str, client: str, *flags: str) -> str:
    return standins.program(Path(folder, "Game.x86_64"), client, "unity_player.py", *flags)


def overhead(client: str, *flags: str) -> dict:
    python, args, spare_port = python_of(client), {}, 0
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if client == "carla":
            port, spare_port = (stack.enter_context(standins.carla_server()).port for _ in range(2))
            address = f"127.0.0.1:{port}"
        elif client == "habitat":
            address = standins.POINTNAV
            args["overrides"] = standins.habitat_overrides(folder, side=256)
        else:
            address = player(folder, client, *flags)
        if client == "animalai":
            args["arena"] = Path(folder, "arena.yml")
            args["arena"].write_text(standins.ARENA)
        env = f"{client}:{address}"
        Path(folder, "outpace_worker").symlink_to(outpace_worker.__path__[0])
        paths = [folder, standins.HABITAT_PATH] if client == "habitat" else [folder]
        output = subprocess.check_output(
            [python, LOOPS],
            input=pickle.dumps((env, args_for_an_instance(env, args), spare_port)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
    rounds = json.loads(output.splitlines()[-1])
    figures = {
        "bare step, microseconds": spread(r["bare"] for r in rounds),
        "added": spread(r["adapter"] - r["bare"] for r in rounds),
        "one copy": spread(r["copy"] for r in rounds),
        "control": spread(r["control"] - r["bare"] for r in rounds),
    }
    return {"figures": figures, "runs": rounds}


def train_one_side(side: str, agents: int, seed: int) -> dict:
    """Train one side. The stand-in player times it, from the first step to the last."""
    steps = max(60_000, STEPS_PER_AGENT * agents)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trainer.yaml").write_text(TRAINER.format(seed=seed, steps=steps))
        game, log = player(folder, "unity", f"--agents={agents}"), Path(folder, "log")
        if side == "outpace":
            command = [sys.executable, "-m", "outpace", "train", f"unity:{game}"]
            command += ["--python", python_of("unity"), "--config"]
        else:
            command = [python_of("mlagents"), "-c", MLAGENTS_LEARN, f"--env={game}"]
            command += ["--no-graphics", f"--base-port={free_ports()}"]
        variables = os.environ | {"STANDIN_LOG": str(log), "OUTPACE_CACHE": f"{folder}/cache"}
        done = subprocess.run(
            [*command, "trainer.yaml"], cwd=folder, env=variables, capture_output=True, text=True
        )
        entries = map(json.loads, log.read_text().splitlines() if log.exists() else ())
        player_runs = [entry for entry in entries if "until" in entry]
    if sum(run["decisions"] for run in player_runs) < steps:
        raise RuntimeError(f"{side} stopped early:\n{done.stderr}")
    seconds = max(run["until"] for run in player_runs) - min(run["since"] for run in player_runs)
    return {"steps": steps, "seconds": seconds, "return": player_runs[-1]["mean_return"]}


def beside_mlagents(agents: int) -> dict:
    runs = alternating(
        3, **{x: partial(train_one_side, x, agents) for x in ("outpace", "mlagents")}
    )
    figures = {"times its steps/s": rate_ratio(runs["outpace"], runs["mlagents"])}
    for side, results in runs.items():
        figures[f"{side} steps/s"] = spread(map(rate, results))
        figures[f"{side} return"] = spread(run["return"] for run in results)
    return {"figures": figures, "runs": runs}


ROWS = {
    "unity": partial(overhead, "unity"),
    "unity-12": partial(overhead, "unity", "--agents=12"),
    "animalai": partial(overhead, "animalai"),
    "habitat": partial(overhead, "habitat"),
    "carla": partial(overhead, "carla"),
    "mlagents-learn": partial(beside_mlagents, 1),
    "mlagents-learn-12": partial(beside_mlagents, 12),
}

if __name__ == "__main__":
    main(ROWS, "adapters", __doc__)

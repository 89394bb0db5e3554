"""Follow the first advice for other people's scripts and envs: `python -m benchmarks.real_scripts`.

OUTPACE_REAL names a folder that holds clones of vwxyzjn/cleanrl as `cleanrl` and of
Farama-Foundation/HighwayEnv as `highway`, and two virtual environments with PyTorch and
TensorBoard: `old` with gymnasium==0.29.1 and tyro, and `new` with rl_zoo3, highway-env and Outpace.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import alternating, main, rate_ratio, spread
from outpace.tools.profile import causes

ROUNDS, SECONDS = 3, 8
REAL = Path(os.environ.get("OUTPACE_REAL", "")).absolute()
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SDL_VIDEODRIVER": "dummy"}


class Script(NamedTuple):
    command: str  # A virtual environment, and the arguments of its Python.
    cause: str  # Of the finding whose fix is below.
    options: str = ""
    edit: tuple[str, str] = ("", "")  # Of the script's text.


PENDULUM = "--env-id Pendulum-v1"
SCRIPTS = {
    "cleanrl-dqn": Script(
        "old cleanrl/cleanrl/dqn.py --learning-starts 100",
        causes.UPDATES.name,
        "--train-frequency 20",
    ),
    "cleanrl-ppo": Script(
        f"old cleanrl/cleanrl/ppo_continuous_action.py {PENDULUM}",
        causes.BATCH_OF_ONE.name,
        "--num-envs 16 --num-steps 128",
    ),
    "cleanrl-sac": Script(
        f"old cleanrl/cleanrl/sac_continuous_action.py {PENDULUM} --learning-starts 100",
        causes.UPDATES.name,
        edit=("> args.learning_starts:", "> args.learning_starts and global_step % 4 < 2:"),
    ),
    "zoo-ppo": Script(
        "new -m rl_zoo3.train --algo ppo --env CartPole-v1 -n 10000000",
        causes.EPOCHS.name,
        "--hyperparams n_epochs:4",
    ),
    "zoo-sac": Script(
        "new -m rl_zoo3.train --algo sac --env Pendulum-v1",
        causes.UPDATES.name,
        "--hyperparams train_freq:2",
    ),
    "highway-dqn": Script(
        "new highway/scripts/sb3_highway_dqn.py",
        causes.ONE_INSTANCE.name,
        edit=(
            "    obs, info = env.reset()\n\n",
            "    from stable_baselines3.common import env_util, vec_env\n"
            "    env = env_util.make_vec_env('highway_env:highway-fast-v0', n_envs=2, "
            "vec_env_cls=vec_env.SubprocVecEnv)\n",
        ),
    ),
}
# The doctor's arguments, a part of its first finding's fix, and the arguments that follow it.
ENVS = {
    "doctor-highway": (
        "highway_env:highway-fast-v0 --algo ppo --envs 1",
        "Use --envs 8",
        "--envs 8",
    ),
    "doctor-walker": ("BipedalWalker-v3 --plan inline", "Leave plan unset", "--plan auto"),
}


def _run(*command) -> str:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | OFFLINE | {"PYTHONPATH": str(REAL / "cleanrl")}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        report = Path(folder, "report.json")
        return report.read_text() if report.exists() else done.stdout


def profiled(script: Script, is_fixed: bool, seed: int) -> dict:
    venv, *words = script.command.split()
    with tempfile.TemporaryDirectory() as folder:
        if words[0].endswith(".py"):
            text, copy = (REAL / words[0]).read_text(), Path(folder, "script.py")
            assert script.edit[0] in text
            copy.write_text(text.replace(*script.edit, 1) if is_fixed else text)
            words[0] = str(copy)
        words += script.options.split() if is_fixed else []
        profile = "profile", f"--duration={SECONDS}s", "--json=report.json", "--"
        python = REAL / venv / "bin/python"
        report = json.loads(_run(sys.executable, "-m", "outpace", *profile, python, *words))
    first = (report["findings"] or [{"cause": "", "predicted_speedup": 1.0}])[0]
    gains = {each["cause"]: each["predicted_speedup"] for each in report["findings"]}
    return {key: report[key] for key in ("steps", "seconds")} | {
        "is_first": first["cause"] == script.cause,
        "predicted": gains.get(script.cause, 1.0),
    }


def trained(arguments: str, advice: str, change: str, is_fixed: bool, seed: int) -> dict:
    def outpace(command: str, *more: str) -> dict:
        python = REAL / "new/bin/python"
        return json.loads(
            _run(python, "-m", "outpace", command, *arguments.split(), *more, "--json")
        )

    options = f"--time={SECONDS}s", f"--seed={seed}"
    run = outpace("train", *options, *(change.split() if is_fixed else ()))
    result = {key: run[key] for key in ("steps", "seconds")}
    if is_fixed:
        return result
    first = outpace("doctor")["findings"][0]
    return result | {"is_first": advice in first["fix"], "predicted": first["predicted_speedup"]}


def before_and_after(measure, *arguments) -> dict:
    sides = {"before": False, "after": True}
    runs = alternating(ROUNDS, **{k: partial(measure, *arguments, x) for k, x in sides.items()})
    figures = {
        "ranked first": spread(int(run["is_first"]) for run in runs["before"]),
        "predicted speed-up": spread(run["predicted"] for run in runs["before"]),
        "measured speed-up": rate_ratio(runs["after"], runs["before"]),
    }
    return {"figures": figures, "runs": runs}


ROWS = {
    **{name: partial(before_and_after, profiled, script) for name, script in SCRIPTS.items()},
    **{name: partial(before_and_after, trained, *case) for name, case in ENVS.items()},
}

if __name__ == "__main__":
    main(ROWS, "real_scripts", __doc__)

"""Make `stored/`. Run this only with the first release's code, as follows.

git worktree add ../release c5bdd50
PYTHONPATH=../release/src python tests/release/make.py
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import release_envs

import outpace

HERE = Path(__file__).resolve().parent
SHARED = {"seed": 0, "plan": "inline", "envs": 2, "hidden": [8], "learning_rate": 0.01}
SHARED |= {"steps": 512, "keep_checkpoints": 1, "quiet": True}
ON_POLICY = {"rollout_steps": 64}
OFF_POLICY = {"steps": 160, "learning_starts": 32, "minibatch": 16, "update_ratio": 0.5}
OFF_POLICY |= {"replay_size": 1000, "checkpoint_every": 100}
RUNS = {
    "ppo": ("Choices", ON_POLICY | {"eval_every": 128, "eval_episodes": 2, "max_copies": 2}),
    "ppo_stack": ("Forces", ON_POLICY | {"frame_stack": 3}),
    "ppo_memory": ("Masked", ON_POLICY | {"recurrent": True, "memory_size": 4}),
    "ppo_delay": ("Hybrid", ON_POLICY | {"action_delay": 1, "plan": "central", "workers": 1}),
    "impala_raw": ("Hybrid", ON_POLICY | {"algo": "impala", "normalize": False}),
    "impala_cnn": ("Camera", ON_POLICY | {"algo": "impala", "frame_stack": 2}),
    "sac": ("Forces", OFF_POLICY | {"algo": "sac"}),
    "sac_goals": ("Goals", OFF_POLICY | {"algo": "sac"}),
    "rainbow": ("Masked", OFF_POLICY | {"algo": "rainbow", "frame_stack": 2}),
}


def make_run(name, env, settings):
    run = outpace.train(f"release_envs:{env}", out=name, **SHARED | settings)
    expected = {"env": env, "steps": run.steps}
    for checkpoint in ("latest", "best"):
        policy = outpace.load(run, checkpoint=checkpoint)
        expected[checkpoint] = release_envs.answers(policy, release_envs.episodes(env))
    expected["evaluation"] = outpace.evaluate(run, episodes=2, record=f"records/{name}").rows
    Path(f"{name}.json").write_text(json.dumps(expected) + "\n")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copy(release_envs.__file__, ".")
        for name, (env, settings) in RUNS.items():
            make_run(name, env, settings)
        command = [sys.executable, "-m", "outpace", *release_envs.TUNE.split(), "--time", "30s"]
        subprocess.run(command, check=True)
        for path in Path().rglob("summary.json"):
            path.write_text(path.read_text().replace(os.getcwd(), "/elsewhere"))
        os.chdir(HERE)
        shutil.rmtree("stored", ignore_errors=True)
        shutil.copytree(scratch, "stored", ignore=shutil.ignore_patterns("*.py", "__pycache__"))


if __name__ == "__main__":
    main()

"""Everything that needs a GPU or many cores: `python -m benchmarks.gpu [ROW...]`.

Each row is meant to take under 10 minutes and is saved as it ends, so the command can be stopped
and repeated. It needs the `test` extra, and downloads nothing.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock
from xml.etree import ElementTree

from benchmarks.harness import ROOT, alternating, main, one_run, rate, rate_ratio, spread, trial
from benchmarks.trials import train
from benchmarks.workloads import WORKLOADS

_SECONDS, _ROUNDS = 4, 2
_REPLAYS = {"learning_starts": 256, "update_ratio": 0.25}
NETWORKS = {
    "ppo-mlp": ("cartpole", {"algo": "ppo"}),
    "ppo-wide-mlp": ("target", {"algo": "ppo", "hidden": [512, 512], "minibatch": 2048}),
    "ppo-memory": ("cartpole", {"algo": "ppo", "recurrent": True}),
    "ppo-small-cnn": ("arena", {"algo": "ppo", "cnn": "small"}),
    "ppo-large-cnn": ("arena", {"algo": "ppo", "cnn": "large"}),
    "impala-nature-cnn": ("arena", {"algo": "impala", "cnn": "nature"}),
    "sac-mlp": ("target", {"algo": "sac", "hidden": [256, 256], **_REPLAYS}),
    "sac-small-cnn": ("arena", {"algo": "sac", "cnn": "small", **_REPLAYS}),
    "rainbow-mlp": ("cartpole", {"algo": "rainbow", **_REPLAYS}),
}
_TESTS = {
    "learning": ("algorithms/test_gpu.py", "not every_network"),
    "networks": ("algorithms/test_gpu.py", "every_network"),
    "back-ends": ("algorithms", "cuda"),
}


def training(network: str, seed: int, device="auto", graphs=True, cores=None) -> dict:
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from outpace.planner import fast_paths

    workload, settings = NETWORKS[network]
    verified = fast_paths._with_verified_paths if graphs else lambda plan, *_: plan
    with mock.patch.object(fast_paths, "_with_verified_paths", verified):
        run, _ = train(
            WORKLOADS[workload].make, seed=seed, time=_SECONDS, device=device, **settings
        )
    shown = "kind", "workers", "device", "act_device", "cuda_graphs", "predicted_steps_per_second"
    return {"steps": run.steps, "seconds": run.seconds, **{key: run.plan[key] for key in shown}}


def devices(network: str) -> dict:
    """The CPU, the GPU with and without its fast paths, and the planner's own choice."""
    side = partial(trial, training, network=network)
    runs = alternating(
        _ROUNDS,
        cpu=partial(side, device="cpu"),
        gpu=partial(side, device="cuda"),
        plain=partial(side, device="cuda", graphs=False),
        chosen=side,
    )
    better = [max(pair, key=rate) for pair in zip(runs["cpu"], runs["gpu"], strict=True)]
    figures = {
        "GPU / CPU": rate_ratio(runs["gpu"], runs["cpu"]),
        "with CUDA graphs and bfloat16 / without": rate_ratio(runs["gpu"], runs["plain"]),
        "the planner's choice / the better": rate_ratio(runs["chosen"], better),
    }
    return {"figures": figures, "runs": runs}


def scaling(network: str) -> dict:
    side = partial(trial, training, network=network, device="cpu")
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    runs = alternating(_ROUNDS, **{str(count): partial(side, cores=count) for count in counts})
    figures = {
        f"{count} cores / 1": rate_ratio(runs[str(count)], runs["1"]) for count in counts[1:]
    }
    return {"figures": {"steps/s on 1": spread(map(rate, runs["1"])), **figures}, "runs": runs}


def tests(path: str, selection: str) -> dict:
    """A test that is skipped for want of a GPU does not count as passed."""
    with tempfile.TemporaryDirectory() as folder:
        report = f"{folder}/report.xml"
        options = "-q", "-n", "4", "-m", "", "-k", selection, f"--junit-xml={report}"
        subprocess.run([sys.executable, "-m", "pytest", f"tests/{path}", *options], cwd=ROOT)
        counts = ElementTree.parse(report).getroot()[0].attrib
    return one_run({key: int(counts[key]) for key in ("tests", "failures", "errors", "skipped")})


if __name__ == "__main__":
    rows = {f"tests-{name}": partial(tests, *where) for name, where in _TESTS.items()}
    rows |= {f"devices-{name}": partial(devices, name) for name in NETWORKS}
    on_cores = "ppo-mlp", "ppo-wide-mlp", "ppo-small-cnn", "sac-mlp"
    main(rows | {f"cores-{name}": partial(scaling, name) for name in on_cores}, "gpu", __doc__)

"""The defaults on public tasks, one run to a core: `python -m benchmarks.suite [TASK...]`.

Each run is saved as it ends, and a second command does only the runs that are missing.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from threading import Lock

from benchmarks import suite_zoo
from benchmarks.harness import source_of, trial
from benchmarks.suite_report import (
    DEFAULTS,
    RANDOM,
    RELEASE,
    RESULTS,
    ZOO,
    plot,
    read,
    returns_table,
    zoo_table,
)
from benchmarks.suite_tasks import TASKS, compile_kernels, random_play, train_and_evaluate


def run_missing(options: argparse.Namespace, side: str, source: Path | None) -> None:
    done = {(row["side"], row["task"], row["seed"]) for row in read(options.results)}
    wanted = [(RANDOM, task, 0) for task in options.tasks]
    for seed, task in product(range(options.seeds), options.tasks):
        wanted += [(side, task, seed), *[(ZOO, task, seed)] * (task in options.zoo_tasks)]
    missing = [each for each in wanted if each not in done]
    if missing:
        trial(compile_kernels, source)
    free_cores, writing = SimpleQueue(), Lock()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def run(side: str, task: str, seed: int) -> None:
        core = free_cores.get()
        try:
            if side == RANDOM:
                result = trial(random_play, task=task)
            elif side == ZOO:
                result = trial(suite_zoo.train_to_the_target, task=task, seed=seed, core=core)
            else:
                arguments = {"task": task, "seed": seed, "core": core, "settings": options.set}
                result = trial(train_and_evaluate, source, **arguments)
        finally:
            free_cores.put(core)
        with writing, options.results.open("a") as file:
            file.write(json.dumps({"side": side, "task": task, "seed": seed} | result) + "\n")

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        for job in [pool.submit(run, *each) for each in missing]:
            job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="; ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--commit", help="run this commit's Outpace in place of the checkout's")
    parser.add_argument("--set", action="append", default=[], help="for an ablation: KEY=VALUE")
    parser.add_argument("--zoo", action="store_true", help="also time SB3 with its zoo's settings")
    parser.add_argument("--plot", action="store_true", help="save a PNG beside the results")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where to save the runs")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"no task {'; '.join(sorted(unknown))}; choose from {'; '.join(TASKS)}")
    options.tasks = options.tasks or list(TASKS)
    options.zoo_tasks = [t for t in options.tasks if options.zoo and t in suite_zoo.SETTINGS]
    side = " ".join(filter(None, [options.commit, *options.set])) or DEFAULTS
    with tempfile.TemporaryDirectory() as folder:
        run_missing(options, side, options.commit and source_of(options.commit, Path(folder)))
    rows = read(options.results)
    print(returns_table(rows, side, options.tasks))
    if options.zoo_tasks:
        print(zoo_table(rows, side, options.zoo_tasks))
    if options.plot:
        plot(rows, [RELEASE, side], options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()

"""Workers beside ceilings, Gymnasium and SB3: `python -m benchmarks.workers [ROW...]`."""

from functools import partial

from benchmarks import worker_trials as trials
from benchmarks.harness import alternating, main, rate, rate_ratio, sb3_at_its_best, spread, trial


def compared(runs: dict, *pairs: tuple[str, str]) -> dict:
    figures = {f"{side} / {base}": rate_ratio(runs[side], runs[base]) for side, base in pairs}
    for side, results in runs.items():
        figures[f"{side} steps/s"] = spread(map(rate, results))
        for key in ("return", "short waits", "longest wait"):
            if all(run.get(key) is not None for run in results):
                figures[f"{side} {key}"] = spread(run[key] for run in results)
    return {"figures": figures, "runs": runs}


def straggler() -> dict:
    stepping = partial(trial, trials.vector, workload="straggler", instances=16, seconds=10)
    runs = alternating(
        3,
        central=partial(trial, trials.outpace_straggler, seconds=20, workers=None),
        ceiling=partial(trial, trials.ceiling, workload="straggler", seconds=20),
        two_workers=partial(trial, trials.outpace_straggler, seconds=20, workers=2),
        gymnasium=partial(stepping, side="gymnasium"),
        sb3=partial(stepping, side="sb3"),
    )
    return compared(runs, *((side, "ceiling") for side in runs if side != "ceiling"))


def camera() -> dict:
    """One round, since each side trains to the goal and the simulator's clock sets the pace."""
    runs = alternating(
        1,
        central=partial(trial, trials.outpace_camera, action_delay=0),
        ceiling=partial(trial, trials.ceiling, workload="camera", seconds=20),
        delayed=partial(trial, trials.outpace_camera, action_delay=1),
        sb3=partial(trial, trials.sb3_camera, threads=2),
    )
    return compared(runs, *((side, "ceiling") for side in runs if side != "ceiling"))


def rgbd() -> dict:
    stepping = partial(trial, trials.vector, workload="rgbd", instances=1, seconds=1)
    runs = alternating(
        10,
        view=partial(stepping, side="outpace", copy=False),
        array_copy=partial(trial, trials.array_copy, seconds=1),
        again=partial(trial, trials.array_copy, seconds=1),
        copied=partial(stepping, side="outpace"),
        sb3=partial(stepping, side="sb3"),
        gymnasium=partial(stepping, side="gymnasium"),
    )
    pairs = ("view", "array_copy"), ("copied", "sb3"), ("copied", "gymnasium")
    return compared(runs, *pairs, ("again", "array_copy"))


def cartpoles() -> dict:
    shared = {"workload": "cartpole", "instances": 64, "seconds": 1}
    runs = alternating(
        10,
        outpace=partial(trial, trials.vector, side="outpace", workers=2, **shared),
        bare=partial(trial, trials.bare_loop, **shared),
        again=partial(trial, trials.bare_loop, **shared),
        two_loops=partial(trial, trials.two_bare_loops, **shared),
        same_step=partial(
            trial, trials.vector, side="outpace", workers=2, autoreset_mode="SameStep", **shared
        ),
        gymnasium=partial(trial, trials.vector, side="gymnasium", **shared),
    )
    return compared(runs, *((side, "bare") for side in runs if side != "bare"))


def cheetah() -> dict:
    inline = partial(trial, trials.outpace_cheetah, plan="inline", cores=1)
    actors = partial(trial, trials.outpace_cheetah, plan="actors", cores=2)
    runs = alternating(10, actors=actors, inline=inline, again=inline)
    return compared(runs, ("actors", "inline"), ("again", "inline"))


def pong() -> dict:
    runs = alternating(
        7, outpace=partial(trial, trials.outpace_pong), sb3=sb3_at_its_best(trials.sb3_pong, 1024)
    )
    return compared(runs, ("outpace", "sb3"))


ROWS = {row.__name__: row for row in (straggler, camera, rgbd, cartpoles, cheetah, pong)}

if __name__ == "__main__":
    main(ROWS, "workers", __doc__)

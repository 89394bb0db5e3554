"""The figures in the README and in docs/benchmarks.md are those in benchmarks/results/."""

import functools
import json
import math
import re
from statistics import geometric_mean, median

import pytest

import manual
from benchmarks import busy, expensive, pixel_trials, pixels, suite_report, suite_zoo
from benchmarks.peers.tasks import TASKS as PEER_TASKS
from benchmarks.suite_tasks import TASKS

LIBRARIES = ("outpace", "sb3", "sbx", "sample_factory", "pufferlib", "rllib")
PLANNED = {"cheetah": "HalfCheetah-v5", "doom": "ViZDoom"}


@functools.cache
def stored(benchmark):
    return json.loads(manual.text(f"benchmarks/results/{benchmark}.json"))


def figure(benchmark, row, name, statistic="median"):
    return stored(benchmark)[row]["figures"][name][statistic]


def with_range(benchmark, row, name, style=",.0f", unit=""):
    """Formats a figure as the tables do: `1.21x (1.13-1.43)`. A single run has no range."""
    scale = 100 if unit == "%" else 1
    middle, least, most = (
        format(scale * figure(benchmark, row, name, statistic), style)
        for statistic in ("median", "least", "most")
    )
    runs = stored(benchmark)[row]["runs"]
    if isinstance(runs, dict) and all(len(side) == 1 for side in runs.values()):
        return middle + unit
    return f"{middle}{unit} ({least}\N{EN DASH}{most})"


def ratio(benchmark, row, name):
    return with_range(benchmark, row, name, ".2f", "x")


def section(page, heading):
    return manual.text(page).partition(f"# {heading}\n")[2].partition("\n#")[0]


def assert_tables_hold(page, heading, expected):
    """`expected` has a tuple for each row: words from its first cell, then its last cells."""
    tables = re.findall(r"^\|[-| ]+\|\n((?:\|.*\n)+)", section(page, heading), re.M)
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in "".join(tables).splitlines()
    ]
    for row, (label, *cells) in zip(rows, expected, strict=True):
        assert label in row[0]
        assert row[-len(cells) :] == cells, label


def headline_race(benchmark, row, peer, peer_name):
    runs = stored(benchmark)[row]["runs"]
    ours, theirs = (median(run["seconds"] for run in runs[side]) for side in ("outpace", peer))
    worst = max(runs["outpace"], key=lambda run: run["seconds"])
    worst_cell = f"{worst['seconds']:.1f} s"
    if not worst.get("reached", True):
        worst_cell = f"Not there in {worst['seconds']:.0f} s"
    return f"{ours:.1f} s", worst_cell, f"{peer_name}: {theirs:.1f} s"


def headline_share(workload):
    """`benchmarks.limits` trains with the defaults, which `benchmarks.workers` does not."""
    statistics = ("median", "least")
    return [f"{figure('limits', workload, 'share of the ceiling', s):.0%}" for s in statistics]


def test_the_readme_has_six_headline_figures_and_they_match_the_results():
    expected = [
        ("CartPole", *headline_race("peers", "cartpole", "sb3", "SB3, the best tuned peer")),
        ("Pendulum", *headline_race("returns", "sac-pendulum", "sb3", "SB3, tuned")),
        ("ViZDoom", *headline_race("peers", "doom-basic", "sample_factory", "Sample Factory")),
        ("food", *headline_race("peers", "arena", "sample_factory", "Sample Factory")),
        ("uneven", *headline_share("straggler"), "Their speed with no agent"),
        ("camera", *headline_share("camera"), "Its speed with no agent"),
    ]
    assert_tables_hold("README.md", "Speed", expected)


@pytest.mark.parametrize(
    ("row", "fastest"),
    [
        ("cartpole", ["outpace", "sb3"]),
        ("arena", ["outpace", "sample_factory"]),
        ("doom-basic", ["outpace", "sample_factory"]),
    ],
)
def test_the_readme_compares_with_the_best_peer_and_names_the_right_winner(row, fastest):
    libraries = stored("peers")[row]["runs"]
    ranking = sorted(libraries, key=lambda library: figure("peers", row, f"{library} seconds"))
    assert ranking[:2] == fastest


def ratio_to_best_peer(row, prefix):
    (best,) = (name for name in stored("peers")[row]["figures"] if name.startswith(prefix))
    return ratio("peers", row, best)


def peers_rows():
    for row in ("target-1", "target-16", "straggler", "camera", "rgbd"):
        figures = stored("peers")[row]["figures"]
        rates = [figures.get(f"{library} steps/s") for library in LIBRARIES]
        cells = [f"{rate['median']:,.0f}" if rate else "" for rate in rates]
        yield row.partition("-")[0], *cells, ratio_to_best_peer(row, "times the best")
    for row in ("cartpole", "bandit", "lander", "hopper", "cheetah"):
        sides, task = stored("peers")[row]["runs"], PEER_TASKS[row]
        ranked = {name: sorted(sides[name], key=lambda run: run["seconds"]) for name in sides}
        middle = {name: seconds_cell(runs[len(runs) // 2]) for name, runs in ranked.items()}
        yield (
            task.workload,
            str(task.seeds),
            middle["outpace"],
            seconds_cell(ranked["outpace"][-1]),
            *(middle.get(library, "") for library in LIBRARIES[1:]),
            ratio_to_best_peer(row, "times"),
        )


def seconds_cell(run):
    return f"{run['seconds']:.1f}" if run["reached"] else f">{run['seconds']:g}"


def limits_rows():
    for row in ("straggler", "camera", "cartpole", "target", "arena", "bandit", "rgbd"):
        env, reset, acting, learning = (
            figure("limits", row, f"time in {phase}")
            for phase in ("env", "reset", "inference", "learning")
        )
        yield (
            row,
            f"{figure('limits', row, 'training steps/s'):,.0f}",
            with_range("limits", row, "share of the ceiling", ".2g", "%").replace("1e+02", "100"),
            *(f"{share:.0%}" for share in (env + reset, acting, learning)),
        )


def busy_rows():
    for row in busy.CASES:
        shares = (
            with_range("busy", row, f"share, load {k}", ".0f", "%") for k in ("before", "after")
        )
        yield row, f"{figure('busy', row, 'steps/s alone'):,.0f}", *shares


def workers_rows():
    baselines = {
        "ceiling": "The ceiling",
        "array_copy": "One array copy",
        "gymnasium": "Gymnasium's async env",
        "bare": "A bare loop",
        "sb3": "SB3",
        "inline": "`inline`, one core",
    }
    for label, row, side, baseline in (
        ("`straggler`, `central`", "straggler", "central", "ceiling"),
        ("`straggler`, SB3", "straggler", "sb3", "ceiling"),
        ("`camera`", "camera", "central", "ceiling"),
        ("action_delay=1", "camera", "delayed", "ceiling"),
        ("`camera`, SB3", "camera", "sb3", "ceiling"),
        ("copy=False", "rgbd", "view", "array_copy"),
        ("`rgbd`", "rgbd", "copied", "gymnasium"),
        ("CartPoles, `outpace.vector`", "cartpoles", "outpace", "bare"),
        ("CartPoles, Gymnasium", "cartpoles", "gymnasium", "bare"),
        ("Pong", "pong", "outpace", "sb3"),
        ("HalfCheetah", "cheetah", "actors", "inline"),
    ):
        rate = f"{figure('workers', row, f'{side} steps/s'):,.0f}"
        yield label, rate, baselines[baseline], ratio("workers", row, f"{side} / {baseline}")


def planner_rows():
    for row, result in stored("planner").items():
        (kind,) = {run["plan"]["kind"] for run in result["runs"]["chosen"]}
        yield (
            PLANNED.get(row, row),
            f"`{kind}`",
            ratio("planner", row, "chosen / winner"),
            f"{figure('planner', row, 'predicted / measured'):.2f}",
            f"{figure('planner', row, 'measuring seconds'):.1f}",
        )


def learning_rows():
    for row in stored("learning"):
        returns = (with_range("learning", row, f"return at {n:,}") for n in (100_000, 300_000))
        yield row.partition("-")[2], *returns, f"{figure('learning', row, 'policy lag'):.1f}"


SUITE = suite_report.read(suite_report.RESULTS)


def suite_rows():
    for name, task in TASKS.items():
        (first,) = suite_report.runs_of(SUITE, suite_report.RELEASE, name)
        release = "refused" if "refused" in first else suite_report.shown(first["return"])
        cells = suite_report.return_cells(SUITE, suite_report.DEFAULTS, name)
        yield name, suite_report.shown(task.target), *cells, release


def zoo_rows():
    for name in suite_zoo.SETTINGS:
        *seconds, ratio = suite_report.times_sooner(SUITE, suite_report.DEFAULTS, name)
        cells = (f"{each:.1f}" if each < math.inf else "Never" for each in seconds)
        yield name, *cells, f"{ratio:.1f}x"


def ablation_rows():
    for side in sorted({row["side"] for row in SUITE if "=" in row["side"]}):
        failing, passing = [], []
        for name in TASKS:
            if suite_report.runs_of(SUITE, side, name):
                _, middle, worst, passes = suite_report.return_cells(SUITE, side, name)
                (passing if passes == "yes" else failing).append(f"{name} {middle} ({worst})")
        yield side, "; ".join(failing), "; ".join(passing)


def test_the_suites_overall_figures_match_the_results():
    text = manual.text("docs/benchmarks.md")
    for side in (suite_report.DEFAULTS, suite_report.RELEASE):
        mean = suite_report.interquartile_mean(SUITE, side, list(TASKS))
        assert (mean if side == suite_report.DEFAULTS else mean.split()[0]) in text
    ratios = [
        suite_report.times_sooner(SUITE, suite_report.DEFAULTS, name)[-1]
        for name in suite_zoo.SETTINGS
    ]
    assert f"{geometric_mean(ratios):.1f}x sooner" in text


def expensive_rows():
    for task, (env, _, target) in expensive.TASKS.items():
        rows = [row for row in stored("expensive") if row.rpartition("-")[0] == task]
        returns = [figure("expensive", row, "return") for row in rows]
        if returns:
            cells = target, len(returns), median(returns), min(returns)
            yield env, *(f"{cell:,.0f}" for cell in cells)


def race_rows():
    for task in expensive.PEER_TASKS:
        race = expensive.race(stored("expensive"), task)
        ours, theirs = race["seconds"], race["peer seconds"]
        finals = (figure("expensive", f"{peer}-{task}-0", "return") for peer in expensive.PEERS)
        cells = *finals, race["goal"], theirs, median(ours), max(ours)
        label = expensive.TASKS[task][0]
        shown = (f"{cell:,.0f}".replace("inf", "not reached") for cell in cells)
        sooner = theirs / median(ours)
        yield label, *shown, f"{sooner:.1f}x" if sooner else "none"


def auto_rows():
    for wait in expensive.WAITS_IN_MS:
        if (row := f"auto-{wait:g}ms") in stored("expensive"):
            seconds = (figure("expensive", row, f"{a} seconds") for a in ("ppo", "sac", "auto"))
            yield (
                f"{wait:g} ms",
                *(f"{each:.1f}" for each in seconds),
                ratio("expensive", row, "auto / the better"),
            )


def update_rows():
    for row in sorted(row for row in stored("expensive") if row.startswith("update")):
        rates = (figure("expensive", row, f"{side} steps/s") for side in ("outpace", "sbx"))
        yield (
            row.removeprefix("update-"),
            *(f"{rate:,.0f}" for rate in rates),
            ratio("expensive", row, "outpace / sbx"),
            with_range("expensive", row, "share of the matrix rate", ".0f", "%"),
        )


def pixels_rows():
    labels = {"catch": "catch", "doom-240x320": "ViZDoom", "camera": "camera"}
    for task, label in (labels | {"car-racing": "Car racing", "pong": "Pong"}).items():
        rows = [row for row in stored("pixels") if row.rpartition("-")[0] == task]
        assert all(run["reached"] for row in rows for run in stored("pixels")[row]["runs"])
        seconds, steps = ([figure("pixels", row, k) for row in rows] for k in ("seconds", "steps"))
        times = (f"{each:.1f}" for each in (median(seconds), max(seconds)))
        yield (
            label,
            f"{pixel_trials.TASKS[task][1]:g}",
            str(len(rows)),
            *times,
            f"{median(steps):,.0f}",
        )


def test_the_steps_to_learn_camera_match_the_results():
    now, release = (
        median(figure("pixels", f"{row}-{s}", "steps for 10 episodes") for s in range(pixels.SEEDS))
        for row in ("camera", "release-camera")
    )
    assert f"after {now:,} steps, against {release:,} for" in section(
        "docs/benchmarks.md", "Pixels"
    )


def pixel_race_rows():
    labels = {
        "arena": "arena",
        "doom-basic": "Basic",
        "doom-center": "Center",
        "hallway": "Hallway",
    }
    for row, label in labels.items():
        columns = ("outpace", "median"), ("outpace", "most"), ("sb3", "median")
        seconds = (
            f"{figure('peers', row, f'{side} seconds', statistic):.1f}"
            for side, statistic in (*columns, ("sample_factory", "median"))
        )
        task = PEER_TASKS[row]
        yield label, f"{task.goal:g}", str(task.seeds), *seconds, ratio_to_best_peer(row, "times")


def cnn_rows():
    for cnn in ("small", "large"):
        share = with_range("pixels", f"update-{cnn}", "share of the matrix rate", ".0f", "%")
        yield cnn, f"{figure('pixels', f'update-{cnn}', 'samples/s'):,.0f}", share


def returns_rows():
    for row, label in {
        "ppo-breakout": "PPO, MinAtar",
        "impala-cartpole": "IMPALA, CartPole",
        "impala-bandit": "IMPALA, `bandit`",
        "sac-cheetah": "SAC, HalfCheetah",
        "sb3-cheetah": "SB3's SAC",
        "rainbow-cartpole": "Rainbow, CartPole",
        "rainbow-acrobot": "Rainbow, Acrobot",
        "rainbow-breakout": "Rainbow, MinAtar",
    }.items():
        columns = ("return", "median"), ("return", "least"), ("evaluated", "median")
        yield label, *(f"{figure('returns', row, *column):,.0f}" for column in columns)


def adapters_rows():
    labels = "1 agent", "12 agents", "Animal-AI", "Habitat", "CARLA"
    rows = "unity", "unity-12", "animalai", "habitat", "carla"
    for label, row in zip(labels, rows, strict=True):
        bare = figure("adapters", row, "bare step, microseconds")
        yield label, f"{bare:.0f}", with_range("adapters", row, "added")


def watching_rows():
    def each(name, statistic="median"):
        return [figure("watching", w, name, statistic) for w in ("arena", "cartpole", "camera")]

    def cores(side):
        trials = (stored("watching")[w]["trials"] for w in ("arena", "cartpole", "camera"))
        return [median(t[side]["capture"] / t[side]["seconds"] for t in own) for own in trials]

    for label, values, style in (
        ("Frames/s", each("frames/s"), ".0f"),
        ("new", each("new frames", "least"), ".0%"),
        ("oldest", each("oldest frame, s", "most"), ".2f"),
        ("freeze", each("longest freeze, ms", "most"), ".0f"),
        ("Capture", cores("watched"), ".1%"),
        ("no viewer", cores("unwatched"), ".1%"),
        ("browser", each("steps/s with the browser, to without"), ".0%"),
    ):
        yield label, *(format(value, style) for value in values)


def profiler_rows():
    for row in stored("profiler"):
        if not row.endswith("-cost"):
            gains = (figure("profiler", row, f"{k} speed-up") for k in ("predicted", "measured"))
            yield row, *(f"{gain:.1f}x" for gain in gains)


def real_scripts_rows():
    for row in stored("real_scripts"):
        gains = (figure("real_scripts", row, f"{k} speed-up") for k in ("predicted", "measured"))
        assert figure("real_scripts", row, "ranked first", "least") == 1
        yield row, *(f"{gain:.2f}x" for gain in gains)


def cluster_rows():
    for row in ("ppo-mlp", "impala-mlp", "ppo-cnn", "impala-cnn"):
        rate = figure("cluster", row, "the learner's steps/s")
        rounded = float(f"{rate:.3g}"), float(f"{rate / 30:.2g}")
        yield row.upper().replace("-", ", "), *(f"{value:,.0f}" for value in rounded)


def tuning_rows():
    rates = "1e-4", "1e-2", "5e-5", "5e-3"
    rows = "cartpole-low", "cartpole-high", "pendulum-low", "pendulum-high"
    for rate, row in zip(rates, rows, strict=True):
        never = figure("tuning", row, "start, seeds that fell short") == 10
        before = "Never" if never else ratio("tuning", row, "start over defaults")
        yield rate, before, ratio("tuning", row, "tuned over defaults")


def over_seeds(benchmark, side, name, style=",.0f"):
    """For a benchmark with a row for each seed."""
    rows = (row for key, row in stored(benchmark).items() if key.rpartition("-")[0] == side)
    values = [row["runs"][0][name] for row in rows]
    middle, least, most = (format(f(values), style) for f in (median, min, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def imitation_rows():
    def pair(helped, alone, name, style=",.0f"):
        return [over_seeds("imitation", side, name, style) for side in (helped, alone)]

    hopper, sparse = ("hopper-expert", "hopper-alone"), ("sparse-demos", "sparse-alone")
    return [
        ("`camera`", over_seeds("imitation", "camera-expert", "return", ".1f"), ""),
        ("steps to pass", *pair(*hopper, "steps to pass the expert")),
        ("lowest", over_seeds("imitation", "hopper-expert", "lowest return on the way"), ""),
        ("steps to 2,410", *pair(*hopper, "steps")),
        ("steps to 0.95", *pair(*sparse, "steps")),
        ("return", *pair(*sparse, "return", ".2f")),
        ("SAC", *pair("pendulum-sac-privileged", "pendulum-sac-alone", "return")),
        ("PPO", *pair("pendulum-ppo-privileged", "pendulum-ppo-alone", "return")),
    ]


def games_rows():
    def role(env, policy):
        sides = (over_seeds("games", env, name, ".1f") for name in (policy, f"random {policy}"))
        return policy, *sides

    return [
        ("Tic-tac-toe", over_seeds("games", "tic-tac-toe", "games lost to any play"), ""),
        *(
            (rival, over_seeds("games", "connect-four", f"won against {rival}", ".1%"), "")
            for rival in ("random play", "MCTS")
        ),
        *(
            role(env, p)
            for env in ("simple_tag", "simple_adversary")
            for p in ("adversary", "agent")
        ),
        *(role("simple_speaker_listener", policy) for policy in ("speaker", "listener")),
        (
            "seconds",
            *(over_seeds("games", f"race-{s}", "seconds", ".1f") for s in ("outpace", "rllib")),
        ),
    ]


TABLES = {
    "Beside the peers": peers_rows,
    "Near the limits": limits_rows,
    "On a busy machine": busy_rows,
    "Workers": workers_rows,
    "The planner": planner_rows,
    "Learning under each plan": learning_rows,
    "The suite of public tasks": suite_rows,
    "Beside tuned settings": zoo_rows,
    "Ablations": ablation_rows,
    "Expensive steps": expensive_rows,
    "Beside SB3's SAC and CrossQ": race_rows,
    "Choosing the algorithm": auto_rows,
    "SAC's gradient step": update_rows,
    "Pixels": pixels_rows,
    "Pixels beside the peers": pixel_race_rows,
    "PPO's update with a CNN": cnn_rows,
    "Learning from an expert": imitation_rows,
    "Games and several policies": games_rows,
    "Other algorithms": returns_rows,
    "Adapters": adapters_rows,
    "Watching": watching_rows,
    "The profiler": profiler_rows,
    "Other people's scripts": real_scripts_rows,
    "On Ray": cluster_rows,
    "Searching": tuning_rows,
}


@pytest.mark.parametrize("heading", TABLES)
def test_the_tables_of_the_benchmarks_page_match_the_results(heading):
    assert_tables_hold("docs/benchmarks.md", heading, TABLES[heading]())

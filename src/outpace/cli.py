"""The `outpace` command. Option values stay text here, and `outpace.config` parses them.

Each command imports what it needs when it runs, so that `--help` does not wait for Numba.
"""

# ruff: noqa: E402

from time import perf_counter

_STARTED_AT = perf_counter()  # Before the imports, which count as start-up time.

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from outpace.utils import logs
from outpace.utils.console import DONE, FAILED, run_and_exit, status_of_training
from outpace_worker.std_streams import guard_streams

app = typer.Typer(
    help="Train reinforcement-learning agents as fast as your simulator and machine allow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(name: str, metavar: str, description: str) -> Any:
    return typer.Option(name, metavar=metavar, help=description, show_default=False)


Text = str | None
Texts = list[str] | None
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
Env = Annotated[
    Text,
    typer.Argument(
        metavar="ENV",
        help="An id, file.py:Name, module:Name, unity:PATH, animalai:, habitat:, carla:.",
    ),
]
EnvArg = Annotated[Texts, _option("--env-arg", "KEY=VALUE", "A keyword for the env. Repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Python = Annotated[Text, _option("--python", "PATH", "Run the env under this interpreter.")]
Algo = Annotated[Text, _option("--algo", "NAME", "The algorithm. `outpace settings` lists them.")]
Set = Annotated[Texts, _option("--set", "KEY=VALUE", "Any key of `outpace settings`. Repeatable.")]
StepTimeout = Annotated[
    Text, _option("--step-timeout", "T", "Treat a worker as hung if a step takes longer than T.")
]
Watch = Annotated[bool, typer.Option("--watch", help="Serve a live page while it trains.")]
Checkpoint = Annotated[
    str, _option("--checkpoint", "WHICH", "latest (the default), best, or a step.")
]
PolicyName = Annotated[Text, _option("--policy", "NAME", "Which one, if the run has several.")]
Sample = Annotated[
    bool | None,
    typer.Option(
        "--sample/--no-sample",
        help="Use sampled or greedy actions. By default, whichever the run found better.",
        show_default=False,
    ),
]


@dataclass
class _TrainingOptions:
    """The options that `train`, `doctor` and `tune` share."""

    env: Env = None
    algo: Algo = None
    steps: Annotated[Text, _option("--steps", "N", "Stop after N steps: 50000, 50k, 2M.")] = None
    time: Annotated[Text, _option("--time", "T", "Stop after this long: 90s, 10m, 2h.")] = None
    until_return: Annotated[
        Text, _option("--until-return", "R", "Stop when the last 100 episodes average R.")
    ] = None
    envs: Annotated[Text, _option("--envs", "N", "The number of env instances.")] = None
    plan: Annotated[Text, _option("--plan", "KIND", "auto, inline, central or actors.")] = None
    workers: Annotated[Text, _option("--workers", "N", "Processes that hold the envs.")] = None
    device: Annotated[Text, _option("--device", "NAME", "auto, cpu, cuda:N or mps.")] = None
    seed: Annotated[Text, _option("--seed", "S", "Random if not given.")] = None
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="The same seed gives the same weights.")
    ] = False
    env_arg: EnvArg = None
    pairs: Set = None
    config: Annotated[Text, _option("--config", "FILE", "Settings in YAML.")] = None
    python: Python = None
    step_timeout: StepTimeout = None
    ray: Annotated[
        Text, _option("--ray", "ADDRESS", "Collect on Ray: HOST:PORT, auto or local.")
    ] = None
    init_from: Annotated[
        Text, _option("--init-from", "RUN", "Start from a run's weights and normalisers.")
    ] = None
    expert: Annotated[
        Text, _option("--expert", "file.py:NAME", "Learn first from this function.")
    ] = None
    demos: Annotated[
        Texts, _option("--demos", "PATH", "Learn first from these recordings. Repeatable.")
    ] = None
    # Ignored unless a command declares its own, so that `doctor` or `tune` can replace `train`.
    out: Annotated[Text, typer.Option("--out", hidden=True)] = None
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False
    seeds: Annotated[Text, typer.Option("--seeds", hidden=True)] = None
    watch: Annotated[bool, typer.Option("--watch", hidden=True)] = False


def _with_training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `_TrainingOptions` to the signature that Typer reads. The command gets them as `**`."""
    shared = inspect.signature(_TrainingOptions).parameters
    own = inspect.signature(command).parameters
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in {**shared, **own}.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _merge_arguments(shared: dict[str, Any], **own: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
    """Arrange the `_TrainingOptions` and a command's `own` as `merge_settings` takes them."""
    ignored = "out", "resume", "seeds", "watch"
    options = {key: value for key, value in shared.items() if key not in ignored} | own
    config, pairs, env_arg = options.pop("config"), options.pop("pairs"), options.pop("env_arg")
    options["deterministic"] = options["deterministic"] or None  # Leave a config file's value.
    return config, pairs, env_arg, options


def _train(ray: str | None, **command: Any) -> None:
    """Run the trainer, under a supervisor unless the envs are in actors that Ray restarts."""
    command["began"] = _STARTED_AT
    if ray in (None, "none"):
        from outpace.training.parent_process import supervise

        supervise(command)
    else:
        from outpace.training.trainer_process import run

        run(command, {})


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"outpace {version('outpace')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    del sys.argv[1:]  # An env that parses sys.argv must not see Outpace's options.


@app.command()
@_with_training_options
def train(
    out: Annotated[Text, _option("--out", "DIR", "The run's folder. Default: in runs/.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Start, continue, or exit if done: for requeued jobs.")
    ] = False,
    seeds: Annotated[Text, _option("--seeds", "N", "Train N runs, in DIR/seed-0 and on.")] = None,
    watch: Watch = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Train a policy on ENV."""
    arguments = _merge_arguments(options, seeds=seeds)
    _train(options["ray"], settings=arguments, out=out, resume=resume, watch=watch, json=json)


@app.command(short_help="Say what limits training on ENV, and find its bugs.")
@_with_training_options
def doctor(
    html: Annotated[Text, _option("--html", "FILE", "Also write a page with charts.")] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Say how fast training on ENV would be, what limits it, and what to change."""

    def work() -> Any:
        from outpace.tools.doctor.run import run_doctor
        from outpace.training.user_settings import merge_settings

        with logs.showing():
            return run_doctor(merge_settings(*_merge_arguments(options)), html)

    run_and_exit(work, json, lambda report: FAILED if report.plan is None else DONE)


@app.command(short_help="Search for the settings that train ENV soonest.")
@_with_training_options
def tune(
    time: Annotated[Text, _option("--time", "T", "For the whole search: 10m, 2h.")] = None,
    until_return: Annotated[
        Text, _option("--until-return", "R", "Find what reaches R soonest.")
    ] = None,
    space: Annotated[
        Texts, _option("--space", "KEY=VALUES", "LOW..HIGH, [A,B,C] or one value. Repeatable.")
    ] = None,
    only: Annotated[bool, typer.Option("--only", help="Search only what --space names.")] = False,
    trial_time: Annotated[
        Text, _option("--trial-time", "T", "The longest that one trial trains.")
    ] = None,
    jobs: Annotated[Text, _option("--jobs", "N", "Parallel trials. Default: by the cores.")] = None,
    out: Annotated[Text, _option("--out", "DIR", "The study's folder, new or existing.")] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Search for the settings that train best on ENV in the least wall-clock time."""

    def work() -> Any:
        from outpace.tools.tune import command
        from outpace.training.user_settings import merge_settings

        if options["watch"]:
            print("To watch trials, run `outpace watch` on the study's folder.", file=sys.stderr)
        with logs.showing():
            arguments = _merge_arguments(options, time=time, until_return=until_return)
            # This --time limits the search and not a run, so the config file's limits still apply.
            user_settings = merge_settings(*arguments, keep_file_limits=True)
            search = command.Options(space, only, trial_time, jobs)
            return command.tune(user_settings, out, search, _STARTED_AT)

    run_and_exit(work, json, status_of_training)


@app.command(
    short_help="Say why your own training script is slow.",
    context_settings={"allow_interspersed_args": False},
)
def profile(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="As in: -- python train.py --lr 1")
    ],
    duration: Annotated[
        Text, _option("--duration", "T", "End the script this long after its first step.")
    ] = None,
    html: Annotated[Text, _option("--html", "FILE", "Also write a page with a timeline.")] = None,
    json: Annotated[Text, _option("--json", "FILE", "Also write the report as data.")] = None,
    trace: Annotated[Text, _option("--trace", "FILE", "Also write a trace for Perfetto.")] = None,
) -> None:
    """Run a training script unchanged, and say where its time goes and what to change."""

    def work() -> Any:
        from outpace.tools.profile.command import profile

        return profile(command, duration, html=html, json=json, trace=trace)

    # Standard output and the exit status are the script's.
    run_and_exit(
        work, as_json=False, status_of=lambda report: report.exit_status, output=sys.stderr
    )


@app.command()
def resume(
    run: RunPath,
    steps: Annotated[Text, _option("--steps", "N", "The run's new total of steps.")] = None,
    time: Annotated[Text, _option("--time", "T", "How long to train in this session.")] = None,
    ray: Annotated[Text, _option("--ray", "ADDRESS", "Another cluster, or none.")] = None,
    pairs: Annotated[Texts, _option("--set", "KEY=VALUE", "Change a setting. Repeatable.")] = None,
    watch: Watch = False,
    json: Json = False,
) -> None:
    """Continue a run from its latest checkpoint."""
    options = {"steps": steps, "time": time, "ray": ray}
    _train(ray, settings=(None, pairs, None, options), run=run, watch=watch, json=json)


@app.command("eval")
def evaluate(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's folder. With --expert, it may be ENV.")
    ],
    env: Env = None,
    expert: Annotated[
        Text, _option("--expert", "file.py:NAME", "Play this function instead, or `random`.")
    ] = None,
    opponent: Annotated[
        Text, _option("--opponent", "WHO", "The other side: random, a run or file.py:NAME.")
    ] = None,
    policy: PolicyName = None,
    env_arg: EnvArg = None,
    python: Python = None,
    checkpoint: Checkpoint = "latest",
    episodes: Annotated[Text, _option("--episodes", "N", "10 if not given.")] = None,
    seed: Annotated[Text, _option("--seed", "S", "0 if not given.")] = None,
    max_steps: Annotated[
        Text, _option("--max-steps", "N", "Cut an episode here; 30,000 if not given.")
    ] = None,
    sample: Sample = None,
    video: Annotated[Text, _option("--video", "FILE", "Both views, as .mp4 or .gif.")] = None,
    record: Annotated[Text, _option("--record", "DIR", "Save each episode as an NPZ file.")] = None,
    json: Json = False,
) -> None:
    """Play episodes with a run's policy, on its own env or on ENV."""
    options = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "python": python}
    options |= {"video": video, "record": record, "expert": expert}
    options |= {"opponent": opponent, "policy": policy}

    def work() -> Any:
        from outpace.evaluation import api

        keywords = {key: value for key, value in options.items() if value is not None}
        return api.evaluate(
            run, env, env_arg=env_arg, checkpoint=checkpoint, sample=sample, **keywords
        )

    run_and_exit(work, json)


@app.command()
def watch(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs' folders.")],
    port: Annotated[Text, _option("--port", "P", "8765, or another if that is busy.")] = None,
    host: Annotated[
        str, _option("--host", "ADDRESS", "Listen beyond loopback, behind a token.")
    ] = "127.0.0.1",
) -> None:
    """Serve a page that shows runs live, or after they have ended."""

    def work() -> Any:
        from outpace.viewer import server

        server.watch(runs, host, port)

    run_and_exit(work, as_json=False)


@app.command(short_help="Compare runs, or groups of seeds, in a table and a plot.")
def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Runs, or folders that --seeds made.")
    ],
    plot: Annotated[Text, _option("--plot", "FILE", "The curves, as .pdf, .svg or .png.")] = None,
    json: Json = False,
) -> None:
    """Compare the final returns of runs. Seeds give a median, and an interval for it."""

    def work() -> Any:
        from outpace.tools.compare import command

        with logs.showing():
            return command.compare(*runs, plot=plot)

    run_and_exit(work, json)


@app.command(short_help="Write a run's policy as an ONNX file.")
def export(
    run: RunPath,
    out: Annotated[str, _option("--out", "FILE", "Where to write it, ending in .onnx.")],
    format: Annotated[str, _option("--format", "NAME", "onnx (the default) or unity.")] = "onnx",
    policy: PolicyName = None,
    checkpoint: Checkpoint = "latest",
    sample: Sample = None,
    json: Json = False,
) -> None:
    """Write a run's policy as an ONNX file, with all its preprocessing inside."""

    def work() -> Any:
        from outpace.tools.export import onnx_file

        return onnx_file.export(
            run, out, policy=policy, format=format, checkpoint=checkpoint, sample=sample
        )

    run_and_exit(work, json)


@app.command()
def check(
    env: Annotated[str, typer.Argument(metavar="ENV", help="As for train.")],
    env_arg: EnvArg = None,
    pairs: Set = None,
    python: Python = None,
    step_timeout: StepTimeout = None,
    json: Json = False,
) -> None:
    """Run the conformance checks on ENV. Exit with 1 if one fails."""

    def work() -> Any:
        from outpace.tools import check as conformance
        from outpace.training.user_settings import merge_settings

        options = {"env": env, "python": python, "step_timeout": step_timeout}
        with logs.showing():
            return conformance.check(merge_settings(None, pairs, env_arg, options))

    run_and_exit(work, json, lambda checked: FAILED if checked.has_failed else DONE)


@app.command()
def settings(algo: Algo = None, json: Json = False) -> None:
    """List every setting, with its default and its meaning."""

    def work() -> Any:
        from outpace.config.listing import Listing
        from outpace.config.schema import Settings

        return Listing(algo or Settings().algo)

    run_and_exit(work, json)


def main() -> None:
    guard_streams()
    app(prog_name="outpace")

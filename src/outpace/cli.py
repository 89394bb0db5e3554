"""The `outpace` command. Values stay text here: `config` parses them, as it does a file's.

Each command imports what it needs as it runs, so that `--help` does not wait for Numba.
"""

# ruff: noqa: E402

from time import perf_counter

_LAUNCHED = perf_counter()  # Before the imports, which are part of the wait.

import sys
from typing import Annotated, Any

import typer

from outpace.utils import logs
from outpace.utils.console import DONE, FAILED, conclude, status_of_training
from outpace_worker.std_streams import guard_streams

app = typer.Typer(
    help="Train reinforcement-learning agents as fast as your simulator and machine allow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(name: str, value: str, meaning: str) -> Any:
    return typer.Option(name, metavar=value, help=meaning, show_default=False)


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
Algo = Annotated[Text, _option("--algo", "NAME", "ppo, impala, sac or rainbow.")]
Steps = Annotated[Text, _option("--steps", "N", "Stop after N steps: 50000, 50k, 2M.")]
Time = Annotated[Text, _option("--time", "T", "Stop after this long: 90s, 10m, 2h.")]
UntilReturn = Annotated[
    Text, _option("--until-return", "R", "Stop when the last 100 episodes average R.")
]
Envs = Annotated[Text, _option("--envs", "N", "Copies of the env.")]
Plan = Annotated[Text, _option("--plan", "KIND", "auto, inline, central or actors.")]
Workers = Annotated[Text, _option("--workers", "N", "Processes that hold the envs.")]
Device = Annotated[Text, _option("--device", "NAME", "auto, cpu, cuda:N or mps.")]
Seed = Annotated[Text, _option("--seed", "S", "Random if not given.")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="The same seed gives the same weights.")
]
Pairs = Annotated[
    Texts, _option("--set", "KEY=VALUE", "Any key of `outpace settings`. Repeatable.")
]
Config = Annotated[Text, _option("--config", "FILE", "Settings in YAML.")]
StepTimeout = Annotated[
    Text, _option("--step-timeout", "T", "Take a worker for hung if a step takes longer than T.")
]
Ray = Annotated[Text, _option("--ray", "ADDRESS", "Collect on Ray: HOST:PORT, auto or local.")]
InitFrom = Annotated[
    Text, _option("--init-from", "RUN", "Start from a run's weights and normalisers.")
]
Watch = Annotated[bool, typer.Option("--watch", help="Serve a live page while it trains.")]
Checkpoint = Annotated[
    str, _option("--checkpoint", "WHICH", "latest (the default), best, or a step.")
]
Sample = Annotated[
    bool | None,
    typer.Option(
        "--sample/--no-sample",
        help="Sample actions, or take the likeliest. By default, as the run found best.",
        show_default=False,
    ),
]
_SETTINGS = (
    *("env", "algo", "steps", "time", "until_return", "envs", "plan", "workers", "device"),
    *("seed", "python", "step_timeout", "ray", "init_from"),
)


def _settings(context: typer.Context) -> tuple[Any, Any, Any, dict[str, Any]]:
    """The settings among a command's options, which `train`, `doctor` and `tune` share."""
    values = context.params
    options = {key: values[key] for key in _SETTINGS}
    options["deterministic"] = "true" if values["deterministic"] else None
    return values["config"], values["pairs"], values["env_arg"], options


def _given(context: typer.Context) -> dict[str, Any]:
    from outpace.training.settings import merge_settings

    # The --time of `tune` is not a limit of a run.
    return merge_settings(*_settings(context), merges_limits=context.command.name == "tune")


def _train(context: typer.Context, **command: Any) -> None:
    command |= {"began": _LAUNCHED, **{key: context.params[key] for key in ("watch", "json")}}
    if context.params["ray"] in (None, "none"):
        from outpace.training.supervisor import supervise

        supervise(command)
    else:  # The envs are in Ray's actors, which Ray restarts.
        from outpace.training.trainer_process import run

        run(command, {})


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"outpace {version('outpace')}")
        raise typer.Exit


@app.callback()
def _options_of_outpace(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    del sys.argv[1:]  # Typer has its copy. An env that parses it must not find our options.


@app.command()
def train(
    context: typer.Context,
    env: Env = None,
    algo: Algo = None,
    steps: Steps = None,
    time: Time = None,
    until_return: UntilReturn = None,
    envs: Envs = None,
    plan: Plan = None,
    workers: Workers = None,
    device: Device = None,
    seed: Seed = None,
    deterministic: Deterministic = False,
    env_arg: EnvArg = None,
    pairs: Pairs = None,
    config: Config = None,
    python: Python = None,
    step_timeout: StepTimeout = None,
    ray: Ray = None,
    init_from: InitFrom = None,
    out: Annotated[Text, _option("--out", "DIR", "The run's folder; else under runs/.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Start, go on, or exit if done: for requeued jobs.")
    ] = False,
    watch: Watch = False,
    json: Json = False,
) -> None:
    """Train a policy on ENV."""
    _train(context, settings=_settings(context), out=out, resume=resume)


@app.command(short_help="Say what limits training on ENV, and find its bugs.")
def doctor(
    context: typer.Context,
    env: Env = None,
    algo: Algo = None,
    steps: Steps = None,
    time: Time = None,
    until_return: UntilReturn = None,
    envs: Envs = None,
    plan: Plan = None,
    workers: Workers = None,
    device: Device = None,
    seed: Seed = None,
    deterministic: Deterministic = False,
    env_arg: EnvArg = None,
    pairs: Pairs = None,
    config: Config = None,
    python: Python = None,
    step_timeout: StepTimeout = None,
    ray: Ray = None,
    init_from: InitFrom = None,
    html: Annotated[Text, _option("--html", "FILE", "Also write a page with charts.")] = None,
    # So that `train` can be swapped for `doctor` in any command.
    out: Annotated[Text, typer.Option("--out", hidden=True)] = None,
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False,
    watch: Annotated[bool, typer.Option("--watch", hidden=True)] = False,
    json: Json = False,
) -> None:
    """Say how fast training on ENV would be, what limits it, and what to change."""

    def work() -> Any:
        from outpace.tools.doctor.run import examine

        with logs.showing():
            return examine(_given(context), html)

    conclude(work, json, lambda report: FAILED if report.plan is None else DONE)


@app.command(short_help="Search for the settings that train ENV soonest.")
def tune(
    context: typer.Context,
    env: Env = None,
    algo: Algo = None,
    steps: Steps = None,
    time: Annotated[Text, _option("--time", "T", "For the whole search: 10m, 2h.")] = None,
    until_return: Annotated[
        Text, _option("--until-return", "R", "Find what reaches R soonest.")
    ] = None,
    envs: Envs = None,
    plan: Plan = None,
    workers: Workers = None,
    device: Device = None,
    seed: Seed = None,
    deterministic: Deterministic = False,
    env_arg: EnvArg = None,
    pairs: Pairs = None,
    config: Config = None,
    python: Python = None,
    step_timeout: StepTimeout = None,
    ray: Ray = None,
    init_from: InitFrom = None,
    space: Annotated[
        Texts, _option("--space", "KEY=VALUES", "LOW..HIGH, [A,B,C] or one value. Repeatable.")
    ] = None,
    only: Annotated[bool, typer.Option("--only", help="Search only what --space names.")] = False,
    trial_time: Annotated[
        Text, _option("--trial-time", "T", "The longest that one trial trains.")
    ] = None,
    jobs: Annotated[Text, _option("--jobs", "N", "Trials at a time; else as cores allow.")] = None,
    out: Annotated[Text, _option("--out", "DIR", "The study's folder. One there goes on.")] = None,
    # So that `train` can be swapped for `tune` in any command.
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False,
    watch: Annotated[bool, typer.Option("--watch", hidden=True)] = False,
    json: Json = False,
) -> None:
    """Search for the settings that train best on ENV for the wall-clock time."""

    def work() -> Any:
        from outpace.tools.tune import command

        if watch:
            print("To watch trials, run `outpace watch` on the study's folder.", file=sys.stderr)
        with logs.showing():
            options = command.Options(space, only, trial_time, jobs)
            return command.tune(_given(context), out, options, _LAUNCHED)

    conclude(work, json, status_of_training)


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
    conclude(work, as_json=False, status_of=lambda report: report.exit_status, output=sys.stderr)


@app.command()
def resume(
    context: typer.Context,
    run: RunPath,
    steps: Annotated[Text, _option("--steps", "N", "The run's new total of steps.")] = None,
    time: Annotated[Text, _option("--time", "T", "How long to train in this session.")] = None,
    ray: Annotated[Text, _option("--ray", "ADDRESS", "Another cluster, or none.")] = None,
    watch: Watch = False,
    json: Json = False,
) -> None:
    """Go on from a run's last whole checkpoint."""
    options = {"steps": steps, "time": time, "ray": ray}
    _train(context, settings=(None, None, None, options), run=run)


@app.command("eval")
def evaluate(
    run: RunPath,
    env: Env = None,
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
    record: Annotated[Text, _option("--record", "DIR", "Every step, an NPZ an episode.")] = None,
    json: Json = False,
) -> None:
    """Play episodes with a run's policy, on its own env or on ENV."""
    options = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "python": python}
    options |= {"video": video, "record": record}

    def work() -> Any:
        from outpace.evaluation import api

        given = {key: value for key, value in options.items() if value is not None}
        return api.evaluate(
            run, env, env_arg=env_arg, checkpoint=checkpoint, sample=sample, **given
        )

    conclude(work, json)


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

    conclude(work, as_json=False)


@app.command(short_help="Write a run's policy as an ONNX file.")
def export(
    run: RunPath,
    out: Annotated[str, _option("--out", "FILE", "Where to write it, ending in .onnx.")],
    format: Annotated[str, _option("--format", "NAME", "onnx (the default) or unity.")] = "onnx",
    checkpoint: Checkpoint = "latest",
    sample: Sample = None,
    json: Json = False,
) -> None:
    """Write a run's policy as an ONNX file, with all its preprocessing inside."""

    def work() -> Any:
        from outpace.tools.export import onnx_file

        return onnx_file.export(run, out, format=format, checkpoint=checkpoint, sample=sample)

    conclude(work, json)


@app.command()
def check(
    env: Annotated[str, typer.Argument(metavar="ENV", help="As for train.")],
    env_arg: EnvArg = None,
    pairs: Pairs = None,
    python: Python = None,
    step_timeout: StepTimeout = None,
    json: Json = False,
) -> None:
    """Put ENV through the conformance suite. It exits with 1 if a check fails."""

    def work() -> Any:
        from outpace.tools import check as conformance
        from outpace.training.settings import merge_settings

        options = {"env": env, "python": python, "step_timeout": step_timeout}
        with logs.showing():
            return conformance.check(merge_settings(None, pairs, env_arg, options))

    conclude(work, json, lambda checked: FAILED if checked.has_failed else DONE)


@app.command()
def settings(algo: Algo = None, json: Json = False) -> None:
    """List every setting, with its default and its meaning."""

    def work() -> Any:
        from outpace.config.listing import Listing
        from outpace.config.schema import Settings

        return Listing(algo or Settings().algo)

    conclude(work, json)


def main() -> None:
    guard_streams()
    app(prog_name="outpace")

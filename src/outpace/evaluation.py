"""Play whole episodes with a trained policy, taking its likeliest actions."""

from __future__ import annotations

import json
import logging
import os
import statistics
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from outpace import display, hosting
from outpace.agent import Agent, greedy_policy, load
from outpace.collect import Collector, rows_needed
from outpace.config import files, stored, values
from outpace.config.schema import parse
from outpace.plan import allowed_kinds
from outpace.pool import InlinePool, Pool
from outpace.run.folder import RunFolder
from outpace.workers.pool import WorkerPool
from outpace_worker.errors import UsageError, printable
from outpace_worker.launch import Launcher, Preprocessing
from outpace_worker.vector import is_vector

EPISODES = 10
MAX_STEPS = 30_000  # Just above the longest common time limit, Atari's 27,000.

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class Evaluation:
    """Each of `rows` is an episode: its `return`, `length`, `capped` and `info` numbers."""

    mean_return: float
    std_return: float
    episodes: int
    rows: list[dict[str, Any]]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __str__(self) -> str:
        length = statistics.fmean(row["length"] for row in self.rows)
        lines = [
            f"Return {self.mean_return:,.5g} (standard deviation {self.std_return:,.3g}) "
            f"over {self.episodes} episodes of {length:,.0f} steps on average."
        ]
        for key in dict.fromkeys(key for row in self.rows for key in row["info"]):
            mean = statistics.fmean(row["info"][key] for row in self.rows if key in row["info"])
            lines.append(f"  {printable(key)}: {mean:.4g}")
        return "\n".join(lines)


def evaluate(
    policy: Agent | str | os.PathLike[str],
    env: Any = None,
    *,
    env_arg: Mapping[str, Any] | Iterable[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    checkpoint: str | int = "latest",
    episodes: int | str = EPISODES,
    seed: int | str = 0,
    max_steps: int | str = MAX_STEPS,
) -> Evaluation:
    """Evaluate a loaded policy or a run, on its own env or on `env`.

    An episode that has not ended after `max_steps` is cut there, and marked as capped. The
    run's own env is played under the run's interpreter, unless `python` names another.
    """
    episodes, max_steps = _count("episodes", episodes, 1), _count("max_steps", max_steps, 1)
    seed = _count("seed", seed, 0)
    with display.showing():
        if not isinstance(policy, Agent):
            # Evaluating runs the env that the config names, so its encoder is trusted as well.
            encoder = RunFolder(policy).settings().get("encoder")
            stored.require_code({"encoder": encoder}, ("encoder",))
            policy = load(policy, checkpoint=checkpoint, encoder=encoder)
        elif checkpoint != "latest":
            raise UsageError("This policy is loaded already. Give checkpoint to outpace.load.")
        settings: dict[str, Any] = {"max_episode_steps": None, **policy._settings}
        args = files.pairs(env_arg, "--env-arg")
        python = parse({"python": python})["python"]
        if env is None:
            python = python or settings.get("python")
            env, args = settings.get("env"), settings.get("env_args", {}) | args
            stored.require_code({"env": env, "env_args": args}, ("env",))
        elif is_vector(env) and settings["max_episode_steps"]:  # It may not reset copies singly.
            max_steps = min(max_steps, settings["max_episode_steps"])
            settings["max_episode_steps"] = None
        given = Preprocessing.among(settings) | {"env": env, "env_args": args, "seed": seed}
        given |= {
            "envs": 1,
            "python": python,
            "step_timeout": python and settings.get("step_timeout"),
        }
        kind = allowed_kinds(given | {"action_delay": 0})[0]
        with closing(hosting.open_host(given, kind)) as host:
            rows = _play(_collector(policy, host), episodes, seed, max_steps)
        if capped := sum(row["capped"] for row in rows):
            log.warning(
                "%d of the episodes were cut at %d steps. --max-steps changes that.",
                capped,
                max_steps,
            )
    returns = [row["return"] for row in rows]
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), len(rows), rows)


def _collector(agent: Agent, host: hosting.Host) -> Collector:
    spec, snapshot = host.spec, agent._snapshot
    if problem := agent._network.spec.mismatch(spec):
        raise UsageError(f"The policy does not fit this env: {problem}. Use one with its spaces.")
    streams = host.fixed_count or 1
    snapshot = replace(snapshot, normalizer=replace(snapshot.normalizer, spec=spec))
    policy = greedy_policy(replace(agent._network, spec=spec), snapshot, streams)
    pool: Pool
    if isinstance(host, Launcher):
        pool = InlinePool(host.start(streams, try_native=False))
    else:
        host.hire([range(streams)])
        pool = WorkerPool(host, lock_step=True)
    return Collector(pool, policy, rows_needed(1, streams, spec.frame_stack, endings=1))


def _play(collector: Collector, episodes: int, seed: int, max_steps: int) -> list[dict[str, Any]]:
    lengths, returns = collector.under_way()
    # A fixed share for each stream: the first episodes to end would be the shortest ones.
    owed = np.array([len(share) for share in np.array_split(range(episodes), len(lengths))])
    rows: list[dict[str, Any]] = []

    def count(
        stream: int, reward: float, length: int, info: dict[str, float], capped: bool
    ) -> None:
        if owed[stream]:
            owed[stream] -= 1
            rows.append({"return": reward, "length": length, "capped": capped, "info": info})

    collector.reset(seed)
    while len(rows) < episodes:
        collector.collect(1)
        for episode in collector.take_episodes():
            count(*episode, capped=False)
        if lengths.max() >= max_steps:
            overdue = np.flatnonzero((lengths >= max_steps) & (owed > 0)).tolist()
            for stream in overdue:
                count(stream, float(returns[stream]), int(lengths[stream]), {}, capped=True)
            if overdue and len(rows) < episodes:
                collector.reset(seed + len(rows))
    return rows


def _count(name: str, value: Any, least: int) -> int:
    try:
        return int(values.count(least)(value))
    except values.Wanted as wanted:
        raise UsageError(f"{name} must be {wanted}, not {value!r}.") from None

"""Build a session's learner: a new one, or one that goes on from a checkpoint."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from outpace.algorithms import factory
from outpace.algorithms.base import Learner
from outpace.config.algorithms import ON_POLICY
from outpace.config.plan import Plan
from outpace.config.schema import Config, applies, parse
from outpace.data.replay import Replay
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.planner.memory import replay_capacity
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.utils.machine import Cores, free_memory
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

log = logging.getLogger("outpace")


def build_learner(
    config: Config,
    network: NetworkSpec,
    plan: Plan,
    folder: RunFolder,
    start: Checkpoint | None,
    steps_left: float,
    will_lag: bool,
    stack: ExitStack,
) -> tuple[Learner, Replay | None, Cores]:
    cores = stack.enter_context(factory.tuned_libraries(plan, config.deterministic))
    backend = stack.enter_context(closing(factory.make_backend(config, network, plan, cores)))
    factory.warm_up_backend(config, network, backend, will_lag)
    replay = _replay(folder, config, network, steps_left) if network.is_off_policy else None
    learner = factory.make_learner(config, network, backend, cores, replay)
    if start is not None:
        learner.restore(_fitted(start, config, network.spec), start.optimizer)
    return learner, replay, cores


def inherit(given: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint to start from, and the settings with the network's shape filled in."""
    parent = RunFolder(given["init_from"])
    encoder = parent.settings().get("encoder")
    start = parent.checkpoints.pick("latest")
    normalizer = start.snapshot.normalizer.for_a_new_task(
        start.model_config["algo"] not in ON_POLICY
    )
    start = replace(start, snapshot=replace(start.snapshot, normalizer=normalizer), optimizer=None)
    model_config = parse(start.model_config)
    model_config = {
        k: v for k, v in model_config.items() if applies(k, given.get("algo", model_config["algo"]))
    }
    return start, model_config | {"encoder": encoder} | given


def _replay(folder: RunFolder, config: Config, network: NetworkSpec, steps_left: float) -> Replay:
    room = free_memory(), folder.room_for_replay()
    capacity = replay_capacity(config, network, *room, Replay.stored_rows(folder.replay))
    replay = Replay(network.spec, capacity)
    replay.load(folder.replay)
    if replay.steps + steps_left < config.learning_starts:
        log.warning(
            "Nothing will be learnt: the steps end before learning_starts=%d. Raise --steps.",
            config.learning_starts,
        )
    return replay


def _fitted(start: Checkpoint, config: Config, spec: Spec) -> Snapshot:
    """The checkpoint's snapshot for this env, if it fits."""
    saved, snapshot = parse(start.model_config), start.snapshot
    problem = snapshot.normalizer.spec.mismatch(spec)
    for key in ("hidden", "normalize", "recurrent", "memory_size"):
        if key in saved and saved[key] != getattr(config, key):
            problem = f"the policy has {key}={start.model_config[key]}, not {getattr(config, key)}"
    if saved["algo"] != config.algo and not {saved["algo"], config.algo} <= set(ON_POLICY):
        problem = f"the policy has algo={saved['algo']}, not {config.algo}"
    if (saved["encoder"] is None) != (config.encoder is None):
        problem = "only one of the two has an encoder of its own"
    if problem:
        raise UsageError(
            f"The saved policy does not fit this run: {problem}. "
            "Make them agree, or train a new policy."
        )
    return replace(snapshot, normalizer=replace(snapshot.normalizer, spec=spec))

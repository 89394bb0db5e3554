"""Build a session's learner: a new one, or one that continues from a checkpoint."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from outpace.algorithms import factory
from outpace.algorithms.base import Learner
from outpace.config import algorithms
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
) -> tuple[Learner, Snapshot, Replay | None, Cores]:
    """The snapshot is of the untrained policy."""
    cores = stack.enter_context(factory.tuned_libraries(plan, config.deterministic))
    backend = stack.enter_context(closing(factory.make_backend(config, network, plan, cores)))
    factory.warm_up_backend(config, network, backend, will_lag)
    replay = _load_replay(folder, config, network, steps_left) if network.is_off_policy else None
    learner = factory.make_learner(config, network, backend, cores, replay)
    untrained = learner.snapshot()
    if start is not None:
        learner.restore(_snapshot_for(start, config, network.spec), start.optimizer)
    return learner, untrained, replay, cores


def inherit(user_settings: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """For `init_from`: the checkpoint to start from, and the settings with its network's shape."""
    parent = RunFolder(user_settings["init_from"])
    encoder = parent.settings().get("encoder")
    start = parent.checkpoints.pick("latest")
    model_config = parse(start.model_config)
    was_off_policy = algorithms.get(model_config["algo"]).is_off_policy
    normalizer = start.snapshot.normalizer.for_a_new_task(resets_return_scale=was_off_policy)
    start = replace(start, snapshot=replace(start.snapshot, normalizer=normalizer), optimizer=None)
    algo = user_settings.get("algo", model_config["algo"])
    inherited = {key: value for key, value in model_config.items() if applies(key, algo)}
    return start, inherited | {"encoder": encoder} | user_settings


def _load_replay(
    folder: RunFolder, config: Config, network: NetworkSpec, steps_left: float
) -> Replay:
    room = free_memory(), folder.room_for_replay()
    capacity = replay_capacity(config, network, *room, Replay.stored_rows(folder.replay))
    replay = Replay(network.spec, capacity)
    replay.load(folder.replay)
    if replay.steps + steps_left < config.learning_starts and not config.imitates:
        log.warning(
            "Nothing will be learnt: the steps end before learning_starts=%d. Raise --steps.",
            config.learning_starts,
        )
    return replay


def _snapshot_for(start: Checkpoint, config: Config, spec: Spec) -> Snapshot:
    """The checkpoint's snapshot for this env. It raises an error if the two do not fit."""
    saved, snapshot = parse(start.model_config), start.snapshot
    problem = snapshot.normalizer.spec.mismatch(spec)
    for key in ("hidden", "cnn", "normalize", "recurrent", "memory_size"):
        if key in saved and saved[key] != getattr(config, key):
            problem = f"the policy has {key}={start.model_config[key]}, not {getattr(config, key)}"
    if not _can_share_weights(saved["algo"], config.algo):
        problem = f"the policy has algo={saved['algo']}, not {config.algo}"
    if (saved["encoder"] is None) != (config.encoder is None):
        problem = "only one of the two has an encoder of its own"
    if problem:
        raise UsageError(
            f"The saved policy does not fit this run: {problem}. "
            "Make them agree, or train a new policy."
        )
    return replace(snapshot, normalizer=replace(snapshot.normalizer, spec=spec))


def _can_share_weights(algo: str, other_algo: str) -> bool:
    """An off-policy algorithm has weights of its own, besides those that its head describes."""
    one, other = algorithms.get(algo), algorithms.get(other_algo)
    are_on_policy = not (one.is_off_policy or other.is_off_policy)
    return algo == other_algo or (are_on_policy and one.head == other.head)

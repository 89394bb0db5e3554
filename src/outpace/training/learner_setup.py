"""Build a session's learner: a new one, or one that continues from a checkpoint."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

from outpace.algorithms import factory
from outpace.algorithms.base import Learner, RolloutLearner
from outpace.algorithms.several_learners import SeveralLearners
from outpace.config import algorithms
from outpace.config.plan import Plan
from outpace.config.schema import Config, Settings, applies, parse
from outpace.data.replay import Replay
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.planner.memory import replay_capacity
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.training.resume_settings import overlay_policies
from outpace.utils.machine import free_memory
from outpace.utils.threads import Cores
from outpace_worker.errors import UsageError
from outpace_worker.spec import Spec

log = logging.getLogger("outpace")


class Learners(NamedTuple):
    whole: RolloutLearner
    by_policy: dict[Any, Learner]  # The key is None in a run that has only one.
    replays: dict[str | None, Replay]
    untrained: Snapshot
    cores: Cores


def build_learners(
    config: Config,
    network: NetworkSpec,
    plan: Plan,
    folder: RunFolder,
    start: Checkpoint | None,
    steps_left: float,
    will_lag: bool,
    stack: ExitStack,
) -> Learners:
    cores = stack.enter_context(factory.tuned_libraries(plan, config.deterministic))
    networks: dict[Any, NetworkSpec] = network.policies or {None: network}
    learners, replays = {}, {}
    for name, own in networks.items():
        own_config = config.for_policy(name)
        backend = stack.enter_context(closing(factory.make_backend(own_config, own, plan, cores)))
        factory.warm_up_backend(own_config, own, backend, will_lag)
        if own.is_off_policy:
            replays[name] = _load_replay(folder, name, own_config, own, steps_left, len(networks))
        learners[name] = factory.make_learner(own_config, own, backend, cores, replays.get(name))
    whole = SeveralLearners(config, network, learners) if network.policies else learners[None]
    untrained = whole.snapshot()
    if start is not None:
        whole.restore(_snapshot_for(start, config, network.spec), start.optimizer)
    return Learners(whole, learners, replays, untrained, cores)


def inherit(user_settings: dict[str, Any]) -> tuple[Checkpoint | None, dict[str, Any]]:
    """For `init_from`: the checkpoint to start from, and the settings with its network's shape."""
    if not user_settings.get("init_from"):
        return None, user_settings
    parent = RunFolder(user_settings["init_from"])
    encoder = parent.settings().get("encoder")
    start = parent.checkpoints.pick("latest")
    model_config = parse(start.model_config)
    snapshot = _for_a_new_task(start.snapshot, Settings.of(model_config))
    start = replace(start, snapshot=snapshot, optimizer=None)
    algo = user_settings.get("algo", model_config["algo"])
    inherited = {key: value for key, value in model_config.items() if applies(key, algo)}
    settings = inherited | {"encoder": encoder} | user_settings
    if policies := inherited.get("policy_settings"):
        given = user_settings.get("policy_settings") or {}
        settings["policy_settings"] = overlay_policies(policies, given)
    return start, settings


def _for_a_new_task(snapshot: Snapshot, saved: Settings) -> Snapshot:
    normalizer = snapshot.normalizer.for_a_new_task(saved.algorithm.is_off_policy)
    policies = {
        n: _for_a_new_task(own, saved.for_policy(n)) for n, own in snapshot.policies.items()
    }
    return replace(snapshot, normalizer=normalizer, policies=policies)


def _load_replay(
    folder: RunFolder, policy: str | None, config: Config, network: NetworkSpec, steps_left: float,
    policies: int,
) -> Replay:  # fmt: skip
    room, path = (free_memory(), folder.room_for_replay()), folder.replay_of(policy)
    memory, disk = (each // policies for each in room)
    replay = Replay(
        network.spec, replay_capacity(config, network, memory, disk, Replay.stored_rows(path))
    )
    replay.load(path)
    if replay.steps + steps_left < config.learning_starts and not config.imitates:
        log.warning(
            "Nothing will be learnt: the steps end before learning_starts=%d. Raise --steps.",
            config.learning_starts,
        )
    return replay


def _snapshot_for(start: Checkpoint, config: Config, spec: Spec) -> Snapshot:
    """The checkpoint's snapshot for this env. It raises an error if the two do not fit."""
    saved = Settings.of(parse(start.model_config))
    problems = [start.snapshot.normalizer.spec.mismatch(spec)]
    for name in [name for name, _ in spec.policies] or [""]:
        problems.append(_other_network(saved.for_policy(name), config.for_policy(name)))
    for problem in filter(None, problems):
        raise UsageError(
            f"The saved policy does not fit this run: {problem}. "
            "Make them agree, or train a new policy."
        )
    return start.snapshot.for_spec(spec)


def _other_network(saved: Settings, config: Config) -> str | None:
    if (saved.encoder is None) != (config.encoder is None):
        return "only one of the two has an encoder of its own"
    if not _can_share_weights(saved.algo, config.algo):
        return f"the policy has algo={saved.algo}, not {config.algo}"
    for key in ("hidden", "cnn", "normalize", "recurrent", "memory_size"):
        if key in saved.set_keys and (value := getattr(saved, key)) != getattr(config, key):
            value = list(value) if key == "hidden" else value
            return f"the policy has {key}={value}, not {getattr(config, key)}"
    return None


def _can_share_weights(algo: str, other_algo: str) -> bool:
    """An off-policy algorithm has weights of its own, besides those that its head describes."""
    one, other = algorithms.get(algo), algorithms.get(other_algo)
    are_on_policy = not (one.is_off_policy or other.is_off_policy)
    return algo == other_algo or (are_on_policy and one.head == other.head)

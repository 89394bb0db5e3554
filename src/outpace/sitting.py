"""One sitting of a run: start the envs, build the parts, and hand them to the loop."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from time import perf_counter
from typing import Any

from outpace import backends, display
from outpace.budget import Budget
from outpace.callback import Callback
from outpace.collect import Collector
from outpace.config import defaults, stored
from outpace.config.schema import Config, parse
from outpace.describe import describe
from outpace.loop import Loop
from outpace.machine import free_memory
from outpace.plan import make_plan, rollout_capacity
from outpace.policies.contract import Network, Snapshot
from outpace.pool import InlinePool
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace.run.recorder import Recorder
from outpace.run.summary import Run
from outpace_worker import names
from outpace_worker.errors import UsageError
from outpace_worker.launch import Launcher, Preprocessing
from outpace_worker.seeds import copy_seed
from outpace_worker.source import EnvSource
from outpace_worker.spec import Spec

log = logging.getLogger("outpace")


def sit(
    folder: RunFolder, given: dict[str, Any], resumed: Checkpoint | None, launched: float, new: bool
) -> Run:
    """Train until the budget is spent. A `new` run's folder appears only once it can start."""
    start = resumed
    if start is None and given.get("init_from"):
        start, given = _inherit(given)
    stored.require_code(given)
    # Before any env runs, since one may change the working directory.
    given |= {
        k: stored.name_of(given[k]) for k in stored.CODE_KEYS if isinstance(given.get(k), str)
    }
    callback = None if given.get("callback") is None else Callback(given["callback"])
    encoder = given.get("encoder")
    encoder = names.load(encoder, "encoder") if isinstance(encoder, str) else encoder
    source = EnvSource(given["env"], given.get("env_args", {}))
    given = defaults.before_launch(given, source.is_atari)

    with ExitStack() as stack:
        launcher = Launcher(source, Preprocessing.of(given), given["seed"])
        stack.callback(launcher.close)
        config = defaults.resolve(given, launcher.spec, launcher.fixed_count)
        network = Network(launcher.spec, config.hidden, encoder)
        plan = make_plan(config, network)
        capacity = rollout_capacity(config, network, free_memory())
        progress = replace(resumed.progress if resumed else Progress(), plan=asdict(plan))
        # Each sitting has seeds of its own, or a resumed run would replay its first episodes.
        seed = copy_seed(config.seed, progress.steps)

        stack.enter_context(backends.tuned_libraries(plan, config.deterministic))
        learner = stack.enter_context(closing(backends.make_learner(config, network, plan)))
        policy = backends.make_policy(network, plan.backend, plan.device, plan.envs, seed)
        backends.warm_up(policy, learner, network)
        if start is not None:
            learner.restore(_fitted(start, config, network.spec), start.optimizer)

        # A native vector env hides its copies from a callback, and is tried out on a spare one.
        try_native = config.native_vector and not callback and not config.max_copies
        pool = InlinePool(launcher.start(config.envs, try_native))
        collector = Collector(pool, policy, capacity)
        collector.reset(seed)
        for line in describe(config, network, plan, launcher.is_native):
            log.info(line)

        if new:
            stack.enter_context(folder.locked())
            folder.refuse_if_occupied()
        recorder = stack.enter_context(closing(Recorder(folder, config, progress)))
        progress.startup_seconds = perf_counter() - launched
        budget = Budget.of(vars(config), progress)
        loop = Loop(config, budget, pool, collector, learner, recorder, progress, callback)
        with display.progress_of(loop):
            return loop.run()


def _inherit(given: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint to start from, and the settings with the network's shape filled in."""
    parent = RunFolder(given["init_from"])
    encoder = parent.settings().get("encoder")
    start = parent.checkpoints.pick("latest")
    snapshot = replace(start.snapshot, normalizer=start.snapshot.normalizer.for_a_new_task())
    start = replace(start, snapshot=snapshot, optimizer=None)
    return start, parse(start.shaping) | {"encoder": encoder} | given


def _fitted(start: Checkpoint, config: Config, spec: Spec) -> Snapshot:
    """The checkpoint's snapshot for this env, if it fits."""
    saved, snapshot = parse(start.shaping), start.snapshot
    problem = snapshot.normalizer.spec.mismatch(spec)
    for key in ("hidden", "normalize"):
        if saved[key] != getattr(config, key):
            problem = f"the policy has {key}={start.shaping[key]}, not {getattr(config, key)}"
    if (saved["encoder"] is None) != (config.encoder is None):
        problem = "only one of the two has an encoder of its own"
    if problem:
        raise UsageError(
            f"The saved policy does not fit this run: {problem}. "
            "Make them agree, or train a new policy."
        )
    return replace(snapshot, normalizer=replace(snapshot.normalizer, spec=spec))

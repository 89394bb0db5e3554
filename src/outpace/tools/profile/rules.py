"""Turn a run's statistics into findings. Each rule estimates the seconds that its fix saves."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from outpace.tools.profile import causes
from outpace.tools.profile.breakdown import Breakdown
from outpace.tools.profile.stats import RunStats
from outpace.tools.report import other_programs, overheads
from outpace.tools.report.findings import Finding, ranked
from outpace.utils.format import counted, duration, size
from outpace_worker.profiler import libraries as lib

_MIN_SPEEDUP = 1.2  # A smaller one is within the sampling error.

# A vector env adds a fixed time to each step, and copies the step's result several times.
_IN_PROCESS_SECONDS, _IN_PROCESS_COPIES = 5e-6, 3
_PIPE_SECONDS, _PIPE_COPIES = 1.5e-4, 12
_SLOW_STEP = 1e-3
_COLD_CACHE_SECONDS = 1e-4  # What a step loses in a process that has just woken up.
_MANY_QUEUED = 0.3  # The average number of threads that wait for a core when cores are short.
_MANY_OTHER_CORES = 0.5

# A batch costs a little more than one row, plus the arithmetic of the other rows.
_BATCH, _BATCH_OVERHEAD, _FLOPS = 16, 1.25, 3e10
_IMAGE_BATCH_GAIN, _BOOKKEEPING_BATCH_GAIN = 2.5, 8

_LARGE_NETWORK, _LARGE_BATCH, _IDLE_GPU = 500_000, 4096, 0.1
_ADVISED_EPOCHS, _MANY_EPOCHS = 4, 6
_MIN_ROLLOUT, _MAX_EPOCHS = 16, 200  # Beyond either, the script must be using a replay buffer.
_ROUND_FACTORS = (10, 20, 50, 100, 200, 500, 1000)
_ACCEPTABLE_SHARE, _HOT_SPOT_SHARE = 0.1, 0.25


def apply_rules(run: RunStats) -> list[Finding]:
    if not run.steps or not run.seconds:
        return []
    rules = [
        _step_overheads, _slow_resets, _batch_of_one, _keras_predict, _device, _threads,
        _sample_reuse, _logging_and_evaluation, _sleep, _hot_spot, _hot_line_in_env,
    ]  # fmt: skip
    # A wait for a core looks like a wait for a simulator or a worker, and no core is free to help.
    is_crowded = run.usage.other_cores > _MANY_OTHER_CORES and run.usage.queued > _MANY_QUEUED
    rules += (
        [_other_programs] if is_crowded else [_subprocesses, _series, _stragglers, _idle_simulator]
    )
    found = (finding for rule in rules for finding in rule(run))
    return ranked(finding for finding in found if finding.predicted_speedup >= _MIN_SPEEDUP)


def _step_overheads(run: RunStats) -> Iterator[Finding]:
    stepping = run.training.of("env", "render")
    if not stepping.seconds:
        return
    rendering, capping = stepping.of("render"), stepping.of("env", activity=lib.CAPPING)
    # A library's sleep is its way to wait for a simulator.
    own = stepping.of("env", activity=lib.SLEEPING).at(lambda frame: frame.is_user_code)
    sleeping = max(capping, own, key=lambda time: time.seconds)
    per_step = max(run.envs.of("env", "render").seconds, stepping.seconds) / run.steps
    forward = run.training.of("inference").forward
    step = overheads.Step(
        seconds=per_step,
        cpu=per_step * stepping.cpu / stepping.seconds,
        median=run.step_median,
        # A steady step time suggests a frame cap only if little else slows the loop.
        waits=run.env_waits and run.share(stepping) > 2 / 3,
        has_images=bool(forward and forward.has_images),
        rendering=(rendering.seconds / stepping.seconds, rendering.hottest_line),
        sleeping=(sleeping.seconds / stepping.seconds, sleeping.hottest_line),
        sleeps_for_a_frame_rate=sleeping is capping,
    )
    capped = rendering.of(activity=lib.CAPPING).seconds
    for overhead in overheads.in_a_step(step):
        finding = overhead.finding(run.speedup((1 - overhead.left) * stepping.seconds))
        if not overhead.is_waiting and capped > 0.1 * rendering.seconds:
            cap = f" A frame cap sleeps for {capped / rendering.seconds:.0%} of that time."
            finding = replace(finding, evidence=finding.evidence + cap)
        yield finding


def _slow_resets(run: RunStats) -> Iterator[Finding]:
    resetting = run.envs.of("reset").seconds
    if not (run.resets and resetting):
        return
    # In lock-step, one worker's reset holds up all the workers.
    held_up = (run.workers.any_busy - run.workers.any_stepping) * run.seconds
    lost = max(run.training.of("reset").seconds, min(held_up, run.time.of("ipc").seconds))
    for overhead in overheads.in_resets(
        reset=resetting / run.resets,
        step=run.envs.of("env").seconds / run.steps,
        share=resetting / run.envs.seconds,
        episode_steps=None,  # The unfinished episodes would count too.
    ):
        yield overhead.finding(run.speedup((1 - overhead.left) * lost))


def _subprocesses(run: RunStats) -> Iterator[Finding]:
    workers, waited = run.workers, run.time.of("ipc").seconds
    if not workers.count:
        return
    work = Breakdown(run.envs + workers.time.of("inference", "learning", "other"))
    if run.envs.seconds > _SLOW_STEP * run.steps:
        needed = work.seconds
    else:  # A fast step that seems to wait is only queueing for a core, unless it sleeps.
        needed = work.cpu + work.of(activity=lib.SLEEPING).waited
    overhead = run.steps * (_IN_PROCESS_SECONDS + _IN_PROCESS_COPIES * run.copy_seconds)
    saved = waited - needed - overhead
    if saved <= 0:
        return
    if run.usage.queued > _MANY_QUEUED:  # The trainer would no longer queue for a core either.
        saved += run.time.of("inference", "learning").waited
    if workers.wake_for_each_step:
        saved += min(needed / 2, _COLD_CACHE_SECONDS * run.steps)
        if workers.count >= run.usage.cores:  # The workers evict the trainer's caches too.
            saved += min(run.time.of("inference").cpu / 2, _COLD_CACHE_SECONDS * run.steps)
    evidence = (
        f"For each step, the trainer spends {duration(waited / run.steps)} sending to its workers "
        f"and waiting for them. The step itself takes {duration(needed / run.steps)}, and returns "
        f"{size(run.step_bytes)}."
    )
    yield causes.SUBPROCESSES.finding(run, evidence, saved)


def _series(run: RunStats) -> Iterator[Finding]:
    envs, cores = run.training.of("env", "reset"), run.usage.cores
    if not envs.seconds or (run.workers.count and run.instances == 1):
        return
    instances = run.instances
    if instances == 1:  # An env that waits has a simulator, of which few may fit on the machine.
        instances = 2 if run.env_waits else cores
    free_cores = cores if run.env_waits else cores - run.usage.other_cores
    cores_available = max(free_cores / max(run.workers.count, 1), 1)
    in_parallel = max(envs.seconds / instances, envs.cpu / cores_available)
    piping = run.steps * (_PIPE_SECONDS + _PIPE_COPIES * run.copy_seconds)
    saved = envs.seconds - in_parallel - piping
    cost = (
        f"takes {duration(run.envs.seconds / run.steps)} per step, and waits for "
        f"{envs.waited / envs.seconds:.0%} of that. Envs take {run.share(envs):.0%} of the time, "
        f"while {run.usage.busy_cores:.1f} of {counted(cores, 'core')} are busy."
    )
    if run.instances > 1:
        yield causes.SERIES.finding(run, f"Each of {instances} envs {cost}", saved)
    else:
        more = " More would be faster still." if run.env_waits else ""
        evidence = f"The env {cost} The speed-up is for {instances} instances.{more}"
        yield causes.ONE_INSTANCE.finding(run, evidence, saved, instances=instances)


def _stragglers(run: RunStats) -> Iterator[Finding]:
    workers = run.workers
    if workers.count > 1.5 and workers.any_busy and run.envs:
        waited = min(workers.any_busy * run.seconds, run.time.of("ipc").seconds)
        needed = max(workers.mean_busy * run.seconds, workers.work.cpu / run.usage.cores)
        evidence = (
            f"At least one of {workers.count:.0f} workers is busy {workers.any_busy:.0%} of the "
            f"time, but the average worker only {workers.mean_busy:.0%}. Resets are "
            f"{run.envs.of('reset').seconds / run.envs.seconds:.0%} of their work."
        )
        yield causes.STRAGGLERS.finding(run, evidence, waited - needed)


def _idle_simulator(run: RunStats) -> Iterator[Finding]:
    learning, envs = run.time.of("learning", activity=""), run.training.of("env", "reset")
    if run.workers.count:  # Workers that are never idle already overlap with learning.
        can_overlap = min(envs.seconds, run.workers.time.of("ipc").seconds / run.workers.count)
    elif run.env_waits:
        can_overlap = envs.waited
    else:
        return
    shortest_run = (run.time.cpu + run.workers.time.cpu) / run.usage.cores
    evidence = (
        f"Updates take {run.share(learning):.0%} of the time, while no env steps. The envs take "
        f"{run.share(envs):.0%}, while nothing learns."
    )
    saved = min(learning.seconds, can_overlap, run.seconds - shortest_run)
    yield causes.IDLE_SIMULATOR.finding(run, evidence, saved)


def _batch_of_one(run: RunStats) -> Iterator[Finding]:
    acting = run.training.of("inference", activity="")
    if not (forward := acting.forward) or forward.batch != 1:
        return
    instances = run.instances if run.instances > 1 else _BATCH
    per_step = (run.workers.time.of("inference") or acting).seconds / run.steps
    left = _BATCH_OVERHEAD / instances
    if forward.device == "cpu" and forward.has_images:
        left = 1 / _IMAGE_BATCH_GAIN
    elif forward.device == "cpu":
        left += 2 * forward.parameters / _FLOPS / per_step
    # A library's bookkeeping would also run once for each batch, and not for each step.
    in_library = run.training.of("other", activity="").at(lambda frame: not frame.is_user_code)
    in_vector = run.training.of("env").at(lambda frame: re.match(lib.VECTOR_MODULES, frame.module))
    bookkeeping = in_library.seconds + in_vector.seconds
    saved = (1 - left) * acting.seconds + (1 - 1 / _BOOKKEEPING_BATCH_GAIN) * bookkeeping
    evidence = (
        f"Each action has its own forward pass, which takes {duration(per_step)}, at "
        f"{acting.hottest_line}. That is {run.share(acting):.0%} of the time."
    )
    yield causes.BATCH_OF_ONE.finding(run, evidence, saved, instances=instances)


def _keras_predict(run: RunStats) -> Iterator[Finding]:
    # Take all the time on the calling lines, since predict()'s objects are freed there too.
    callers = {entry.location for entry in run.training.of(activity=lib.PREPARING)}
    time = run.training.of("inference").at(lambda frame: frame in callers)
    evidence = (
        f"predict() takes {duration(time.seconds / run.steps)} per step, at {time.hottest_line}."
    )
    yield causes.KERAS_PREDICT.finding(run, evidence, time.seconds)


def _device(run: RunStats) -> Iterator[Finding]:
    network, usage = run.training.of("inference", "learning"), run.usage
    learning = network.of("learning")
    if not (forward := learning.forward or network.forward):
        return
    is_large = forward.has_images or forward.parameters > _LARGE_NETWORK
    if forward.device in ("cuda", "mps") and not is_large and forward.batch <= _LARGE_BATCH:
        busy = "" if usage.gpu_busy is None else f" The GPU is {usage.gpu_busy:.0%} busy."
        evidence = (
            f"The network has {forward.parameters:,} weights and batches of {forward.batch}, so "
            f"its time goes on launching kernels and copying.{busy}"
        )
        yield causes.SMALL_ON_GPU.finding(run, evidence, network.seconds)
    if forward.device == "cpu" and is_large and usage.gpu and (usage.gpu_busy or 0) < _IDLE_GPU:
        evidence = (
            f"Learning takes {run.share(learning):.0%} of the time, while the {usage.gpu} is idle."
        )
        yield causes.LARGE_ON_CPU.finding(run, evidence, learning.seconds)


def _threads(run: RunStats) -> Iterator[Finding]:
    usage = run.usage
    free_cores = usage.cores - usage.other_cores
    threads = max(1, int((free_cores + 0.5) // (1 + run.workers.count)))
    is_oversubscribed = usage.busy_threads > free_cores + 0.5 and usage.queued > _MANY_QUEUED
    if not is_oversubscribed or usage.largest_pool < threads + 0.5:  # It has no more than that.
        return
    phases = ("inference", "learning") if run.env_waits else ("inference", "learning", "env")
    computing = run.training.of(*phases)
    others = usage.other_cores > _MANY_OTHER_CORES
    evidence = (
        f"{usage.busy_threads:.0f} threads are busy on {counted(usage.cores, 'core')}"
        + (f", of which other programs take {usage.other_cores:.1f}" if others else "")
        + f". Up to {usage.largest_pool:.0f} are in one process, and on average {usage.queued:.1f} "
        "wait for a core. The speed-up counts that wait and the kernel's time. Spinning threads "
        "waste more."
    )
    saved = computing.seconds - (1 - usage.kernel_share) * computing.cpu
    yield causes.THREADS.finding(run, evidence, saved, threads=threads)


def _other_programs(run: RunStats) -> Iterator[Finding]:
    usage = run.usage
    names = f": {other_programs.listed(usage.others)}" if usage.others else ""
    evidence = (
        f"They keep {usage.other_cores:.1f} of {counted(usage.cores, 'core')} busy{names}. On "
        f"average {usage.queued:.1f} of the script's threads wait for a core."
    )
    # A thread that waits for a core holds up the script by its share of the busy threads.
    saved = run.seconds * min(usage.queued / max(usage.busy_threads, 1), 1)
    yield causes.OTHER_PROGRAMS.finding(run, evidence, min(saved, run.time.waited))


def _sample_reuse(run: RunStats) -> Iterator[Finding]:
    learning = run.time.of("learning")
    if not (forward := learning.forward):
        return
    batch, share, per_step = forward.batch, run.share(learning), run.gradient_steps / run.steps
    epochs = forward.epochs or per_step * batch
    if epochs < _MANY_EPOCHS:
        return
    cost = (
        f"Learning takes {share:.0%} of the time. The speed-up is in steps/s: the policy would "
        "learn less from each step."
    )
    uses_replay = run.steps < _MIN_ROLLOUT * run.updates or epochs > _MAX_EPOCHS
    if not uses_replay:
        evidence = f"Each sample is used about {epochs:.0f} times, in batches of {batch}. {cost}"
        saved = (1 - _ADVISED_EPOCHS / epochs) * learning.seconds
        yield causes.EPOCHS.finding(run, evidence, saved, epochs=_ADVISED_EPOCHS)
    elif share > 0.5:
        evidence = f"Each env step has {per_step:.2g} gradient steps, on {batch} samples. {cost}"
        yield causes.UPDATES.finding(run, evidence, learning.seconds / 2)


def _logging_and_evaluation(run: RunStats) -> Iterator[Finding]:
    if lib.LOGGING not in run.only_at_the_end:
        yield _do_less_often(run, causes.LOGGING, run.training.of(activity=lib.LOGGING))
    trains = run.training.of("env", "ipc", "learning").seconds > 0.01 * run.seconds
    if trains and lib.EVALUATING not in run.only_at_the_end:
        yield _do_less_often(run, causes.EVALUATION, run.time.of(is_evaluation=True))


def _do_less_often(run: RunStats, cause: causes.Cause, time: Breakdown) -> Finding:
    """Advise the smallest round factor that would bring `time` down to an acceptable share."""
    needed = time.seconds / max(_ACCEPTABLE_SHARE * (run.seconds - time.seconds), 1e-9)
    factor = next((each for each in _ROUND_FACTORS if each >= needed), _ROUND_FACTORS[-1])
    saved = (1 - 1 / factor) * time.seconds
    return cause.finding(run, _describe_cost(run, time), saved, factor=factor)


def _sleep(run: RunStats) -> Iterator[Finding]:
    time = run.training.of("other", activity=lib.SLEEPING)
    yield causes.SLEEP.finding(run, _describe_cost(run, time), time.seconds)


def _hot_spot(run: RunStats) -> Iterator[Finding]:
    unexplained = run.training.of("other", activity="")
    for location, time in unexplained.group_by(lambda entry: entry.function)[:1]:
        if run.share(time) > _HOT_SPOT_SHARE:
            evidence = f"{_describe_cost(run, time)} It is neither the env nor the network."
            name = "that line" if location.function.startswith("<") else f"{location.function}()"
            yield causes.HOT_SPOT.finding(run, evidence, time.seconds, function=name)


def _hot_line_in_env(run: RunStats) -> Iterator[Finding]:
    own = run.training.of("env", activity="").at(lambda frame: frame.is_user_code)
    for _, time in own.group_by(lambda entry: entry.location)[:1]:
        if time.cpu > _HOT_SPOT_SHARE * run.seconds:
            yield causes.HOT_LINE.finding(run, _describe_cost(run, time), time.seconds)


def _describe_cost(run: RunStats, time: Breakdown) -> str:
    return f"This takes {run.share(time):.0%} of the time, mostly at {time.hottest_line}."

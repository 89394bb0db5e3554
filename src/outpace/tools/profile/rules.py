"""From a run's facts to its findings. A gain is the run's time over what the fix would leave."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from outpace.tools.profile import causes
from outpace.tools.profile.attribution import Account
from outpace.tools.profile.facts import Facts
from outpace.tools.profile.frames import is_own
from outpace.tools.report import overheads
from outpace.tools.report.findings import GPU_GAIN, Finding, ranked
from outpace.utils.format import counted, duration, size
from outpace_worker.profiler.libraries import (
    CAPPING,
    EVALUATING,
    LOGGING,
    PREPARING,
    SLEEPING,
    VECTOR_MODULES,
)

_WORTH_SAYING = 1.2  # A smaller gain is within the error of sampled shares.
# What a vector env adds to each env's step: in one process, and through a pipe.
_IN_PROCESS, _INSTANCES_IN_PROCESS = 5e-6, 3
_ROUND_TRIP, _COPIES_IN_A_PIPE = 1.5e-4, 12
_SLOW_STEP = 1e-3
_COLD_START = 1e-4  # What a step loses to empty caches, in a worker that has just woken.
_QUEUE = 0.3  # Threads that wait for a core, on average, where there are too few.
_BATCH, _BATCH_OVERHEAD, _FLOPS = 16, 1.25, 3e10  # A batch's cost is one row's, and its products'.
_IMAGE_BATCH_GAIN, _LOOP_BATCH_GAIN = 2.5, 8
_LARGE_NETWORK, _LARGE_BATCH, _CPU_GAIN, _IDLE_GPU = 500_000, 4096, 2, 0.1
_EPOCHS, _MANY_EPOCHS = 4, 6
_SHORTEST_ROLLOUT, _MOST_EPOCHS = 16, 200  # Beyond either, the samples come from a replay.
_RARER, _FAIR_CHORE = (10, 20, 50, 100, 200, 500, 1000), 0.1
_LARGE_SHARE = 0.25
_PREDICT_LEFT = 0.01


def findings_of(facts: Facts) -> list[Finding]:
    if not facts.steps or not facts.seconds:
        return []
    rules = (
        _wasted_steps, _slow_resets, _subprocesses, _series, _stragglers, _idle_simulator,
        _batch_of_one, _keras_predict, _device, _threads, _reuse, _chores, _sleep, _hot_spot,
    )  # fmt: skip
    found = (finding for rule in rules for finding in rule(facts))
    return ranked(finding for finding in found if finding.predicted_speedup >= _WORTH_SAYING)


def _wasted_steps(facts: Facts) -> Iterator[Finding]:
    stepping = facts.training.of("env", "render")
    rendering, paced = stepping.of("render"), stepping.of("env", activity=CAPPING)
    if not stepping.seconds:
        return
    each = max(facts.envs.of("env", "render").seconds, stepping.seconds) / facts.steps
    forward = facts.training.of("inference").forward
    step = overheads.Step(
        seconds=each,
        cpu=each * stepping.cpu / stepping.seconds,
        median=facts.step_median,
        # While nothing else holds it up. Otherwise, the steady time is only what its tick takes.
        waits=facts.env_waits and facts.share(stepping) > 2 / 3,
        has_images=bool(forward and forward.has_images),
        rendering=(rendering.seconds / stepping.seconds, rendering.place),
        sleeping=(paced.seconds / stepping.seconds, paced.place),
    )
    for found in overheads.in_a_step(step):
        finding = found.finding(facts.gain((1 - found.left) * stepping.seconds))
        capped = rendering.of(activity=CAPPING).seconds
        if not found.is_waiting and capped > 0.1 * rendering.seconds:
            cap = f" A frame cap sleeps for {capped / rendering.seconds:.0%} of that."
            finding = replace(finding, evidence=finding.evidence + cap)
        yield finding


def _slow_resets(facts: Facts) -> Iterator[Finding]:
    resetting, stepping = facts.envs.of("reset").seconds, facts.envs.of("env").seconds
    if facts.resets and resetting:
        reset, step = resetting / facts.resets, stepping / facts.steps
        share, episode = resetting / facts.envs.seconds, facts.steps / facts.resets
        for found in overheads.in_resets(reset, step, share, episode):
            # In lock-step, one worker's reset holds up all of them.
            held = (facts.crew.any_busy - facts.crew.any_stepping) * facts.seconds
            lost = max(facts.training.of("reset").seconds, min(held, facts.time.of("ipc").seconds))
            yield found.finding(facts.gain((1 - found.left) * lost))


def _subprocesses(facts: Facts) -> Iterator[Finding]:
    crew, waited = facts.crew, facts.time.of("ipc").seconds
    if not crew.count:
        return
    # In a quick step, what seems to be waiting is queueing for a core.
    is_slow = facts.envs.seconds > _SLOW_STEP * facts.steps
    work = Account(facts.envs + crew.time.of("inference", "learning"))
    asleep = work.of(activity=SLEEPING)
    needed = work.seconds if is_slow else work.cpu + asleep.seconds - asleep.cpu
    cold = min(needed / 2, _COLD_START * facts.steps) if crew.wakes_for_each_step else 0.0
    # The trainer's own work is spared its queueing too.
    own = facts.time.of("inference", "learning")
    queueing = own.seconds - own.cpu if facts.usage.queued > _QUEUE else 0.0
    if crew.wakes_for_each_step and crew.count >= facts.usage.cores:  # They empty its caches too.
        cold += min(own.of("inference").cpu / 2, _COLD_START * facts.steps)
    overhead = facts.steps * (_IN_PROCESS + _INSTANCES_IN_PROCESS * facts.copy_seconds)
    yield causes.SUBPROCESSES.finding(
        f"For each step, the trainer spends {duration(waited / facts.steps)} on sending to its "
        f"workers and waiting for them. The step itself takes {duration(needed / facts.steps)}, "
        f"and returns {size(facts.step_bytes)}.",
        facts.gain(waited - needed + cold - overhead + queueing)
        if waited > needed + overhead
        else 1.0,
        facts.libraries,
    )


def _series(facts: Facts) -> Iterator[Finding]:
    envs, cores = facts.training.of("env", "reset"), facts.usage.cores
    if not envs.seconds or (facts.crew.count and facts.instances == 1):
        return
    # Whether a lone simulator can have more than a twin is not known.
    instances = facts.instances if facts.instances > 1 else 2 if facts.env_waits else cores
    spare = max(cores / max(facts.crew.count, 1), 1)
    piping = facts.steps * (_ROUND_TRIP + _COPIES_IN_A_PIPE * facts.copy_seconds)
    speedup = facts.gain(envs.seconds - max(envs.seconds / instances, envs.cpu / spare) - piping)
    evidence = (
        f"takes {duration(facts.envs.seconds / facts.steps)} a step, and waits for "
        f"{1 - envs.cpu / envs.seconds:.0%} of that. That is {facts.share(envs):.0%} of the time, "
        f"while {facts.usage.busy_cores:.1f} of {counted(cores, 'core')} are busy."
    )
    if facts.instances > 1:
        yield causes.SERIES.finding(
            f"Each of {instances} envs {evidence}", speedup, facts.libraries
        )
    else:
        more = " More would add more." if facts.env_waits else ""
        evidence = f"The env {evidence} The gain is for {instances} copies.{more}"
        yield causes.ONE_INSTANCE.finding(evidence, speedup, facts.libraries, instances=instances)


def _stragglers(facts: Facts) -> Iterator[Finding]:
    crew = facts.crew
    if crew.count > 1.5 and crew.any_busy and facts.envs:
        waited = min(crew.any_busy * facts.seconds, facts.time.of("ipc").seconds)
        needed = max(crew.mean_busy * facts.seconds, crew.work.cpu / facts.usage.cores)
        yield causes.STRAGGLERS.finding(
            f"One of {crew.count:.0f} workers is at work for {crew.any_busy:.0%} of the time, but "
            f"the average one for only {crew.mean_busy:.0%}. Resets are "
            f"{facts.envs.of('reset').seconds / facts.envs.seconds:.0%} of their work.",
            facts.gain(waited - needed),
            facts.libraries,
        )


def _idle_simulator(facts: Facts) -> Iterator[Finding]:
    learning, envs = facts.time.of("learning", activity=""), facts.training.of("env", "reset")
    if facts.crew.count or facts.env_waits:
        hidden = envs.seconds - envs.cpu
        if facts.crew.count:  # Workers that are never idle overlap already.
            hidden = min(envs.seconds, facts.crew.time.of("ipc").seconds / facts.crew.count)
        least = (facts.time.cpu + facts.crew.time.cpu) / facts.usage.cores
        yield causes.IDLE_SIMULATOR.finding(
            f"Updates take {facts.share(learning):.0%} of the time, while no env steps. The envs "
            f"take {facts.share(envs):.0%}, while nothing learns.",
            facts.gain(min(learning.seconds, hidden, facts.seconds - least)),
            facts.libraries,
        )


def _batch_of_one(facts: Facts) -> Iterator[Finding]:
    acting = facts.training.of("inference", activity="")
    if acting.forward and acting.forward.batch == 1:
        _, device, parameters, has_images, _ = acting.forward
        instances = facts.instances if facts.instances > 1 else _BATCH
        each = (facts.crew.time.of("inference") or acting).seconds / facts.steps
        left = _BATCH_OVERHEAD / instances
        if device == "cpu":
            left = 1 / _IMAGE_BATCH_GAIN if has_images else left + 2 * parameters / _FLOPS / each
        # A library's own bookkeeping is also paid once for each batch.
        looping = (
            facts.training.of("other", activity="").at(lambda site: not is_own(*site[:2])).seconds
        )
        looping += (
            facts.training.of("env").at(lambda site: re.match(VECTOR_MODULES, site[0])).seconds
        )
        yield causes.BATCH_OF_ONE.finding(
            f"Each action has a forward pass of its own, which takes {duration(each)}, at "
            f"{acting.place}. That is {facts.share(acting):.0%} of the time.",
            facts.gain((1 - left) * acting.seconds + (1 - 1 / _LOOP_BATCH_GAIN) * looping),
            facts.libraries,
            instances=instances,
        )


def _keras_predict(facts: Facts) -> Iterator[Finding]:
    # What predict() built is torn down as it returns, on its caller's line.
    callers = {entry.site for entry in facts.training.of(activity=PREPARING)}
    predicting = facts.training.of("inference").at(callers.__contains__)
    yield causes.KERAS_PREDICT.finding(
        f"At {predicting.place} it spends {duration(predicting.seconds / facts.steps)} a step. "
        "The gain assumes that a hundredth of that is the network's, and the rest its set-up.",
        facts.gain((1 - _PREDICT_LEFT) * predicting.seconds),
        facts.libraries,
    )


def _device(facts: Facts) -> Iterator[Finding]:
    network, usage = facts.training.of("inference", "learning"), facts.usage
    learning = network.of("learning")
    if not (forward := learning.forward or network.forward):
        return
    batch, device, parameters, has_images, _ = forward
    is_large = has_images or parameters > _LARGE_NETWORK
    if device in ("cuda", "mps") and not is_large and batch <= _LARGE_BATCH:
        use = "" if usage.gpu_busy is None else f", and the GPU is {usage.gpu_busy:.0%} busy"
        yield causes.SMALL_ON_GPU.finding(
            f"It has {parameters:,} weights and batches of {batch}, so its time goes on launching "
            f"kernels and copying{use}. The gain assumes a CPU {_CPU_GAIN} times as fast.",
            facts.gain((1 - 1 / _CPU_GAIN) * network.seconds),
            facts.libraries,
        )
    if device == "cpu" and is_large and usage.gpu and (usage.gpu_busy or 0) < _IDLE_GPU:
        yield causes.LARGE_ON_CPU.finding(
            f"Learning takes {facts.share(learning):.0%} of the time, while the {usage.gpu} is "
            f"idle. The gain assumes that it learns {GPU_GAIN} times as fast.",
            facts.gain((1 - 1 / GPU_GAIN) * learning.seconds),
            facts.libraries,
        )


def _threads(facts: Facts) -> Iterator[Finding]:
    usage = facts.usage
    processes = 1 + facts.crew.count
    if usage.pool >= 1.5 and usage.busy_threads > usage.cores + 0.5 and usage.queued > _QUEUE:
        computing = facts.training.of(
            "inference", "learning", *(() if facts.env_waits else ("env",))
        )
        yield causes.THREADS.finding(
            f"{usage.busy_threads:.0f} threads are busy on {counted(usage.cores, 'core')}, up to "
            f"{usage.pool:.0f} in one process, and on average {usage.queued:.1f} of them queue for "
            "one. The gain counts queueing and the kernel's time: threads that spin waste more.",
            facts.gain(computing.seconds - (1 - usage.system) * computing.cpu),
            facts.libraries,
            threads=max(1, int(usage.cores // processes)),
        )


def _reuse(facts: Facts) -> Iterator[Finding]:
    learning = facts.time.of("learning")
    if not (forward := learning.forward):
        return
    batch, share, each = forward.batch, facts.share(learning), facts.gradient_steps / facts.steps
    epochs = forward.epochs or each * batch
    cost = f"Learning takes {share:.0%} of the time. The gain is in steps/s: each would teach less."
    if facts.steps < _SHORTEST_ROLLOUT * facts.updates or epochs > _MOST_EPOCHS:
        if share > 0.5 and epochs >= _MANY_EPOCHS:
            evidence = f"Each env step has {each:.2g} gradient steps, on {batch} samples. {cost}"
            yield causes.UPDATES.finding(
                evidence, facts.gain(learning.seconds / 2), facts.libraries
            )
    elif epochs >= _MANY_EPOCHS:
        yield causes.EPOCHS.finding(
            f"Each sample is learnt from about {epochs:.0f} times, in batches of {batch}. {cost}",
            facts.gain((1 - _EPOCHS / epochs) * learning.seconds),
            facts.libraries,
            epochs=_EPOCHS,
        )


def _chores(facts: Facts) -> Iterator[Finding]:
    trains = facts.training.of("env", "ipc", "learning").seconds > 0.01 * facts.seconds
    for cause, chore, time in (
        (causes.LOGGING, LOGGING, facts.training.of(activity=LOGGING)),
        (causes.EVALUATION, EVALUATING, facts.time.of(is_evaluation=True) if trains else Account()),
    ):
        if chore in facts.only_at_the_end:
            continue
        # Rarer by a round number, which leaves it a small part of the time.
        needed = time.seconds / max(_FAIR_CHORE * (facts.seconds - time.seconds), 1e-9)
        times = next((each for each in _RARER if each >= needed), _RARER[-1])
        saved = (1 - 1 / times) * time.seconds
        yield cause.finding(_cost(facts, time), facts.gain(saved), facts.libraries, times=times)


def _sleep(facts: Facts) -> Iterator[Finding]:
    time = facts.training.of("other", activity=SLEEPING)
    yield causes.SLEEP.finding(_cost(facts, time), facts.gain(time.seconds), facts.libraries)


def _cost(facts: Facts, time: Account) -> str:
    return f"It takes {facts.share(time):.0%} of the time, most of it at {time.place}."


def _hot_spot(facts: Facts) -> Iterator[Finding]:
    unexplained = facts.training.of("other", activity="")
    for (_, _, function, *_), time in unexplained.by(lambda entry: entry.function)[:1]:
        if facts.share(time) > _LARGE_SHARE:
            yield causes.HOT_SPOT.finding(
                f"{_cost(facts, time)} That is neither the env nor the network. The gain "
                "assumes that a tenth is left.",
                facts.gain(0.9 * time.seconds),
                facts.libraries,
                function="that line" if function.startswith("<") else f"{function}()",
            )

"""The doctor's entry point: measure an env as the planner does, then look for bugs and fixes."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

from outpace.config import stored
from outpace.config.files import PathLike
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings
from outpace.demos.load import load_demonstrations
from outpace.planner.env_probe import EnvProbe
from outpace.planner.planner import job_for
from outpace.planner.planning import AutoPlanner
from outpace.tools.doctor.bug_rules import fault_finding, find_bugs
from outpace.tools.doctor.checks import run_checks
from outpace.tools.doctor.page import render_page
from outpace.tools.doctor.report import Report, build_report
from outpace.tools.doctor.speed_rules import Scenario, find_speedups
from outpace.tools.report import other_programs
from outpace.tools.report.findings import UNKNOWN, Finding, ranked
from outpace.tools.report.outputs import ReportFile
from outpace.training.learner_setup import inherit
from outpace.training.session import prepare_settings
from outpace.training.user_settings import Pairs, merge_settings
from outpace.utils import logs
from outpace.utils.format import counted
from outpace.utils.machine import free_memory
from outpace_worker.errors import EnvError, Fault, UsageError

_BUSY_SHARE = 0.25
STEP_TIMEOUT = 10.0  # Shorter than in training, since the user is waiting for the report.

log = logging.getLogger("outpace")


def doctor(
    env: Any = None,
    *,
    html: PathLike | None = None,
    config: PathLike | None = None,
    env_arg: Pairs | None = None,
    set: Pairs | None = None,
    **settings: Any,
) -> Report:
    """Report how fast `train` would run with these arguments, what limits it, and what to fix.

    Print the report to read it. With `html` it is also written there, as one page with charts.
    An env that raises, crashes or hangs gives a report too, with no plan.
    """
    with logs.showing(quiet=True):
        return run_doctor(merge_settings(config, set, env_arg, {"env": env, **settings}), html)


def run_doctor(user_settings: dict[str, Any], html: PathLike | None) -> Report:
    if user_settings.get("env") is None:
        raise UsageError("Say which env to check: a Gymnasium id, or file.py:Name.")
    output = None if html is None else ReportFile(html, "--html", "doctor.html")
    name = _name_of(user_settings["env"])
    user_settings = inherit(user_settings)[1]
    settings, encoder = prepare_settings(user_settings)
    if settings.ray:
        log.warning("This report covers only this machine. For a cluster, see a run's summary.")
    settings = settings.without("ray")
    allowed_kinds(settings)  # This raises for settings that contradict each other.
    log.info("Measuring. This takes a few seconds.")
    try:
        report = _measure_and_report(name, settings, encoder)
    except EnvError as error:
        fault = Fault.of(error)
        report = Report(name, [fault_finding(replace(fault, kind=error.kind or fault.kind))])
    if output:
        output.write(render_page(report))
        log.info("The page is in %s", output.path)
    return report


def _name_of(env: Any) -> str:
    name = env if isinstance(env, str) else stored.name_of(env)
    if name is None or name == stored.UNNAMED:
        return getattr(env, "__name__", type(env).__name__)
    return name


def _measure_and_report(name: str, settings: Settings, encoder: Any) -> Report:
    # Whatever the plan, run the env in a worker, so that a hang or a crash can be reported.
    unrestricted, others = settings.without("plan", "workers"), other_programs.OtherPrograms()
    with closing(EnvProbe(unrestricted, default_timeout=STEP_TIMEOUT)) as probe:
        job = job_for(settings, encoder, probe)
        job = job if probe.worker_problem else replace(job, kinds=allowed_kinds(settings))
        if settings.demos:  # It raises whatever training would.
            load_demonstrations(job.config(), job.network, free_memory())
        auto = AutoPlanner(probe, job, thorough=True)
        diagnostics = run_checks(probe, auto.env)
        decision = auto.choose_and_verify(tries_plan=not (diagnostics.fault or diagnostics.leak))
    job, env, machine = auto.job, auto.env, auto.machine
    case = Scenario(job, env, machine, diagnostics, auto.machine_for)
    findings = ranked([*find_speedups(case), *find_bugs(diagnostics, env, machine)])
    busy = others.cores_by_name()
    if sum(busy.values()) > _BUSY_SHARE * machine.cores:  # First, since it affects all the rest.
        evidence = (
            f"Of {counted(machine.cores, 'core')}, they took: {other_programs.listed(busy)}. "
            "Training beside them will be slower than is predicted here."
        )
        findings.insert(
            0, Finding(other_programs.CAUSE, evidence, other_programs.FIX, basis=UNKNOWN)
        )
    return build_report(name, findings, decision, env, machine, diagnostics, auto.algorithm_reason)

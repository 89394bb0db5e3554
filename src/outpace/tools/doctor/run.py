"""`doctor`: measure as the planner does but for longer, look for bugs, and weigh remedies."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

from outpace.config import stored
from outpace.config.files import PathLike
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings
from outpace.nn.policy import NetworkSpec
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measure_devices import time_devices
from outpace.planner.measurements import Device
from outpace.planner.planner import job_for
from outpace.planner.planning import Planning
from outpace.tools.doctor.bug_rules import bugs, of_fault
from outpace.tools.doctor.observations import observe
from outpace.tools.doctor.page import doctor_page
from outpace.tools.doctor.report import Report, report_of
from outpace.tools.doctor.speed_rules import Case, remedies
from outpace.tools.report.findings import ranked
from outpace.tools.report.outputs import Output
from outpace.training.learner_setup import inherit
from outpace.training.session import prepared
from outpace.training.settings import Pairs, merge_settings
from outpace.utils import logs
from outpace_worker.errors import EnvError, Fault, UsageError

STEP_TIMEOUT = 10.0  # Someone is waiting for this answer.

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
    """Say how fast `train` would go with these arguments, what limits it, and what to change.

    Print the report to read it. With `html` it is also written there, as one page with charts.
    An env that raises, crashes or hangs gives a report too, with no plan.
    """
    with logs.showing(quiet=True):
        return examine(merge_settings(config, set, env_arg, {"env": env, **settings}), html)


def examine(given: dict[str, Any], html: PathLike | None) -> Report:
    if given.get("env") is None:
        raise UsageError("Say which env to examine: a Gymnasium id, or file.py:Name.")
    output = None if html is None else Output(html, "--html", "doctor.html")
    name = given["env"] if isinstance(given["env"], str) else stored.name_of(given["env"])
    if name is None or name == stored.UNNAMED:
        name = getattr(given["env"], "__name__", type(given["env"]).__name__)
    settings, encoder = prepared(inherit(given)[1] if given.get("init_from") else given)
    if settings.ray:
        log.warning("This report is for this machine alone. A run's summary judges a cluster.")
    settings = settings.without("ray")
    allowed_kinds(settings)  # It refuses settings that contradict each other.
    log.info("Measuring. This takes a few seconds.")
    try:
        report = _examined(name, settings, encoder)
    except EnvError as error:
        fault = Fault.of(error)
        report = Report(name, [of_fault(replace(fault, kind=error.kind or fault.kind))])
    if output:
        output.write(doctor_page(report))
        log.info("The page is in %s", output.path)
    return report


def _examined(name: str, settings: Settings, encoder: Any) -> Report:
    # Whatever the plan, the env is examined in a worker, where a hang or a crash can be told of.
    anywhere = settings.without("plan", "workers")
    with closing(EnvProbe(anywhere, usual_timeout=STEP_TIMEOUT)) as instances:
        job = job_for(settings, encoder, instances)
        job = job if instances.why_stuck else replace(job, kinds=allowed_kinds(settings))
        planning = Planning(instances, job, thorough=True)
        symptoms = observe(instances, planning.env)
        decision = planning.settle(is_sound=not (symptoms.fault or symptoms.leak))
    job, env, machine = planning.job, planning.env, planning.machine

    def time_network(network: NetworkSpec) -> tuple[Device, ...]:
        return time_devices(job.config(), network, machine.cores, every=False)

    case = Case(job, env, machine, symptoms, time_network, planning.shrinking_gain)
    findings = ranked([*remedies(case), *bugs(symptoms, env, machine)])
    return report_of(name, findings, decision, env, machine, symptoms)

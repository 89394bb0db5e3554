"""Plan for several policies as if every agent used the most expensive, and then add the others."""

from __future__ import annotations

import math
from dataclasses import replace

from outpace.config import defaults
from outpace.config.schema import Settings
from outpace.nn.policy import NetworkSpec
from outpace.planner.planned_run import PlannedRun
from outpace.planner.rules import backend_on, learning_backend_on
from outpace_worker.spec import Spec


def most_expensive(spec: Spec) -> Spec:
    def inputs(own: Spec) -> int:
        return own.vector_size + sum(math.prod(field.stored_shape) for field in own.images)

    if not spec.policies:
        return spec
    return replace(max((own for _, own in spec.policies), key=inputs), spare_slots=spec.spare_slots)


def with_every_policy(planned: PlannedRun, settings: Settings) -> PlannedRun:
    spec, plan = planned.host.spec, planned.plan
    config = defaults.with_policy_settings(planned.config, settings, spec)
    if not spec.policies:
        return planned
    network = NetworkSpec.of(spec, config, planned.network.encoder)
    for own in network.policies.values():  # One that needs PyTorch takes the others with it.
        if learning_backend_on(plan.device, config, own) == "torch":
            plan = replace(plan, backend="torch")
        if backend_on(plan.act_device, config, own) == "torch":
            plan = replace(plan, act_backend="torch")
    return replace(planned, config=config, network=network, plan=plan)

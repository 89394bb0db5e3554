"""Build all that acts for a run: its policies, their opponents and its expert."""

from __future__ import annotations

from functools import partial

from outpace.algorithms.factory import make_policy
from outpace.collect.expert_policy import ExpertPolicy
from outpace.collect.several_policies import SeveralPolicies, WithOpponents
from outpace.nn.policy import NetworkSpec, Policy
from outpace.utils.threads import Cores


def training_policy(
    network: NetworkSpec, backend: str, device: str, trajectories: int, seed: int,
    graphs: bool = False, cores: Cores | None = None,
) -> Policy:  # fmt: skip
    spec = network.spec
    make = partial(policies_of, network, backend, device, trajectories, seed, graphs, cores)
    policy = make()
    if spec.has_two_sides:
        policy = WithOpponents(spec, policy, make, trajectories, policy.rnn_size)
    return ExpertPolicy(spec, policy) if spec.has_expert else policy


def policies_of(
    network: NetworkSpec, backend: str, device: str, trajectories: int, seed: int,
    graphs: bool = False, cores: Cores | None = None,
) -> Policy:  # fmt: skip
    if not network.policies:
        return make_policy(network, backend, device, trajectories, seed, graphs, cores)
    policies: dict[str, Policy] = {
        name: make_policy(own, backend, device, trajectories, seed, graphs, cores)
        for name, own in network.policies.items()
    }
    return SeveralPolicies(network.spec, policies, trajectories)

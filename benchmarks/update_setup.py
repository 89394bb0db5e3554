"""A compiled back end on every core, with a rollout to learn from, for timing its update."""

from contextlib import closing, contextmanager


@contextmanager
def compiled_learning(env, settings: dict, envs: int, steps: int | None = None):
    """Yield the config, the network, the back end, a rollout, and the snapshot that acted in it.

    The rollout has `steps` steps, or else the config's. Outpace is imported late, as a peer's
    Python imports this module too.
    """
    from outpace.algorithms import factory
    from outpace.config import defaults
    from outpace.config.plan import Plan
    from outpace.nn.policy import NetworkSpec
    from outpace.planner.synthetic import perturbed_snapshot, synthetic_collector
    from outpace.utils.machine import usable_cores
    from outpace_worker.envs.spaces import read_spec

    spec, cores = read_spec(env.observation_space, env.action_space), usable_cores()
    config = defaults.resolve(defaults.before_launch(settings), spec, None, False)
    network, steps = NetworkSpec.of(spec, config, None), steps or config.rollout_steps
    plan = Plan("inline", envs, 0, "cpu", "compiled", False, "cpu", "compiled", cores, cores)
    with (
        factory.tuned_libraries(plan, False) as usable,
        closing(factory.make_backend(config, network, plan, usable)) as backend,
    ):
        snapshot = perturbed_snapshot(backend.weights(), network, True)
        policy = factory.make_policy(network, "compiled", "cpu", envs, config.seed)
        policy.load(snapshot)
        rollout = synthetic_collector(spec, policy, envs, steps).collect(steps)
        yield config, network, backend, rollout, snapshot

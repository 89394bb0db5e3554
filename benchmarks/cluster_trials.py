"""The measurements of `benchmarks.cluster`, each by one side."""

from benchmarks import worker_trials
from benchmarks.nodes import Nodes
from benchmarks.trials import figures, train
from benchmarks.workloads import WORKLOADS, Straggler

COPIES = WORKLOADS["straggler"].instances  # On each node.


def straggler(seed: int, nodes: int, algo: str, seconds: float) -> dict:
    with Nodes(*[1] * nodes) as cluster:
        settings = {"ray": cluster.address, "envs": COPIES * nodes, "algo": algo}
        run, _ = train(Straggler, seed=seed, time=seconds, **settings)
    assert run.cluster["nodes"] == nodes
    return figures(run) | {"cluster": run.cluster}


def ceiling(seed: int, nodes: int, seconds: float) -> dict:
    return worker_trials.ceiling(seed, "straggler", seconds, COPIES * nodes)


def costs(seed: int, workload: str, algo: str, seconds: float) -> dict:
    """What one more step, and one more piece, cost the trainer. An actor has the other core."""
    from outpace.collect.fragments import FragmentMerger
    from outpace.collect.ray.actor_pool import RayActorPool

    fragments, fleets, add, collect = [], set(), FragmentMerger.add, RayActorPool.collect

    def adding(joiner, fragment, first_instance):
        fragments.append(sum(column.nbytes for column in fragment.columns))
        return add(joiner, fragment, first_instance)

    def collecting(fleet, *args):
        fleets.add(fleet)
        return collect(fleet, *args)

    FragmentMerger.add, RayActorPool.collect = adding, collecting
    make = WORKLOADS[workload].make
    # As long as a large cluster's rollouts, and with pieces of a usual size.
    sizes = {"rollout_steps": 2048 if workload == "target" else 1024, "envs": 16}
    run, _ = train(make, seed=seed, ray="local", workers=1, algo=algo, time=seconds, **sizes)
    (fleet,) = fleets
    return {
        "the learner's steps/s": run.cluster["learner_steps_per_second"],
        "taking in a piece, us": 1e6 * fleet.tally.own_seconds / len(fragments),
        "steps in a piece": run.steps / len(fragments),
        "bytes a step": sum(fragments) / run.steps,
    }

"""The trials of `benchmarks.cluster`. Each function measures one side, once."""

from benchmarks import worker_trials
from benchmarks.nodes import Nodes
from benchmarks.trials import figures, train
from benchmarks.workloads import WORKLOADS, Straggler

ENVS_PER_NODE = WORKLOADS["straggler"].instances


def straggler(seed: int, nodes: int, algo: str, seconds: float) -> dict:
    with Nodes(*[1] * nodes) as cluster:
        settings = {"ray": cluster.address, "envs": ENVS_PER_NODE * nodes, "algo": algo}
        run, _ = train(Straggler, seed=seed, time=seconds, **settings)
    assert run.cluster["nodes"] == nodes
    return figures(run) | {"cluster": run.cluster}


def ceiling(seed: int, nodes: int, seconds: float) -> dict:
    return worker_trials.ceiling(seed, "straggler", seconds, ENVS_PER_NODE * nodes)


def costs(seed: int, workload: str, algo: str, seconds: float) -> dict:
    """Measure the trainer's cost for a step and for a fragment. An actor uses the other core."""
    from outpace.collect.actor_pool import ActorPool
    from outpace.collect.fragments import FragmentMerger

    fragment_bytes, pools, add, collect = [], set(), FragmentMerger.add, ActorPool.collect

    def add_and_record(merger, fragment, *args):
        fragment_bytes.append(sum(column.nbytes for column in fragment.columns))
        return add(merger, fragment, *args)

    def collect_and_record(pool, *args):
        pools.add(pool)
        return collect(pool, *args)

    FragmentMerger.add, ActorPool.collect = add_and_record, collect_and_record
    make = WORKLOADS[workload].make
    # Rollouts are as long as on a large cluster, and fragments have a typical size.
    sizes = {"rollout_steps": 2048 if workload == "target" else 1024, "envs": 16}
    run, _ = train(make, seed=seed, ray="local", workers=1, algo=algo, time=seconds, **sizes)
    (pool,) = pools
    return {
        "the learner's steps/s": run.cluster["learner_steps_per_second"],
        "taking in a piece, us": 1e6 * pool.totals.trainer_seconds / len(fragment_bytes),
        "steps in a piece": run.steps / len(fragment_bytes),
        "bytes a step": sum(fragment_bytes) / run.steps,
    }

"""Each cause's name and its cures: in the script's own library first, and then Outpace's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from outpace.tools.report.findings import Finding

_PLAIN = ""  # The key of the fix for a script on none of the libraries that come before it.


class Cause(NamedTuple):
    name: str
    fixes: Mapping[str, str]
    outpace: str = ""  # Only where it would do better.

    def finding(
        self, evidence: str, speedup: float, libraries: frozenset[str], **values: Any
    ) -> Finding:
        fix = next(text for key, text in self.fixes.items() if key in libraries or key == _PLAIN)
        if self.outpace and "outpace" not in libraries:
            fix += f" Or: {self.outpace}"
        return Finding(self.name, evidence, fix.format(**values), speedup)


SUBPROCESSES = Cause(
    "Subprocesses cost more than the step that they run",
    {
        "rllib": "Step the envs in the trainer: env_runners(num_env_runners=0), with as many "
        "num_envs_per_env_runner.",
        "sb3": "Use DummyVecEnv in place of SubprocVecEnv.",
        "habitat": "Use ThreadedVectorEnv, or step the envs in this process.",
        "gymnasium": "Use SyncVectorEnv in place of AsyncVectorEnv, or step them in a plain loop.",
        _PLAIN: "Step the envs in this process, in a plain loop.",
    },
    "outpace.vector and outpace.sb3_vector keep the processes, and pickle no observation.",
)
SERIES = Cause(
    "Slow envs are stepped in series",
    {
        "rllib": "Step them in parallel: raise num_env_runners, and lower num_envs_per_env_runner.",
        "sb3": "Step them in parallel: use SubprocVecEnv in place of DummyVecEnv.",
        "gymnasium": "Step them in parallel, with AsyncVectorEnv.",
        _PLAIN: "Step them in parallel, each in a process of its own.",
    },
    "outpace.vector and outpace.sb3_vector do that with less overhead.",
)
ONE_INSTANCE = Cause(
    "One slow env is stepped alone",
    {
        "rllib": "Run {copies} in parallel: env_runners(num_env_runners={copies}).",
        "sb3": "Run {copies} in parallel: make_vec_env(make_env, n_envs={copies}, "
        "vec_env_cls=SubprocVecEnv).",
        "carla": "Start {copies} servers on different ports, with a client process for each.",
        "mlagents": "Run {copies} players, each with its worker_id, or add agents to the scene.",
        "gymnasium": "Run {copies} copies in parallel, with AsyncVectorEnv.",
        _PLAIN: "Run {copies} copies in parallel, each in a process of its own.",
    },
    "`outpace train` measures how many copies pay, and runs them.",
)
STRAGGLERS = Cause(
    "Workers wait for stragglers: the slowest step, or a reset",
    {
        "rllib": "Sample asynchronously, with APPO or IMPALA.",
        "sb3": "SubprocVecEnv always waits for its slowest env. Make resets cheap and steps even.",
        _PLAIN: "Do not step in lock-step: act on whichever envs are ready, as "
        "multiprocessing.connection.wait tells. Until then, make resets cheap and steps even.",
    },
    "`outpace train` never waits for one env.",
)
BATCH_OF_ONE = Cause(
    "Inference runs on a batch of one",
    {
        "rllib": "Batch it: env_runners(num_envs_per_env_runner={copies}).",
        "sb3": "Batch it: make_vec_env(make_env, n_envs={copies}). To learn as often as before, "
        "divide n_steps by that, or for DQN, SAC and TD3 multiply gradient_steps.",
        _PLAIN: "Step {copies} envs together, and choose all their actions in one forward pass.",
    },
    "`outpace train` acts in compiled code, which is quick at any batch size.",
)
KERAS_PREDICT = Cause(
    "Keras's predict() is called for every step's inference",
    {_PLAIN: "Call model.predict_on_batch(x), which sets up no data pipeline."},
)
SMALL_ON_GPU = Cause(
    "A small network runs on the GPU",
    {
        "rllib": "Train on the CPU: learners(num_gpus_per_learner=0).",
        "sb3": 'Pass device="cpu".',
        _PLAIN: 'Keep the network and its inputs on the CPU: torch.device("cpu").',
    },
    "`outpace train` times both, and takes the faster.",
)
LARGE_ON_CPU = Cause(
    "A large network learns on the CPU, beside an idle GPU",
    {
        "rllib": "Use learners(num_gpus_per_learner=1), with a build of PyTorch that has CUDA.",
        "sb3": 'Pass device="cuda", with a build of PyTorch that has CUDA.',
        _PLAIN: 'Move the network and its batches with .to("cuda"), in a build that has CUDA.',
    },
)
THREADS = Cause(
    "Thread oversubscription: more threads compete than there are cores",
    {
        "torch": "Call torch.set_num_threads({threads}) in each process, or start the script with "
        "OMP_NUM_THREADS={threads}.",
        _PLAIN: "Set OMP_NUM_THREADS={threads} and OPENBLAS_NUM_THREADS={threads} for the script.",
    },
)
IDLE_SIMULATOR = Cause(
    "The simulator is idle during updates",
    {
        "rllib": "Overlap sampling and learning, with APPO or IMPALA.",
        "sb3": "SB3 cannot overlap them, so shorten updates: fewer n_epochs, a larger batch_size.",
        _PLAIN: "Overlap them: update on a second thread, while a copy of the policy collects.",
    },
    "`outpace train` overlaps them, and corrects for the lag.",
)
EPOCHS = Cause(
    "Each update makes too many epochs",
    {
        "rllib": "Try training(num_epochs={epochs}), and compare the return after the same time.",
        "sb3": "Try n_epochs={epochs}, and compare the return after the same time.",
        _PLAIN: "Try {epochs} epochs, and compare the return after the same time.",
    },
)
UPDATES = Cause(
    "Learning is the limit: there are many updates for each step",
    {
        "rllib": "Halve training_intensity, and compare the return after the same time.",
        "sb3": "Double train_freq, and compare the return after the same time.",
        _PLAIN: "Update half as often, and compare the return after the same time.",
    },
)
LOGGING = Cause(
    "Logging or saving is in the loop",
    {
        "sb3": "Do it {times} times less often: raise log_interval, or the callback's save_freq.",
        _PLAIN: "Do it {times} times less often, and keep only running sums in between.",
    },
)
EVALUATION = Cause(
    "Evaluation is in the loop",
    {
        "rllib": "Make evaluation_interval {times} times as long, or set "
        "evaluation_parallel_to_training.",
        "sb3": "Evaluate {times} times less often: raise EvalCallback's eval_freq.",
        _PLAIN: "Evaluate {times} times less often, or from checkpoints in another process.",
    },
)
SLEEP = Cause("The loop sleeps", {_PLAIN: "Remove the sleep while training."})
HOT_SPOT = Cause(
    "One function takes much of the loop",
    {_PLAIN: "Make {function} cheaper, or call it less often."},
)

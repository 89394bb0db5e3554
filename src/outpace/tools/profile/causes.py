"""The name of each cause of slowness, and its fix in each library that a script may use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from outpace.tools.profile.stats import RunStats
from outpace.tools.report import other_programs
from outpace.tools.report.findings import MEASURED, UPPER_BOUND, Finding

_ANY = ""  # The key of the fix for a script that uses none of the listed libraries.


class Cause(NamedTuple):
    name: str
    fixes: Mapping[str, str]  # By library. The first library that the script uses is chosen.
    outpace: str = ""  # What Outpace offers, where that is better than the fix.
    basis: str = MEASURED

    def finding(self, run: RunStats, evidence: str, saved: float, **values: Any) -> Finding:
        """`saved` is the seconds that the fix would save, and `values` fill in its text."""
        fix = next(text for key, text in self.fixes.items() if key in run.libraries or key == _ANY)
        if self.outpace and "outpace" not in run.libraries:
            fix += f" Or: {self.outpace}"
        speedup = run.speedup(saved)
        return Finding(self.name, evidence, fix.format(**values), speedup, basis=self.basis)


SUBPROCESSES = Cause(
    "Subprocesses cost more than the step that they run",
    {
        "rllib": "Step the envs in the trainer: env_runners(num_env_runners=0), and raise "
        "num_envs_per_env_runner to keep the number of envs.",
        "sb3": "Use DummyVecEnv in place of SubprocVecEnv.",
        "habitat": "Use ThreadedVectorEnv, or step the envs in this process.",
        "gymnasium": "Use SyncVectorEnv in place of AsyncVectorEnv, or step them in a plain loop.",
        _ANY: "Step the envs in this process, in a plain loop.",
    },
    "outpace.vector and outpace.sb3_vector keep the processes, and pickle no observation.",
)
SERIES = Cause(
    "Slow envs are stepped in series",
    {
        "rllib": "Step them in parallel: raise num_env_runners, and lower num_envs_per_env_runner.",
        "sb3": "Step them in parallel: use SubprocVecEnv in place of DummyVecEnv.",
        "gymnasium": "Step them in parallel, with AsyncVectorEnv.",
        _ANY: "Step them in parallel, each in a process of its own.",
    },
    "outpace.vector and outpace.sb3_vector do that with less overhead.",
)
ONE_INSTANCE = Cause(
    "One slow env is stepped alone",
    {
        "rllib": "Run {instances} envs in parallel: env_runners(num_env_runners={instances}).",
        "sb3": "Run {instances} envs in parallel: make_vec_env(make_env, n_envs={instances}, "
        "vec_env_cls=SubprocVecEnv).",
        "carla": "Start {instances} servers on different ports, with a client process for each.",
        "mlagents": "Run {instances} players, each with its own worker_id, or add more agents.",
        "gymnasium": "Run {instances} env instances in parallel, with AsyncVectorEnv.",
        _ANY: "Run {instances} env instances in parallel, each in a process of its own.",
    },
    "`outpace train` measures how many instances are worth running, and runs them.",
)
STRAGGLERS = Cause(
    "Workers wait for stragglers: the slowest step, or a reset",
    {
        "rllib": "Sample asynchronously, with APPO or IMPALA.",
        "sb3": "SubprocVecEnv always waits for its slowest env. Make resets fast and step times "
        "even.",
        _ANY: "Do not step in lock-step: act on whichever envs are ready, with "
        "multiprocessing.connection.wait. Until then, make resets fast and step times even.",
    },
    "`outpace train` never waits for one env.",
)
BATCH_OF_ONE = Cause(
    "Inference runs on a batch of one",
    {
        "rllib": "Batch it: env_runners(num_envs_per_env_runner={instances}).",
        "sb3": "Batch it: make_vec_env(make_env, n_envs={instances}). To learn as often as before, "
        "divide n_steps by that number. For DQN, SAC and TD3, multiply gradient_steps by it.",
        _ANY: "Step {instances} envs together, and choose all their actions in one forward pass.",
    },
    "`outpace train` acts in compiled code, which is fast at any batch size.",
)
KERAS_PREDICT = Cause(
    "Keras's predict() is called for every step's inference",
    {_ANY: "Call model.predict_on_batch(x), which sets up no data pipeline."},
    basis=UPPER_BOUND,
)
SMALL_ON_GPU = Cause(
    "A small network runs on the GPU",
    {
        "rllib": "Train on the CPU: learners(num_gpus_per_learner=0).",
        "sb3": 'Pass device="cpu".',
        _ANY: 'Keep the network and its inputs on the CPU: torch.device("cpu").',
    },
    "`outpace train` benchmarks both devices, and uses the faster one.",
    basis=UPPER_BOUND,
)
LARGE_ON_CPU = Cause(
    "A large network learns on the CPU, beside an idle GPU",
    {
        "rllib": "Use learners(num_gpus_per_learner=1), with a CUDA build of PyTorch.",
        "sb3": 'Pass device="cuda", with a CUDA build of PyTorch.',
        _ANY: 'Move the network and its batches with .to("cuda"), in a CUDA build of PyTorch.',
    },
    basis=UPPER_BOUND,
)
THREADS = Cause(
    "Thread oversubscription: more threads compete than there are cores",
    {
        "torch": "Call torch.set_num_threads({threads}) in each process, or start the script with "
        "OMP_NUM_THREADS={threads}.",
        _ANY: "Set OMP_NUM_THREADS={threads} and OPENBLAS_NUM_THREADS={threads} for the script.",
    },
)
IDLE_SIMULATOR = Cause(
    "The simulator is idle during updates",
    {
        "rllib": "Overlap sampling and learning, with APPO or IMPALA.",
        "sb3": "SB3 cannot collect while it learns, so shorten the updates: lower n_epochs, or "
        "raise batch_size.",
        _ANY: "Run the update on a second thread, while a copy of the policy collects.",
    },
    "`outpace train` collects while it learns, and corrects for the policy lag.",
)
EPOCHS = Cause(
    "Each update makes too many epochs",
    {
        "rllib": "Try training(num_epochs={epochs}), and compare the return after the same time.",
        "sb3": "Try n_epochs={epochs}, and compare the return after the same time.",
        _ANY: "Try {epochs} epochs, and compare the return after the same time.",
    },
)
UPDATES = Cause(
    "Learning is the limit: there are many updates for each step",
    {
        "rllib": "Halve training_intensity, and compare the return after the same time.",
        "sb3": "Double train_freq, and compare the return after the same time.",
        _ANY: "Update half as often, and compare the return after the same time.",
    },
)
LOGGING = Cause(
    "Logging or saving is in the loop",
    {
        "sb3": "Do it {factor} times less often: raise log_interval or the callback's save_freq.",
        _ANY: "Do it {factor} times less often, and keep only running sums in between.",
    },
)
EVALUATION = Cause(
    "Evaluation is in the loop",
    {
        "rllib": "Make evaluation_interval {factor} times as long, or set "
        "evaluation_parallel_to_training.",
        "sb3": "Evaluate {factor} times less often: raise EvalCallback's eval_freq.",
        _ANY: "Evaluate {factor} times less often, or from checkpoints in another process.",
    },
)
OTHER_PROGRAMS = Cause(other_programs.CAUSE, {_ANY: other_programs.FIX})
SLEEP = Cause("The loop sleeps", {_ANY: "Remove the sleep while training."})
HOT_SPOT = Cause(
    "One function takes much of the loop",
    {_ANY: "Make {function} cheaper, or call it less often."},
    basis=UPPER_BOUND,
)
HOT_LINE = Cause(
    "One line takes much of the env's step",
    {_ANY: "Make that line cheaper, or run it once in each episode."},
    basis=UPPER_BOUND,
)

"""One table of everything that the profiler knows about libraries. To add a library, add an entry.

Every pattern is a regular expression that must match the whole name.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Callable, Mapping, NamedTuple

# Activities: what a function may be doing.
IMPORTING, STARTING = "importing", "starting"  # Both count as start-up, whenever they happen.
CLOSING = "closing"  # After the last step, this marks the end of the run.
STEPPING = "stepping"
RENDERING = "rendering"
CAPPING = "capping"  # Sleeping to hold a frame rate.
SLEEPING = "sleeping"
MESSAGING = "messaging"  # Sending to workers, or waiting for them.
WAITING = "waiting"  # Waiting for a worker or a simulator. Only the context shows which.
JOINING = "joining"  # Waiting for a process or a thread to end.
SERVING = "serving"  # Running the outermost function of a worker.
LEARNING = "learning"
ACTING = "acting"
NETWORK = "network"  # A forward pass. Its caller decides whether it is learning or acting.
TENSORS = "tensors"  # Any other tensor operation, which says little about the code around it.
SYNCING = "syncing"  # Copying weights. Right after an update, this is part of the update.
PREPARING = "preparing"  # The work that Keras does around the forward pass of `predict`.
LOGGING = "logging"
EVALUATING = "evaluating"


class Library(NamedTuple):
    # The entry covers these modules and their submodules.
    modules: str
    # For each activity, the functions that do it.
    functions: Mapping[str, str] = {}
    # The same for compiled functions. They have no frame, so the calling line's text is matched.
    calls: Mapping[str, str] = {}
    # The functions of a forward pass, and their variables that may hold the network's input.
    forward: tuple[str, tuple[str, ...]] | None = None
    # A function of the update, and its variable that holds the number of epochs.
    epochs: tuple[str, str] | None = None
    # The calls that show a traced function, such as a tf.function, to be an update.
    traced_gradients: str = ""
    # Whether the library's own step count leaves out a vector env's autoreset steps.
    skips_autoresets: bool = False
    # Whether sensor data arrives through queues, so that waiting on a queue is the env's time.
    has_sensor_queues: bool = False
    # Wrapper classes that only forward each step, and so need no timing of their own.
    plain_wrappers: tuple[str, ...] = ()
    # Compiled methods that step a simulator, as module:Class.method.
    steps: tuple[str, ...] = ()
    # Functions that count as one gradient step, as module:function.
    gradients: tuple[str, ...] = ()
    # Returns the number of steps that an env just made, if the result of `step` does not show it.
    count_steps: Callable[[Any], int] | None = None
    # The key of this library's advice in outpace/tools/profile/causes.py.
    name: str = ""


def _count_unity_steps(env: Any) -> int:
    return sum(len(decision_steps) for decision_steps, _ in env._env_state.values())


# Whether a class with `step` and `reset` is an env depends on its name and its bases' names. If no
# pattern settles it, the result of its first step does.
ENV_CLASSES = r".*(Env|Environment)(Base|Wrapper)?"
LIKELY_ENV_CLASSES = r"(?i).*(env|sim|game|world).*"
NON_ENV_CLASSES = (
    r".*(Agent|Actor|Algorithm|Buffer|Controller|Learner|Model|Module|Noise|Optimizer|Policy"
    r"|Profiler|Runner|Schedule|Scheduler|Trainable|Trainer)"
)
STEP_METHODS = ("step", "step_wait", "wait_step", "wait_step_at")
SEND_METHODS = ("step_async", "async_step", "async_step_at")  # Timed as a step, but not counted.
RESET_METHODS = ("reset", "reset_async", "reset_wait")
RENDER_METHODS = ("render",)

ANY = ".*"
# Guesses from the names of the script's own functions.
OWN_FUNCTIONS = {
    RENDERING: r"(?i:\w*(?<!sur)render\w*|_*draw_?(frame|scene|window|screen))",
    LEARNING: r"_*(learn|train_step|optimize_model|(soft|polyak)_update|compute_(gae|advantages?)"
    r"|update_(policy|model|networks?|weights|parameters|target\w*))",
    ACTING: r"_*(act|(select|choose|get|sample)_actions?)",
    LOGGING: r"_*(log(_(?!prob|std|soft|lik)\w+)?|\w*logging|write_(logs?|metrics|summar\w+)"
    r"|save(_(model|checkpoint|weights))?|checkpoint|plot\w*)",
    EVALUATING: r"_*(\w+_)?(eval|evaluate|evaluation|validate|test)"
    r"(_(agent|policy|model|episodes?|loop|run))?",
    CLOSING: r"_*(close|shutdown|cleanup)",
}

# Functions with these names are part of an update if the update's statement calls them.
UPDATE_HELPERS = r"(?i).*(gae|advantage|return|discount|sample|batch|loss|target).*"
VECTOR_MODULES = r".*\.(vec_env|vector)\..*"  # These run once for each batch of envs.
# A sleep holds a frame rate if its line, or its function's name, has one of these words.
PACING_WORDS = r"(?i).*(fps|frame|hz|real_?time|throttle|next_tick|\b1(\.0?)? ?/ ?\d\d).*"

LIBRARIES = (
    # Python itself.
    Library("importlib|_frozen_importlib", {IMPORTING: "_find_and_load"}),
    Library("time", calls={SLEEPING: r"(.*\.)?u?sleep"}),
    Library("builtins", calls={LOGGING: r"print|open|.*\.(write(lines|rows?)?|flush|fsync)"}),
    Library("pickle", calls={LOGGING: r"pickle\.dump"}),
    Library("json|yaml|csv|joblib", {LOGGING: "dump|writerows?"}),
    Library("numpy|pandas", {LOGGING: "save(z|z_compressed|txt)?|to_(csv|json|parquet|pickle)"}),
    Library("os", calls={JOINING: r"os\.(system|wait|waitpid)"}),
    Library("logging|tqdm|rich", {LOGGING: "(?!__iter__|__next__|track).*"}),
    Library("subprocess", {JOINING: "run|call|wait|communicate"}),
    Library("threading", {JOINING: "join|_shutdown", WAITING: "wait|acquire"}),
    Library("queue|selectors|socket|ssl|http|urllib3|requests|grpc|zmq", {WAITING: ANY}),
    Library("socket", calls={WAITING: r".*\.(recv\w*|send|sendall|send_pyobj|select|poll)"}),
    Library("multiprocessing.process", {SERVING: "_bootstrap", JOINING: "join"}),
    Library("multiprocessing.util|weakref", {CLOSING: "_exit_function|_exitfunc"}),
    Library(
        r"multiprocessing\.(connection|queues|synchronize|managers|pool)|concurrent\.futures",
        {MESSAGING: "(?!_?worker|_process_|mapstar|starmapstar|run$|<listcomp>).*"},
    ),
    # Envs.
    Library(
        "gym|gymnasium",
        {
            STARTING: "check_env",
            STEPPING: "step",
            RENDERING: OWN_FUNCTIONS[RENDERING],
            CLOSING: "close",
        },
        plain_wrappers=("Wrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"),
        name="gymnasium",
    ),
    Library(r"(gym|gymnasium)\.vector\.async_vector_env", {MESSAGING: "(step|reset|call).*"}),
    Library("pettingzoo", {STEPPING: "step|last|observe", RENDERING: "render"}),
    Library(
        "pygame",
        calls={
            RENDERING: r".*(display\.(flip|update)|\.blit)"
            r"|(pygame|pg)\.(draw|surfarray|transform).*",
            CAPPING: r"(?i:.*((?<!world)\.tick(_busy_loop)?|time\.(wait|delay)))",
        },
    ),
    Library("pyglet", {RENDERING: "flip|draw|blit|dispatch_events"}),
    Library("cv2", calls={RENDERING: r"(.*\.)?imshow", CAPPING: r"(.*\.)?waitKey"}),
    Library("matplotlib", {RENDERING: "draw|imshow|show|pause", LOGGING: "savefig|plot"}),
    Library(
        "carla",
        has_sensor_queues=True,
        steps=("carla:World.tick", "carla:World.wait_for_tick"),
        name="carla",
    ),
    Library(
        "mlagents_envs.environment",
        {CLOSING: "close"},
        count_steps=_count_unity_steps,
        name="mlagents",
    ),
    Library("habitat.core.vector_env", {MESSAGING: ".*step.*|reset.*|call.*"}, name="habitat"),
    # Networks.
    Library(
        "torch.nn.modules.module",
        {NETWORK: "_call_impl|__call__", SYNCING: "(load_)?state_dict"},
        forward=("_call_impl|__call__", ("args", "input")),
    ),
    Library("torch.autograd", {LEARNING: "backward|grad"}, gradients=("torch.autograd:backward",)),
    Library("torch.optim", {LEARNING: "wrapper|step|zero_grad"}),
    Library("torch.nn.utils", {LEARNING: "clip_grad_.*"}),
    Library("torch.utils.tensorboard", {LOGGING: ANY}),
    Library("torch.serialization", {LOGGING: "save"}),
    Library("torch._dynamo.convert_frame", {STARTING: "_compile"}),
    Library(
        "torch",
        {TENSORS: ANY},
        calls={TENSORS: r"(torch|th|T|F)\..*|.*\.(item|numpy|cpu|cuda|to|detach|unsqueeze|copy_)"},
        name="torch",
    ),
    Library(
        r"keras|tf_keras|tensorflow\.python\.keras",
        {
            LEARNING: "fit|train_on_batch|train_step|apply_gradients|minimize",
            PREPARING: "predict",
            NETWORK: "__call__|predict_on_batch",
            LOGGING: "save|save_weights",
        },
        forward=("fit|train_on_batch|predict|predict_on_batch|__call__", ("x", "inputs", "args")),
        epochs=("fit", "epochs"),
        name="keras",
    ),
    Library("tensorflow.python.eager.backprop", {LEARNING: "gradient"}),
    Library(
        r"tensorflow\.python\.eager\.(polymorphic|def)_function",
        {NETWORK: "__call__"},
        forward=("__call__", ("args",)),
        traced_gradients="gradient|apply_gradients|minimize",
    ),
    Library("tensorflow.python.client.session", {NETWORK: "run"}),
    Library("tensorflow.python.ops.summary_ops_v2", {LOGGING: ANY}),
    Library("tensorflow", {TENSORS: ANY}),
    Library("tensorboard|tensorboardX|wandb|mlflow|neptune|comet_ml|aim", {LOGGING: ANY}),
    # Trainers.
    Library(
        "stable_baselines3|sb3_contrib|sbx",
        {
            STARTING: "_setup_model|_setup_learn|check_env",
            LEARNING: "compute_returns_and_advantage",
            ACTING: "predict|_sample_action|obs_as_tensor",
            EVALUATING: "evaluate_policy",
            LOGGING: "_?dump_logs|dump|save",
            CLOSING: "close",
        },
        plain_wrappers=("DummyVecEnv", "Monitor"),  # VecEnv.step, which is timed, calls both.
        name="sb3",
    ),
    Library(r"(stable_baselines3|sb3_contrib|sbx)\.(?!common)\w+", {LEARNING: "train"}),
    Library("stable_baselines3.common.vec_env.subproc_vec_env", {MESSAGING: "step_.*|reset"}),
    Library(
        "ray.rllib",
        {
            STARTING: "setup|build|build_algo|make_env|check_multiagent_environments",
            LEARNING: "learn_on_batch|(multi_gpu_)?train_one_step",
            ACTING: "forward_(exploration|inference)|compute_(single_action|actions.*)",
            EVALUATING: "evaluate|_run_one_evaluation",
            MESSAGING: "sync_weights|sync_env_runner_states",
            LOGGING: "save_checkpoint|save_to_path",
            CLOSING: "cleanup",
        },
        skips_autoresets=True,
        name="rllib",
    ),
    Library("ray.rllib.core.learner", {LEARNING: "update.*"}, epochs=("update", "num_epochs")),
    Library(r"ray\.rllib\.connectors\.(env_to_module|module_to_env)", {ACTING: "__call__"}),
    Library("ray.tune", {LOGGING: "log_result", JOINING: "fit"}),
    Library(
        "ray._private.worker",
        {STARTING: "init", CLOSING: "shutdown", MESSAGING: "get|wait|put", SERVING: "main_loop"},
    ),
    Library(r"ray\.(actor|remote_function)", {MESSAGING: "_?remote"}),
    Library("outpace.algorithms", {LEARNING: "observe|step"}, name="outpace"),
    Library("outpace.nn", {ACTING: "act"}),
    Library("outpace.planner|outpace.algorithms.factory|outpace.collect.factory", {STARTING: ANY}),
    Library("outpace.run|outpace.training.run_writer", {LOGGING: ANY}),
    Library("outpace.evaluation.episodes", {EVALUATING: ANY}),
    Library(
        "outpace.processes|outpace.tools.vector|outpace_worker.ipc.connection"
        "|outpace.collect.env_workers|outpace.collect.worker_pool|outpace.collect.actor_pool",
        {MESSAGING: ANY},
    ),
    Library("outpace_worker.ipc.main", {SERVING: "run"}),
)
# The probe reports which of these are imported, since that changes what a call means.
PACKAGES = sorted(
    {re.split(r"[|.]", each.modules)[0] for each in LIBRARIES if each.calls or each.name}
)


@lru_cache(maxsize=4096)
def libraries_of(module: str) -> list[Library]:
    """Return the entries that cover a module."""
    return [each for each in LIBRARIES if re.fullmatch(rf"({each.modules})(\..*)?", module)]

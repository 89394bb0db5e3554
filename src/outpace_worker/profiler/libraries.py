"""All that is known of other people's libraries, in one table. To add a library, add an entry.

Every pattern is a regular expression that must match the whole name.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Callable, Mapping, NamedTuple

# What a function may be doing.
IMPORTING, STARTING = "importing", "starting"  # Both stand apart from training's time.
CLOSING = "closing"  # Likewise, if it comes after the last step.
STEPPING = "stepping"
RENDERING = "rendering"
CAPPING = "capping"  # Holding a frame rate.
SLEEPING = "sleeping"
MESSAGING = "messaging"  # Sending to workers, or waiting for them.
WAITING = "waiting"  # For a worker or for a simulator: only the context tells which.
JOINING = "joining"  # Waiting for a process or a thread to end.
SERVING = "serving"  # The outermost function of a worker.
LEARNING = "learning"
ACTING = "acting"
NETWORK = "network"  # A forward pass, which is learning or acting by where it is called.
TENSORS = "tensors"  # Likewise, but too small a thing to say what the code around it does.
SYNCING = "syncing"  # Copying weights, which after an update is part of it.
PREPARING = "preparing"  # What Keras does around the forward pass of `predict`.
LOGGING = "logging"
EVALUATING = "evaluating"


class Library(NamedTuple):
    modules: str  # The entry covers these, and their submodules.
    functions: Mapping[str, str] = {}  # For each activity, the names of the functions that do it.
    # The same for compiled code, which has no frame: dotted names, as a caller's line spells them.
    calls: Mapping[str, str] = {}
    # Where a forward pass can be read: its functions, and the variables that may hold its input.
    forward: tuple[str, tuple[str, ...]] | None = None
    epochs: tuple[str, str] | None = None  # A function of the update, and its variable for them.
    # If it runs functions that it has traced: the calls that make one of those an update.
    traced_gradients: str = ""
    skips_autoresets: bool = False  # Its own count leaves out a vector env's steps that reset.
    has_late_sensors: bool = False  # They report through queues, so a script's wait is for the env.
    plain_wrappers: tuple[str, ...] = ()  # They pass each step straight on, so need no meter.
    steps: tuple[str, ...] = ()  # Compiled methods that step a simulator, as module:Class.method.
    gradients: tuple[str, ...] = ()  # Functions to count as a gradient step, likewise.
    decisions: Callable[[Any], int] | None = None  # In an env's step, if its result does not say.
    name: str = ""  # Under which `causes.py` keeps its fixes.


def _unity_decisions(env: Any) -> int:
    return sum(len(asking) for asking, _ in env._env_state.values())


# A class with `step` and `reset` is judged by its name and its bases', or else by its first step.
ENV_CLASSES = r".*(Env|Environment)(Base|Wrapper)?"
LIKELY_ENV_CLASSES = r"(?i).*(env|sim|game|world).*"
OTHER_CLASSES = (
    r".*(Agent|Actor|Algorithm|Buffer|Controller|Learner|Model|Module|Noise|Optimizer|Policy"
    r"|Profiler|Runner|Schedule|Scheduler|Trainable|Trainer)"
)
STEP_METHODS = ("step", "step_wait", "wait_step", "wait_step_at")
SEND_METHODS = ("step_async", "async_step", "async_step_at")  # Timed as a step, but not counted.
RESET_METHODS = ("reset", "reset_async", "reset_wait")
RENDER_METHODS = ("render",)

ANY = ".*"
# The script's own functions, by their names. Those that go on to step an env are not judged so.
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

# Called in the same statement as the update, these are part of it. Other functions are not.
UPDATE_HELPERS = r"(?i).*(gae|advantage|return|discount|sample|batch|loss|target).*"
VECTOR_MODULES = r".*\.(vec_env|vector)\..*"  # Their time is spent once for each batch.
# A sleep on a line, or in a function, that has one of these words holds a frame rate.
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
        has_late_sensors=True,
        steps=("carla:World.tick", "carla:World.wait_for_tick"),
        name="carla",
    ),
    Library(
        "mlagents_envs.environment", {CLOSING: "close"}, decisions=_unity_decisions, name="mlagents"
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
        plain_wrappers=("DummyVecEnv", "Monitor"),  # VecEnv.step is around both.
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
    Library("outpace.planner", {STARTING: ANY}),
    Library(r"outpace\.(algorithms|collect)\.factory", {STARTING: ANY}),
    Library(r"outpace\.(run|training\.run_writer)", {LOGGING: ANY}),
    Library("outpace.evaluation.episodes", {EVALUATING: ANY}),
    Library(r"outpace\.(processes|tools\.vector)", {MESSAGING: ANY}),
    Library(r"outpace\.collect\.(env_workers|worker_pool|actor_pool)", {MESSAGING: ANY}),
    Library("outpace_worker.ipc.connection", {MESSAGING: ANY}),
    Library("outpace_worker.ipc.main", {SERVING: "run"}),
)
# The packages whose presence changes what a call means, or which fix is given.
PACKAGES = sorted(
    {re.split(r"[|.]", each.modules)[0] for each in LIBRARIES if each.calls or each.name}
)


@lru_cache(maxsize=4096)
def covering(module: str) -> list[Library]:
    return [each for each in LIBRARIES if re.fullmatch(rf"({each.modules})(\..*)?", module)]

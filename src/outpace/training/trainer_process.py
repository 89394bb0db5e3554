"""The process in which the `train` and `resume` commands do their work."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from outpace.processes import trainer_state
from outpace.processes.process_tree import tag_variable
from outpace.utils import logs
from outpace.utils.console import FAILED, run_and_exit, status_of_training
from outpace.utils.signals import expect_repeats
from outpace_worker.std_streams import guard_streams

if TYPE_CHECKING:
    from outpace.run.summary import Run
    from outpace.training.seeds import Group

_PR_SET_PDEATHSIG = 1


def main(handle: str, size: str) -> NoReturn:
    """Started by `parent_process.py`, with the file that the two share."""
    expect_repeats()
    descriptor = int(handle)
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDWR)
    os.set_inheritable(descriptor, False)
    shared = trainer_state.SharedState(descriptor, int(size))
    trainer_state.attach(shared)
    state = shared.read()
    exit_with_parent(state["parent"])
    faulthandler.enable(descriptor, all_threads=False)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, descriptor, all_threads=False)
    sys.argv[:] = state["argv"]
    os.environ.update(tag_variable(state["tag"]))
    guard_streams()
    try:
        run(state["command"], state)
    except BaseException as error:  # An exit through Python is not a crash.
        trainer_state.report(status=error.code if isinstance(error, SystemExit) else FAILED)
        raise


def run(command: dict[str, Any], state: dict[str, Any]) -> NoReturn:
    """`state` is what the parent process knows, if there is one."""

    def work() -> Run | Group:
        from outpace.training import api
        from outpace.training.session import Restart, SessionOptions
        from outpace.training.user_settings import merge_settings

        began = state.get("began", command["began"])
        options = SessionOptions(began, command["watch"], has_crashed=bool(state.get("crashes")))
        with logs.showing():
            if session := state.get("session"):
                saved = state["saved"]
                restart = Restart(session["seconds"], saved["restarts"], saved["stopped_by"])
                options = options._replace(restart=restart)
                return api.resume_after_crash(saved["run"], session["planned"], options)
            user_settings = merge_settings(*command["settings"])
            if "run" in command:
                return api.resume_run(command["run"], user_settings, options)
            return api.start(user_settings, command["out"], command["resume"], options)

    run_and_exit(work, command["json"], status_of_training)


def exit_with_parent(parent_pid: int) -> None:
    """So that `kill -9` of the command leaves no trainer."""
    if sys.platform == "linux":  # This works even while an env holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            os._exit(FAILED)
    else:
        parent = psutil.Process(parent_pid)
        threading.Thread(target=_exit_after, args=[parent], daemon=True).start()


def _exit_after(process: psutil.Process) -> None:
    process.wait()
    os._exit(FAILED)

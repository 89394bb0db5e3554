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
from outpace.processes.process_tree import marking_variable
from outpace.utils import logs
from outpace.utils.console import FAILED, conclude, status_of_training
from outpace.utils.signals import expect_repeats
from outpace_worker.std_streams import guard_streams

if TYPE_CHECKING:
    from outpace.run.summary import Run

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, size: int) -> NoReturn:
    """Started by `supervisor.py`, with the file that the two share."""
    expect_repeats()
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDWR)
    os.set_inheritable(descriptor, False)
    shared = trainer_state.SharedState(descriptor, size)
    trainer_state.attach(shared)
    state = shared.read()
    _end_with(state["supervisor"])
    faulthandler.enable(descriptor, all_threads=False)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, descriptor, all_threads=False)
    sys.argv[:] = state["argv"]
    os.environ.update(marking_variable(state["mark"]))
    guard_streams()
    try:
        run(state["command"], state)
    except BaseException as error:  # Python's own ways out are not crashes.
        trainer_state.report(status=error.code if isinstance(error, SystemExit) else FAILED)
        raise


def run(command: dict[str, Any], state: dict[str, Any]) -> NoReturn:
    """`state` is what the supervisor knows, if there is one."""

    def work() -> Run:
        from outpace.training import api
        from outpace.training.session import Restart, SessionOptions
        from outpace.training.settings import merge_settings

        began = state.get("began", command["began"])
        launch = SessionOptions(began, command["watch"], has_crashed=bool(state.get("crashes")))
        with logs.showing():
            if session := state.get("session"):
                saved = state["saved"]
                restart = Restart(session["seconds"], saved["restarts"], saved["stopped_by"])
                launch = launch._replace(restart=restart)
                return api.after_a_crash(saved["run"], session["planned"], launch)
            given = merge_settings(*command["settings"])
            if "run" in command:
                return api.resume_run(command["run"], given, launch)
            return api.start(given, command["out"], command["resume"], launch)

    conclude(work, command["json"], status_of_training)


def _end_with(supervisor: int) -> None:
    """So that `kill -9` of the command leaves no trainer."""
    if sys.platform == "linux":  # This works even while an env holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor:
            os._exit(FAILED)
    else:
        parent = psutil.Process(supervisor)
        threading.Thread(target=_exit_after, args=[parent], daemon=True).start()


def _exit_after(process: psutil.Process) -> None:
    process.wait()
    os._exit(FAILED)

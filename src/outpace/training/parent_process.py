"""Run `train` and `resume` in a child process, and start that again if it crashes.

Under `inline` the env is in the trainer's process, and takes the trainer with it when it crashes.
This parent imports little, since the trainer waits for it to start.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from time import perf_counter
from typing import IO, Any, NoReturn

from outpace.processes import faults
from outpace.processes.restart_policy import RestartPolicy
from outpace.processes.trainer_state import SharedState
from outpace.run import journal
from outpace.utils import logs
from outpace.utils.console import fail
from outpace.utils.python_command import python_command
from outpace.utils.signals import outliving_the_console, stop_signals
from outpace_worker.errors import Fault, OutpaceError, WorkerTraceback

_REPORT_BYTES = 8192  # Room for what the trainer adds to its command, which includes a path.
_TICK_SECONDS = 1.0  # Ticks are counted, so that time while the job is suspended is not.
_STACK_SECONDS = 0.2
_SHOW_CURSOR = "\x1b[?25h"  # The progress bar hides it.


def supervise(command: dict[str, Any]) -> NoReturn:
    """`command` is for `trainer_process.run`. It exits with the trainer's status."""
    with tempfile.TemporaryFile(buffering=0) as file:
        try:
            # The trainer hears of a closed console itself, and ends when this process does.
            with logs.showing(), outliving_the_console(lambda: None):
                status = _Parent(command, file).run()
        except (OutpaceError, KeyboardInterrupt) as error:
            fail(error, sys.stdout if command["json"] else None)
    if status < 0:  # Whoever started us should see the same signal.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def supervise_seed(command_as_json: str) -> NoReturn:
    """The process of one of `--seeds`."""
    from outpace.training.trainer_process import exit_with_parent

    command = json.loads(command_as_json)
    exit_with_parent(command["parent"])
    del sys.argv[1:]
    supervise(command | {"began": perf_counter()})


def _describe_restart(saved: dict[str, Any] | None) -> str:
    if saved is None:
        return "Starting it again."
    if saved["stopped_by"]:
        return "The run had ended, and is saved."
    return f"Starting it again from step {saved['steps']:,}."


class _Parent:
    def __init__(self, command: dict[str, Any], file: IO[bytes]) -> None:
        self._file, self._size = file, len(json.dumps(command)) + _REPORT_BYTES
        file.write(bytes(self._size))
        self._state = SharedState(file.fileno(), self._size)
        self._tag = (1 << 61) + secrets.randbits(60)  # What the trainer starts inherits it.
        self._state.update(
            command=command, argv=sys.argv, parent=os.getpid(), tag=self._tag, crashes=0
        )
        self._trainer: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []
        self._restart_policy, self._faults = RestartPolicy(), faults.FaultLog()

    def run(self) -> int:
        for number in stop_signals():
            signal.signal(number, self._forward_signal)
        while not self._signals:
            status, is_hung = self._run_trainer()
            state = self._state.read()
            if "status" in state:  # It finished, even if it then crashed while exiting.
                return int(state["status"])
            if -status in (*stop_signals(), getattr(signal, "SIGQUIT", None)):
                return status  # It was told to stop before it had anything to save.
            self._recover(state, status, is_hung)
        raise KeyboardInterrupt

    def _forward_signal(self, number: int, _: object) -> None:
        self._signals.append(number)
        if self._trainer and os.name == "posix":  # On Windows, Ctrl-C has reached it already.
            self._trainer.send_signal(number)

    def _run_trainer(self) -> tuple[int, bool]:
        """Its exit status, and whether it was killed because a step hung."""
        handle = self._file.fileno()
        os.set_inheritable(handle, True)
        if sys.platform == "win32":
            import msvcrt

            handle = msvcrt.get_osfhandle(handle)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        main = "outpace.training.trainer_process:main"
        arguments = python_command(main, handle, self._size, flags=flags)
        # It keeps our terminal and descriptors, for a debugger and for `--config <(...)`.
        trainer = self._trainer = subprocess.Popen(arguments, close_fds=False)
        for number in self._signals[:1]:  # It came while the process was being started.
            self._forward_signal(number, None)
        has_ended, is_hung = threading.Event(), threading.Event()
        watch = threading.Thread(target=self._kill_if_hung, args=(trainer, has_ended, is_hung))
        watch.start()
        status = trainer.wait()
        has_ended.set()
        watch.join()
        return status, is_hung.is_set()

    def _kill_if_hung(
        self, trainer: subprocess.Popen[bytes], has_ended: threading.Event, is_hung: threading.Event
    ) -> None:
        ticks = 0
        while ticks * _TICK_SECONDS < faults.STEP_TIMEOUT:
            if has_ended.wait(_TICK_SECONDS):
                return
            ticks = ticks + 1 if self._is_stuck() else 0
        is_hung.set()
        if hasattr(signal, "SIGUSR2"):  # It writes its stack.
            trainer.send_signal(signal.SIGUSR2)
            has_ended.wait(_STACK_SECONDS)
        trainer.kill()

    def _is_stuck(self) -> bool:
        """A user who asks for `inline` may be in a debugger, so then only `render()` is timed."""
        if not self._state.is_in_the_same_step():
            return False
        try:
            state = self._state.read()
            marker = Path(state["saved"]["rendering"])
            return state["session"]["may_use_workers"] or marker.read_bytes() == b"\1"
        except (OSError, ValueError, KeyError):  # It has never rendered, or is writing its state.
            return False

    def _recover(self, state: dict[str, Any], status: int, is_hung: bool) -> None:
        """Report the crash and prepare the next start, or raise if that is of no use."""
        from outpace.processes import process_tree

        if sys.stderr.isatty():
            logs.print_line(_SHOW_CURSOR)
        process_tree.end([], {self._tag}, 0)  # A simulator may hold a port that a new env needs.
        hang = Fault(Fault.HUNG, f"a step took over {faults.STEP_TIMEOUT:g} s") if is_hung else None
        fault = faults.with_exit_status(hang, status, whole_stack := self._take_stack())
        stack = fault.stack or whole_stack  # With no frame of the env's, the fault may be ours.
        saved = state.get("saved")
        if self._signals:
            reason_to_stop = "The run was ending."
        elif saved and saved["stopped_by"] == "error":
            reason_to_stop = "The run had failed already, and is saved."
        elif saved:
            reason_to_stop = self._reason_to_give_up(state["session"], saved, fault)
        else:
            reason_to_stop = "It did so twice before training began." if state["crashes"] else ""
        cause = f"The trainer: {fault.problem}. {reason_to_stop or _describe_restart(saved)}"
        if saved:
            with contextlib.suppress(OSError):
                path = Path(saved["journal"])
                journal.append(path, journal.FAULT, saved["steps"], cause=cause, stack=stack)
                if reason_to_stop and not self._signals:
                    journal.append(path, journal.ERROR, saved["steps"], cause=cause)
            self._state.update(saved=saved | {"restarts": saved["restarts"] + 1})
        if reason_to_stop and not self._signals:
            raise OutpaceError(cause) from WorkerTraceback(stack) if stack else None
        self._faults.warn(cause, stack)
        self._state.memory[0] = 0
        self._state.update(crashes=state["crashes"] + 1, began=perf_counter())

    def _reason_to_give_up(
        self, session: dict[str, Any], saved: dict[str, Any], fault: Fault
    ) -> str:
        """Progress is judged by what the trainer has saved, since nothing else survives it."""
        if saved["episodes"] > session["episodes"]:
            self._restart_policy.note_episode_end(0)
        self._restart_policy.add_fault(saved["steps"] - session["steps"], session["envs"])
        self._state.update(session=session | {key: saved[key] for key in ("steps", "episodes")})
        return self._restart_policy.reason_to_give_up(fault)

    def _take_stack(self) -> str:
        self._file.seek(self._size)
        stack = self._file.read().decode(errors="replace")
        self._file.truncate(self._file.seek(self._size))
        start_frame = '  File "<string>", line 1 in <module>'  # The code after `python -c`.
        return stack.partition(start_frame)[0].strip()

"""Stop the Animal-AI player's log from filling the disk.

The player writes a CSV row for each physics tick, about 0.7 GB per million steps, and has no option
to turn that off.
"""

from __future__ import annotations

import contextlib
import glob
import os

LOG_FOLDER = "ObservationLogs"  # Beside the player.


def discard_logs(player_pid: int) -> None:
    """Delete and empty the logs that this process or its children have open, and no others.

    Only Linux lists a process's files, and lets one be emptied after it has been deleted.
    """
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            # The player leads a session.
            if os.getsid(int(os.path.basename(process))) == player_pid:
                for descriptor in glob.glob(f"{process}/fd/*"):
                    _discard_if_a_log(descriptor)


def _discard_if_a_log(descriptor: str) -> None:
    with contextlib.suppress(OSError):  # The file may have been closed or deleted since.
        path = os.readlink(descriptor)
        if os.path.basename(os.path.dirname(path)) == LOG_FOLDER:
            os.truncate(descriptor, 0)
            os.unlink(path)

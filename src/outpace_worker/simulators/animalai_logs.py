"""Keep the Animal-AI player's own log from filling the disk.

It writes a CSV row for each physics tick, about 0.7 GB for a million steps, and has no switch.
"""

from __future__ import annotations

import contextlib
import glob
import os

FOLDER = "ObservationLogs"  # Beside the player.


def discard_logs(player: int) -> None:
    """Delete and empty the logs that this process or its children have open, and no others.

    Only Linux lists a process's files, and lets one be emptied after it has been deleted.
    """
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(os.path.basename(process))) == player:  # It leads a session.
                for descriptor in glob.glob(f"{process}/fd/*"):
                    _discard_if_a_log(descriptor)


def _discard_if_a_log(descriptor: str) -> None:
    with contextlib.suppress(OSError):  # It may have been closed or deleted meanwhile.
        path = os.readlink(descriptor)
        if os.path.basename(os.path.dirname(path)) == FOLDER:
            os.truncate(descriptor, 0)
            os.unlink(path)

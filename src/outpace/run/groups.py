"""Find the runs that a user names, for `compare` and `watch`. Seeds of one folder are a group."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from outpace.run.folder import RunFolder
from outpace_worker.errors import UsageError


def find_groups(paths: Iterable[str | os.PathLike[str]]) -> dict[str, list[RunFolder]]:
    """Each name is the shortest end of a path that tells it from the others."""
    folders = list({folder.path: folder for folder in map(RunFolder, paths)}.values())
    depth = next(
        depth
        for depth in range(1, 2 + max(len(folder.path.parts) for folder in folders))
        if len({folder.path.parts[-depth:] for folder in folders}) == len(folders)
    )
    return {Path(*each.path.parts[-depth:]).as_posix(): _runs_in(each) for each in folders}


def _runs_in(folder: RunFolder) -> list[RunFolder]:
    if folder.holds_a_run():
        return [folder]
    if seeds := folder.seeds():
        return seeds
    if any(folder.path.glob("*/config.yaml")):
        raise UsageError(f"{folder.path} holds runs. To see them all, name {folder.path}/*")
    folder.settings()  # This raises if the folder is not a run.
    return [folder]

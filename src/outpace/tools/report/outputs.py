"""Write a report, a plot or a policy to the file that an option names."""

from __future__ import annotations

import os
from pathlib import Path

from outpace.utils.files import refuse_to_overwrite, replace_file
from outpace_worker.errors import UsageError

# For each option, text that its reports contain. An earlier report may be overwritten.
_SIGNATURES = {
    "--html": b"<title>Outpace ",
    "--json": b'\n  "exit_status": ',
    "--trace": b'"otherData": {"format": ',
}


class ReportFile:
    def __init__(self, path: str | os.PathLike[str], option: str, example: str) -> None:
        """Check the path now, so that a bad one fails before a long measurement."""
        # The path is made absolute because an env may change the working directory.
        self.path, self._option = Path(path).expanduser().absolute(), option
        if self.path.is_dir():
            raise UsageError(
                f"{self.path} is a folder. Give {option} a file name, such as {example}."
            )
        if not self.path.is_relative_to("/dev"):  # A device is appended to, and not replaced.
            refuse_to_overwrite(self.path, _SIGNATURES[option], option)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                target = Path(os.path.realpath(self.path))  # Do not delete a symlink below.
                target.touch()
                target.unlink()
        except OSError as error:
            raise _unwritable(self.path, self._option, error) from None

    def write(self, text: str) -> None:
        try:
            if self.path.is_symlink() or (self.path.exists() and not self.path.is_file()):
                with self.path.open("ab" if self.path.is_relative_to("/dev") else "wb") as file:
                    file.write(text.encode(errors="backslashreplace"))
            else:
                replace_file(self.path, text)
        except OSError as error:
            raise _unwritable(self.path, self._option, error) from None


def write_output(path: Path, data: bytes, option: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, data)
    except OSError as error:
        raise _unwritable(path, option, error) from None


def _unwritable(path: Path, option: str, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror}. Choose another {option}.")

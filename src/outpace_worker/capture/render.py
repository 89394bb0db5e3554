"""Get a picture from an env's `render()`, or a reason why there is none."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from copy import copy as shallow_copy
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from outpace_worker.envs.compat import method_of, parameters_of, unwrapped
from outpace_worker.envs.seeds import save_globals

_MODE = "rgb_array"
_NO_METHOD = "The env has no render() method. Give it one that returns an RGB array."
_NOT_NATIVE = "The id's own vector env does not render. Use --set native_vector=false."
_TRY_THE_MODE = " It may need to be made for this: --env-arg render_mode=rgb_array."
_CRASHED = "render() crashed or hung its process, so it is no longer called."

_SCREENS = {"DISPLAY", "WAYLAND_DISPLAY"}
_FOR_ANY_RENDERER = {"SDL_NO_SIGNAL_HANDLERS": "1", "SDL_AUDIODRIVER": "dummy"}
# MuJoCo and pygame try a window first, and with no screen that fails for good, or noisily.
_WITHOUT_A_SCREEN = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"}


class _NoScene(Exception):
    pass


class Renderer:
    """After one failure it stops asking, so that a broken `render()` costs nothing."""

    def __init__(self, envs: Sequence[Any], is_vector: bool, is_native: bool, marker: Path) -> None:
        """`envs` has an env for each copy, or else one vector env."""
        self.why_not = ""
        inner = getattr(unwrapped(envs[0]), "envs", None) if is_vector else None
        self._envs, self._is_vector = inner or envs, is_vector and not inner
        self._is_native, self._marker = is_native, marker
        self._twins: dict[int, _Twin | None] = {}
        self._has_rendered = False
        # Set while it renders. If that is fatal, the process's replacement must not die of it too.
        self._mark: Any = bytearray(1)

    @property
    def declared_fps(self) -> float | None:
        metadata = _metadata(self._envs[0])
        fps = metadata.get("render_fps") or metadata.get("video.frames_per_second")
        return float(fps) if isinstance(fps, (int, float, np.number)) and fps > 0 else None

    def picture(self, instance: int, keeps_generators: bool) -> np.ndarray[Any, Any] | None:
        if self.why_not:
            return None
        restore = save_globals() if keeps_generators else None
        try:
            with contextlib.nullcontext() if self._has_rendered else self._first_time():
                self._mark[0] = 1
                drawn = (
                    self._one_of_all(instance) if self._is_vector else _render(self._envs[instance])
                )
                return _as_picture(drawn)
        except _NoScene as reason:
            is_missing = self._is_native and str(reason) == _NO_METHOD
            self.why_not = _NOT_NATIVE if is_missing else str(reason)
        except (Exception, SystemExit) as error:
            self.why_not = (
                f"render() raised {type(error).__name__}: {str(error)[:300].rstrip('.')}."
            )
            if not self._has_rendered and getattr(self._envs[0], "render_mode", _MODE) is None:
                self.why_not += _TRY_THE_MODE
        finally:
            self._mark[0] = 0
            if restore:
                restore()
        return None

    def close(self) -> None:
        self._mark = bytearray(1)  # Windows cannot delete a file that is mapped.

    @contextlib.contextmanager
    def _first_time(self) -> Iterator[None]:
        if not isinstance(self._mark, mmap.mmap):  # Or another thread is rendering already.
            self._map_the_mark()
        has_no_screen = sys.platform == "linux" and not _SCREENS & set(os.environ)
        wanted = {**_FOR_ANY_RENDERER, **(_WITHOUT_A_SCREEN if has_no_screen else {})}
        lent = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(lent)
        try:
            yield
            self._has_rendered = True
        finally:
            for name in lent:
                os.environ.pop(name, None)

    def _map_the_mark(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._marker.open("a+b") as file:
            file.write(b"" if file.tell() else b"\0")  # Not a hole, which a full disk cannot fill.
            file.flush()
            mark = mmap.mmap(file.fileno(), 1)
            if mark[0]:
                raise _NoScene(_CRASHED)
            self._mark = mark

    def _one_of_all(self, instance: int) -> Any:
        twin = self._twins.get(instance)
        if twin:
            return twin.render()
        pictures = _render(self._envs[0])
        if pictures is None or len(pictures) != self._envs[0].num_envs:
            raise _NoScene("The vector env's render() must return a picture for each copy.")
        picture = np.array(pictures[instance])
        # A twin that could only ever draw the first copy must not pass for another.
        is_telling = instance == 0 or not np.array_equal(picture, pictures[0])
        if self._is_native and instance not in self._twins and is_telling:
            self._twins[instance] = _Twin.that_draws(picture, unwrapped(self._envs[0]), instance)
        return picture


class _Twin:
    """A native vector env draws all its copies at once. This one holds the arrays of just one."""

    def __init__(self, env: Any, instance: int, axis: int) -> None:
        self._env, self._instance, self._axis = env, instance, axis
        self._twin = shallow_copy(env)
        self._twin.num_envs, self._twin.closed = 1, True  # So it never closes what they share.

    @classmethod
    def that_draws(cls, picture: np.ndarray[Any, Any], env: Any, instance: int) -> _Twin | None:
        for axis in (-1, 0):
            with contextlib.suppress(Exception):
                twin = cls(env, instance, axis)
                if np.array_equal(twin.render(), picture):
                    return twin
        return None

    def render(self) -> Any:
        for name, value in vars(self._env).items():
            shape = value.shape if isinstance(value, np.ndarray) else ()
            if shape and shape[self._axis] == self._env.num_envs:
                setattr(self._twin, name, value.take([self._instance], self._axis))
        return _render(self._twin)[0]


def _render(env: Any) -> Any:
    render, base = method_of(env, "render"), unwrapped(env)
    mode, metadata = getattr(env, "render_mode", None), _metadata(env)
    modes = metadata.get("render_modes") or metadata.get("render.modes") or ()
    if render is None:
        raise _NoScene(_NO_METHOD)
    if mode is not None and "array" not in str(mode):
        raise _NoScene(f"The env's render_mode is {mode!r}. Make it with render_mode='{_MODE}'.")
    if mode is None and modes and _MODE not in modes:
        raise _NoScene(f"The env renders only as {', '.join(map(str, modes))}, not as {_MODE}.")
    try:
        if mode is None and "mode" in parameters_of(getattr(base, "render", render)):
            return render(mode=_MODE)
        with _in_the_mode(base) if mode is None and modes else contextlib.nullcontext():
            drawn = render()
    except NotImplementedError:
        raise _NoScene(_NO_METHOD) from None
    return drawn[-1] if str(mode).endswith("_list") else drawn


@contextlib.contextmanager
def _in_the_mode(env: Any) -> Iterator[None]:
    """Only for the call, since some envs draw at every step once they have a mode."""
    env.render_mode = _MODE
    try:
        yield
    finally:
        env.render_mode = None


def _as_picture(drawn: Any) -> np.ndarray[Any, Any]:
    picture = np.asarray(drawn)
    if picture.ndim == 3 and picture.shape[0] in (1, 3, 4) and picture.shape[2] > 4:
        picture = picture.transpose(1, 2, 0)
    is_image = picture.ndim == 2 or (picture.ndim == 3 and picture.shape[2] in (1, 3, 4))
    if not picture.ndim and picture.item() is None:
        raise _NoScene(f"render() returned None, and not an RGB array.{_TRY_THE_MODE}")
    if not (is_image and picture.size and picture.dtype.kind in "biuf"):
        found = f"an array of shape {picture.shape}" if picture.ndim else f"{drawn!r:.60}"
        raise _NoScene(f"render() returned {found}. Return an array: height, width, 3 colours.")
    return np.array(picture, order="C")  # The env may draw into the same one again.


def _metadata(env: Any) -> Mapping[str, Any]:
    metadata = getattr(env, "metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}

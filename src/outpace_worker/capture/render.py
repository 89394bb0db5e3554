"""Get an image from an env's `render()`, or the reason why there is none."""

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
_NOT_NATIVE = "The native vector env does not render. Use --set native_vector=false."
_MODE_HINT = " The env may need --env-arg render_mode=rgb_array."
_CRASHED = "render() crashed or hung its process, so it is no longer called."

_DISPLAY_VARIABLES = {"DISPLAY", "WAYLAND_DISPLAY"}
_RENDER_VARIABLES = {"SDL_NO_SIGNAL_HANDLERS": "1", "SDL_AUDIODRIVER": "dummy"}
# MuJoCo and pygame try to open a window first. With no display they fail or print errors.
_HEADLESS_VARIABLES = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"}


class _CannotRender(Exception):
    """The message tells the user why."""


class Renderer:
    """Calls `render()` until its first failure, so that a broken one costs nothing afterwards."""

    def __init__(self, envs: Sequence[Any], is_vector: bool, is_native: bool, marker: Path) -> None:
        """`envs` holds one env for each instance, or a single vector env."""
        self.render_problem = ""  # Why the env cannot render.
        inner = getattr(unwrapped(envs[0]), "envs", None) if is_vector else None
        self._envs, self._is_vector = inner or envs, is_vector and not inner
        self._is_native, self._marker_path = is_native, marker
        self._views: dict[int, _InstanceView | None] = {}
        self._has_rendered = False
        # The marker is 1 during `render()`. After a crash there, the next process skips the call.
        self._marker: Any = bytearray(1)

    @property
    def declared_fps(self) -> float | None:
        metadata = _metadata(self._envs[0])
        fps = metadata.get("render_fps") or metadata.get("video.frames_per_second")
        return float(fps) if isinstance(fps, (int, float, np.number)) and fps > 0 else None

    def render(self, instance: int, preserve_rng: bool) -> np.ndarray[Any, Any] | None:
        if self.render_problem:
            return None
        restore_rng = save_globals() if preserve_rng else None
        try:
            with contextlib.nullcontext() if self._has_rendered else self._first_render():
                self._marker[0] = 1
                if self._is_vector:
                    return _to_image(self._render_from_vector_env(instance))
                return _to_image(_render(self._envs[instance]))
        except _CannotRender as reason:
            is_missing = self._is_native and str(reason) == _NO_METHOD
            self.render_problem = _NOT_NATIVE if is_missing else str(reason)
        except (Exception, SystemExit) as error:
            self.render_problem = (
                f"render() raised {type(error).__name__}: {str(error)[:300].rstrip('.')}."
            )
            if not self._has_rendered and getattr(self._envs[0], "render_mode", _MODE) is None:
                self.render_problem += _MODE_HINT
        finally:
            self._marker[0] = 0
            if restore_rng:
                restore_rng()
        return None

    def close(self) -> None:
        self._marker = bytearray(1)  # Windows cannot delete a file that is mapped.

    @contextlib.contextmanager
    def _first_render(self) -> Iterator[None]:
        """Map the marker, and set the variables that renderers read when they start."""
        if not isinstance(self._marker, mmap.mmap):  # Another thread may have mapped it already.
            self._map_marker()
        is_headless = sys.platform == "linux" and not _DISPLAY_VARIABLES & set(os.environ)
        variables = {**_RENDER_VARIABLES, **(_HEADLESS_VARIABLES if is_headless else {})}
        added = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
            self._has_rendered = True
        finally:
            for name in added:
                os.environ.pop(name, None)

    def _map_marker(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._marker_path.open("a+b") as file:
            if not file.tell():
                file.write(b"\0")  # On a full disk, writing to a mapped sparse file would crash.
            file.flush()
            marker = mmap.mmap(file.fileno(), 1)
            if marker[0]:
                raise _CannotRender(_CRASHED)
            self._marker = marker

    def _render_from_vector_env(self, instance: int) -> Any:
        view = self._views.get(instance)
        if view:
            return view.render()
        images = _render(self._envs[0])
        if images is None or len(images) != self._envs[0].num_envs:
            raise _CannotRender("The vector env's render() must return an image for each instance.")
        image = np.array(images[instance])
        # A view might always draw instance 0, so check it only against an image that differs.
        is_distinct = instance == 0 or not np.array_equal(image, images[0])
        if self._is_native and instance not in self._views and is_distinct:
            self._views[instance] = _InstanceView.matching(
                image, unwrapped(self._envs[0]), instance
            )
        return image


class _InstanceView:
    """Renders one instance of a native vector env, whose own `render()` draws all of them.

    The view is a shallow copy of the env that holds only that instance's slice of each array.
    """

    def __init__(self, env: Any, instance: int, axis: int) -> None:
        self._env, self._instance, self._axis = env, instance, axis
        self._copy = shallow_copy(env)
        self._copy.num_envs = 1
        self._copy.closed = True  # The copy must never close what it shares with the env.

    @classmethod
    def matching(cls, image: np.ndarray[Any, Any], env: Any, instance: int) -> _InstanceView | None:
        """Return a view that renders exactly `image`, if there is one."""
        for axis in (-1, 0):
            with contextlib.suppress(Exception):
                view = cls(env, instance, axis)
                if np.array_equal(view.render(), image):
                    return view
        return None

    def render(self) -> Any:
        for name, value in vars(self._env).items():
            shape = value.shape if isinstance(value, np.ndarray) else ()
            if shape and shape[self._axis] == self._env.num_envs:
                setattr(self._copy, name, value.take([self._instance], self._axis))
        return _render(self._copy)[0]


def _render(env: Any) -> Any:
    render, base = method_of(env, "render"), unwrapped(env)
    mode, metadata = getattr(env, "render_mode", None), _metadata(env)
    modes = metadata.get("render_modes") or metadata.get("render.modes") or ()
    if render is None:
        raise _CannotRender(_NO_METHOD)
    if mode is not None and "array" not in str(mode):
        raise _CannotRender(
            f"The env's render_mode is {mode!r}. Make it with render_mode='{_MODE}'."
        )
    if mode is None and modes and _MODE not in modes:
        raise _CannotRender(
            f"The env renders only as {', '.join(map(str, modes))}, not as {_MODE}."
        )
    try:
        if mode is None and "mode" in parameters_of(getattr(base, "render", render)):
            return render(mode=_MODE)
        with _temporary_render_mode(base) if mode is None and modes else contextlib.nullcontext():
            result = render()
    except NotImplementedError:
        raise _CannotRender(_NO_METHOD) from None
    return result[-1] if str(mode).endswith("_list") else result


@contextlib.contextmanager
def _temporary_render_mode(env: Any) -> Iterator[None]:
    """Set the mode only for the call, since some envs render at every step once they have one."""
    env.render_mode = _MODE
    try:
        yield
    finally:
        env.render_mode = None


def _to_image(result: Any) -> np.ndarray[Any, Any]:
    image = np.asarray(result)
    if image.ndim == 3 and image.shape[0] in (1, 3, 4) and image.shape[2] > 4:
        image = image.transpose(1, 2, 0)
    is_image = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))
    if not image.ndim and image.item() is None:
        raise _CannotRender(f"render() returned None, and not an RGB array.{_MODE_HINT}")
    if not (is_image and image.size and image.dtype.kind in "biuf"):
        found = f"an array of shape {image.shape}" if image.ndim else f"{result!r:.60}"
        raise _CannotRender(f"render() returned {found}. Return a (height, width, 3) array.")
    return np.array(image, order="C")  # Copy, since the env may reuse its array.


def _metadata(env: Any) -> Mapping[str, Any]:
    metadata = getattr(env, "metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}

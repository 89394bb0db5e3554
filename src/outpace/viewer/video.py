"""Write frames to an MP4 or a GIF as they come. The file appears only when it is whole."""

from __future__ import annotations

import contextlib
import importlib.util
import shutil
from fractions import Fraction
from pathlib import Path
from typing import Protocol

import cv2
from PIL import GifImagePlugin, Image

from outpace.viewer.draw import Picture
from outpace.viewer.mailbox import Values
from outpace.viewer.video_frame import VideoFrame
from outpace_worker.capture.queue import FrameBatch
from outpace_worker.spec import Spec

SUFFIXES = (".mp4", ".gif")
SIGNATURE = b"Made by Outpace"  # In a part of the file that players skip.
_LEAST_GIF_DELAY = 2  # In hundredths of a second. Browsers take anything less for ten.


class _Encoder(Protocol):
    def add(self, picture: Picture) -> None: ...

    def close(self) -> None: ...


class Video:
    def __init__(self, path: Path, spec: Spec, scratch: Path | None = None) -> None:
        self.path = path
        self._partial = (scratch or path.parent) / f".{path.stem}.partial{path.suffix}"
        self._montage = VideoFrame(spec)
        self._encoder: _Encoder | None = None

    def add(self, frame_batch: FrameBatch, values: Values) -> None:
        for frame, value in zip(frame_batch.frames, values.values, strict=True):
            if frame_batch.has_missed_the_scene_of(frame):
                continue
            picture = self._montage.of(frame, value)
            if self._encoder is None:
                self._encoder = _encoder_for(self._partial, frame_batch.own_fps, picture)
            self._encoder.add(picture)

    def finish(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.close()
            if not isinstance(encoder, _Gif):
                with self._partial.open("ab") as file:
                    file.write((8 + len(SIGNATURE)).to_bytes(4, "big") + b"free" + SIGNATURE)
            shutil.move(self._partial, self.path)

    def discard(self) -> None:
        encoder, self._encoder = self._encoder, None
        with contextlib.suppress(Exception):  # Whatever went wrong before is the error to tell.
            if encoder:
                encoder.close()
        self._partial.unlink(missing_ok=True)


def _encoder_for(path: Path, fps: float, first: Picture) -> _Encoder:
    if path.suffix.lower() == ".gif":
        return _Gif(path, fps)
    return (_H264 if importlib.util.find_spec("av") else _Mpeg4)(path, fps, first)


class _H264:
    def __init__(self, path: Path, fps: float, first: Picture) -> None:
        import av

        self._frame_of = av.VideoFrame.from_ndarray
        self._file = av.open(str(path), "w", "mp4", options={"movflags": "faststart"})
        rate, options = Fraction(fps).limit_denominator(1000), {"preset": "veryfast", "crf": "20"}
        self._stream = self._file.add_stream("h264", rate, options)
        self._stream.height, self._stream.width = first.shape[:2]
        self._stream.pix_fmt = "yuv420p"
        self._stream.codec_context.thread_count = 1  # Training may be using the other cores.

    def add(self, picture: Picture) -> None:
        self._file.mux(self._stream.encode(self._frame_of(picture, format="rgb24")))

    def close(self) -> None:
        with self._file:
            self._file.mux(self._stream.encode())


class _Mpeg4:
    """OpenCV's own codec, which players know and browsers do not."""

    def __init__(self, path: Path, fps: float, first: Picture) -> None:
        size = first.shape[1], first.shape[0]
        self._writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, size)
        if not self._writer.isOpened():
            raise OSError("OpenCV cannot encode it; `pip install av` may help")

    def add(self, picture: Picture) -> None:
        self._writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()


class _Gif:
    """Frame by frame, since Pillow's `save` holds them all in memory."""

    def __init__(self, path: Path, fps: float) -> None:
        self._file = path.open("wb")
        self._delay, self._owed = 100 / fps, 0.0

    def add(self, picture: Picture) -> None:
        self._owed += self._delay
        delay = max(_LEAST_GIF_DELAY, round(self._owed))
        self._owed = max(self._owed - delay, -1.0)
        image = Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE)
        if not self._file.tell():
            self._file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        chunks = GifImagePlugin.getdata(image, duration=10 * delay, include_color_table=True)
        self._file.writelines(chunks)

    def close(self) -> None:
        with self._file:
            comment = b"!\xfe" + bytes([len(SIGNATURE)]) + SIGNATURE + b"\0"
            self._file.write(comment + b";")

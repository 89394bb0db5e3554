"""Write frames to an MP4 or a GIF as they arrive. The file appears only once it is complete."""

from __future__ import annotations

import contextlib
import shutil
from fractions import Fraction
from pathlib import Path

from PIL import GifImagePlugin, Image

from outpace.viewer.draw import RgbImage
from outpace.viewer.mailbox import FrameValues
from outpace.viewer.policy_frames import PolicyFrames
from outpace.viewer.video_frame import VideoLayout
from outpace_worker.capture.queue import FrameBatch
from outpace_worker.spec import Spec

SUFFIXES = (".mp4", ".gif")
SIGNATURE = b"Made by Outpace"  # Marks a file as safe to overwrite. Players ignore it.
_MIN_GIF_DELAY = 2  # In hundredths of a second. Browsers play a shorter delay as ten.


class Video:
    def __init__(self, path: Path, spec: Spec, temp_folder: Path | None = None) -> None:
        self.path = path
        self._partial = (temp_folder or path.parent) / f".{path.stem}.partial{path.suffix}"
        self._frames = PolicyFrames(spec)
        self._layouts = {name: VideoLayout(own) for name, own in self._frames.specs.items()}
        self._encoder: _H264 | _Gif | None = None

    def add(self, batch: FrameBatch, values: FrameValues) -> None:
        layout = self._layouts[self._frames.policy_of(batch.trajectory)]
        for frame, value in zip(self._frames.of(batch).frames, values.values, strict=True):
            if batch.missed_render(frame):
                continue
            image = layout.draw(frame, value)
            if self._encoder is None:
                path, fps = self._partial, batch.env_fps
                is_gif = path.suffix.lower() == ".gif"
                self._encoder = _Gif(path, fps) if is_gif else _H264(path, fps, image)
            self._encoder.add(image)

    def finish(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.close()
            if not isinstance(encoder, _Gif):
                with self._partial.open("ab") as file:  # Append an MP4 "free" box.
                    file.write((8 + len(SIGNATURE)).to_bytes(4, "big") + b"free" + SIGNATURE)
            shutil.move(self._partial, self.path)

    def discard(self) -> None:
        encoder, self._encoder = self._encoder, None
        with contextlib.suppress(Exception):  # Do not hide the error that led here.
            if encoder:
                encoder.close()
        self._partial.unlink(missing_ok=True)


class _H264:
    def __init__(self, path: Path, fps: float, first: RgbImage) -> None:
        import av

        self._to_av_frame = av.VideoFrame.from_ndarray
        self._file = av.open(str(path), "w", "mp4", options={"movflags": "faststart"})
        rate, options = Fraction(fps).limit_denominator(1000), {"preset": "veryfast", "crf": "20"}
        self._stream = self._file.add_stream("h264", rate, options=options)
        codec = self._stream.codec_context
        codec.height, codec.width = first.shape[:2]
        codec.pix_fmt = "yuv420p"
        codec.thread_count = 1  # Training may be using the other cores.

    def add(self, image: RgbImage) -> None:
        self._file.mux(self._stream.encode(self._to_av_frame(image, format="rgb24")))

    def close(self) -> None:
        with self._file:
            self._file.mux(self._stream.encode())


class _Gif:
    """Writes one frame at a time, since Pillow's `save` holds all frames in memory."""

    def __init__(self, path: Path, fps: float) -> None:
        self._file = path.open("wb")
        self._delay = 100 / fps
        self._remainder = 0.0  # Delays are whole numbers, so carry the rest over.

    def add(self, image: RgbImage) -> None:
        self._remainder += self._delay
        delay = max(_MIN_GIF_DELAY, round(self._remainder))
        self._remainder = max(self._remainder - delay, -1.0)
        indexed = Image.fromarray(image).quantize(method=Image.Quantize.FASTOCTREE)
        if not self._file.tell():
            self._file.writelines(GifImagePlugin.getheader(indexed.copy(), info={"loop": 0})[0])
        chunks = GifImagePlugin.getdata(indexed, duration=10 * delay, include_color_table=True)
        self._file.writelines(chunks)

    def close(self) -> None:
        with self._file:
            comment = b"!\xfe" + bytes([len(SIGNATURE)]) + SIGNATURE + b"\0"
            self._file.write(comment + b";")

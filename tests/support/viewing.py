"""Helpers that watch a run without a browser, start the page's server, and open reports."""

import base64
import contextlib
import http.client
import shutil
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import av
import cv2
import numpy as np
import pytest

from helpers import command, wait_for
from outpace.viewer.feed import Feed
from outpace.viewer.mailbox import Mailbox

NUMBERED_ENVS = str(Path(__file__).with_name("numbered_envs.py"))


def decode_image(text):
    return cv2.imdecode(np.frombuffer(base64.b64decode(text), np.uint8), 1)[:, :, ::-1]


def read_video(path):
    """Return a video's frames as RGB arrays, and its frame rate."""
    with av.open(str(path)) as file:
        rate = file.streams.video[0].average_rate
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], rate


@contextlib.contextmanager
def viewer_of(run, trajectory=0):
    """Yield a list that fills with a trajectory's live frames while the run trains."""
    mailbox, frames, stop = Mailbox(Path(run, ".live").absolute()), [], threading.Event()

    def watch():
        feed, cursor = None, ""
        while not stop.wait(0.05):
            if spec := mailbox.read_spec():
                feed = feed or Feed(mailbox, spec)
                response = feed.frames_after(trajectory, cursor)
                cursor = response["cursor"]
                frames.extend(response["frames"])

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield frames
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def serving(*args):
    """Run a command that serves the page, and yield the page's address and the process."""
    output = Path(f"server-{len(list(Path().glob('server-*')))}.log")
    with output.open("w") as file:
        process = subprocess.Popen(command(*args), stdout=file, stderr=file)
    try:
        wait_for(lambda: "Watch at" in output.read_text() or process.poll() is not None)
        assert process.poll() is None, output.read_text()
        yield output.read_text().split("Watch at ")[1].split()[0], process
    finally:
        process.terminate()
        process.wait(60)


def request(address, path, method="GET", **headers):
    """Send `path` exactly as it is written, and return the status and the body."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(address).netloc)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def report_page(path):
    """Open a report in Chromium, and check that it fetches nothing and fits a phone."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    address, fetched = Path(path).absolute().as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address)
        assert fetched == [address]
        yield page
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

"""A viewer with no browser, and servers to point it at."""

import contextlib
import http.client
import json
import shutil
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest

from helpers import command, wait_for
from outpace.viewer.feed import Feed
from outpace.viewer.mailbox import Mailbox

NUMBERED_ENVS = str(Path(__file__).with_name("numbered_envs.py"))


def unpacked(data):
    """A feed's answer, with its pictures as RGB arrays."""
    at = 4 + int.from_bytes(data[:4], "little")
    answer = json.loads(data[4:at])

    def picture(size):
        nonlocal at
        at += size
        return cv2.imdecode(np.frombuffer(data[at - size : at], np.uint8), 1)[:, :, ::-1]

    for frame in answer["frames"]:
        frame["views"] = {name: picture(size) for name, size in frame["views"]}
        frame["scene"] = frame["scene"] and picture(frame["scene"])
    assert at == len(data)
    return answer


@contextlib.contextmanager
def viewer_of(run, trajectory=0):
    """Gives a list, which fills with that stream's frames while the run trains."""
    mailbox, frames, is_over = Mailbox(Path(run, ".live").absolute()), [], threading.Event()

    def watch():
        feed, cursor = None, ""
        while not is_over.wait(0.05):
            if spec := mailbox.spec():
                feed = feed or Feed(mailbox, spec)
                answer = unpacked(feed.since(trajectory, cursor))
                cursor = answer["cursor"]
                frames.extend(answer["frames"])

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield frames
    finally:
        is_over.set()
        thread.join()


@contextlib.contextmanager
def serving(*args):
    """Runs a command that serves the page, and gives the page's address and the process."""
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


def ask(address, path, method="GET", **headers):
    """The status and the body, with the path sent exactly as it is written."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(address).netloc)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def report_page(path):
    """A report's page, which must fetch nothing and fit a phone."""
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

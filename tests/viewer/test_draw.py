"""How observations are drawn."""

from numbered_envs import MARKUP, Numbered
from outpace.viewer.draw import FrameDrawer
from outpace_worker.capture.queue import Frame
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.resolve import EnvSource


def test_near_depths_are_red_and_far_ones_blue():
    spec = EnvFactory(EnvSource(Numbered, {"camera": True}), Preprocessing(), seed=0).spec
    obs = Numbered(camera=True).reset()[0]
    frame = Frame(0, 0.0, [obs[MARKUP], None, obs["camera"], obs["depth"]], None)
    depth = FrameDrawer(spec).obs_images(frame)["depth"].astype(int)
    (near_red, _, near_blue), (far_red, _, far_blue) = depth[1, 8], depth[14, 8]
    assert near_red - near_blue > 100
    assert far_blue - far_red > 100

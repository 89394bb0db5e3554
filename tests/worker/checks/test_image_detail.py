"""Which frames may be shrunk."""

import numpy as np
import pytest

from outpace_worker.checks.image_detail import loses_much


def frames(draw):
    pictures = np.zeros((6, 192, 192, 1), np.uint8)
    for number, picture in enumerate(pictures):
        draw(picture, number)
    return list(pictures)


def block(picture, number):
    picture[10 + 20 * number :][:25, 40:70] = 255


def stripes(picture, number):
    (picture if number % 2 else picture.swapaxes(0, 1))[60:120:3, 60:120] = 255


def stripes_in_changing_light(picture, number):
    picture[:, 130:] = 40 * number
    stripes(picture, number)


def faint_dot_on_a_background(picture, number):
    picture[100:] = 255
    picture[10 * number, 31] = 30


def blank(picture, number):
    picture[:] = 40 * number


@pytest.mark.parametrize("draw", [stripes, stripes_in_changing_light, faint_dot_on_a_background])
def test_fine_detail_would_be_lost(draw):
    assert loses_much(frames(draw), (64, 64))


@pytest.mark.parametrize("draw", [block, blank])
def test_large_shapes_would_be_kept(draw):
    assert not loses_much(frames(draw), (64, 64))

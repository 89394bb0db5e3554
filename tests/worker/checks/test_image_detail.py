"""Which images can be made smaller without losing detail."""

import numpy as np
import pytest

from outpace_worker.checks.image_detail import loses_detail


def frames(draw):
    images = np.zeros((6, 192, 192, 1), np.uint8)
    for number, image in enumerate(images):
        draw(image, number)
    return list(images)


def block(image, number):
    image[10 + 20 * number :][:25, 40:70] = 255


def stripes(image, number):
    (image if number % 2 else image.swapaxes(0, 1))[60:120:3, 60:120] = 255


def stripes_in_changing_light(image, number):
    image[:, 130:] = 40 * number
    stripes(image, number)


def faint_dot_on_a_background(image, number):
    image[100:] = 255
    image[10 * number, 31] = 30


def blank(image, number):
    image[:] = 40 * number


@pytest.mark.parametrize("draw", [stripes, stripes_in_changing_light, faint_dot_on_a_background])
def test_fine_detail_would_be_lost(draw):
    assert loses_detail(frames(draw), (64, 64))


@pytest.mark.parametrize("draw", [block, blank])
def test_large_shapes_would_be_kept(draw):
    assert not loses_detail(frames(draw), (64, 64))

"""Compare the two back ends, on every device that there is."""

import numpy as np
import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
any_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


def assert_close(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=atol, err_msg=name)

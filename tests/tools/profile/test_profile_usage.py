"""The use of the machine is measured from outside the script."""

import os
import sys
from types import SimpleNamespace

import pytest

from outpace.tools.profile import usage
from outpace.tools.profile.usage import UsageMonitor


def test_threads_that_queue_for_a_core_are_counted(monkeypatch):
    busy = {str(thread): (1.0, 3.0) for thread in range(4)}  # Seconds running, and queued.
    monkeypatch.setattr(usage, "_read_schedstat", lambda pid: busy | {"idle": (0.01, 0.0)})
    monitor = UsageMonitor(os.getpid())
    monkeypatch.setattr(monitor, "processes", lambda: [usage.psutil.Process()])
    monitor.measure_if_due(4.0)
    found = monitor.between(1.0, 3.0)
    assert (found.busy_threads, found.largest_pool, found.queued) == pytest.approx((4, 4, 3))


def test_the_use_of_a_visible_gpu_is_read(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID="GPU-{}".format,
        nvmlDeviceGetName="Card {}".format,
        nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=(90, 6)[index]),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monitor = UsageMonitor(os.getpid())
    monitor.measure_if_due(1.0)
    found = monitor.between(0.0, 1.0)
    assert (found.gpu, found.gpu_busy) == ("Card 1", pytest.approx(0.06))

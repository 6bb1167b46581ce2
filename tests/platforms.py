"""Rows of the tuning table that a test can force on any device."""

import contextlib
import copy

from expfam_jax.backend.platforms import Cpu, Platform, get_platform, use_platform
from expfam_jax.backend.tuning import CPU_TUNING, DEFAULT_MEMORY_BUDGET, create_gpu_tuning


def create_gpu(memory_budget):
    """Lower the thresholds, so that a test's small arrays take the code paths of large ones."""
    thresholds = {
        "min_fused_entries": 1,
        "min_fused_width": 4,
        "min_lane_length": 4,
        "min_coalesced_length": 32,
        "fused_thread_count": 64,
    }
    return Platform(copy.replace(create_gpu_tuning(memory_budget), **thresholds))


PLATFORMS = {
    "cpu": Cpu(CPU_TUNING),
    "gpu": create_gpu(DEFAULT_MEMORY_BUDGET),
    "gpu-in-chunks": create_gpu(4096),
}


@contextlib.contextmanager
def use_tuning(**changes):
    platform = get_platform()
    with use_platform(copy.replace(platform, tuning=copy.replace(platform.tuning, **changes))):
        yield

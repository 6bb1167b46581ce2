"""The window of order statistics that gives a study its medians."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expfam_jax.studies.medians import MedianWindow, choose_window_capacity


def stream_median(values, chunk_length):
    capacity = choose_window_capacity(values.shape[-1])

    def merge_windows(*windows):
        return MedianWindow.merge_stacks(jax.tree.map(lambda a: a[None], windows), capacity)

    def summarize_chunk(start):
        chunk, zeros = values[:, start : start + chunk_length], np.zeros((len(values), 1), np.int32)
        return MedianWindow(chunk, zeros + chunk.shape[-1], zeros, zeros)

    windows = [*map(summarize_chunk, range(0, values.shape[-1], chunk_length))]
    window = functools.reduce(merge_windows, windows, jax.tree.map(np.zeros_like, windows[0]))
    assert window.values.shape[-1] == capacity
    with np.errstate(all="ignore"):
        return window.estimate_median()


@pytest.mark.parametrize(("count", "chunk_length"), [(1, 1), (2, 1), (301, 7), (40_000, 1100)])
def test_streamed_median_is_exact(count, chunk_length, rng):
    shape = 20, count
    normal, uniform = rng.normal(size=shape), rng.uniform(size=shape)
    uniform[:, 0] = 0.9
    samples = [
        1e9 + normal,
        rng.integers(2, size=shape),
        rng.poisson(3.0, shape),
        np.zeros(shape),
        np.where(uniform < 0.7, np.nan, normal),
        np.where(uniform < 0.4, np.inf, normal),
        np.where(uniform < 0.6, -np.inf, normal),
    ]
    values = np.concatenate(samples, dtype=float)
    assert_array_equal(stream_median(values, chunk_length).value, np.nanmedian(values, -1))


def test_median_of_no_values_is_nan():
    assert np.isnan(stream_median(np.full((1, 500), np.nan), 100)).all()


def test_standard_error_matches_the_asymptotic_one(rng):
    stderr = stream_median(rng.normal(size=(100, 10_000)), 1000).stderr
    assert_allclose(stderr.mean(), np.sqrt(np.pi / 2 / 10_000), 0.03)

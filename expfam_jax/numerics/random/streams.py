"""A stream of random numbers for each draw, by SplitMix64 (Steele, Lea and Flood, 2014).

A draw depends only on its seed. So rejected draws can be retried in any order, and `vmap` over
keys gives the same numbers as a loop.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.batching import Shape
from ..elementary import compute_reduced_sine, log

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_BITS_OF_ONE = np.uint64(0x3FF0000000000000)


def draw_bits(seeds: Array, index: Array | int) -> Array:
    """The 64 bits at `index` in each stream. They can seed another stream."""
    z = seeds + (jnp.asarray(index).astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def create_seeds(key: Array, shape: Shape, stream: int = 0) -> Array:
    """A seed for each draw. Different values of `stream` give independent seeds."""
    state = jnp.asarray(stream, np.uint64)
    for entry in jax.random.key_data(key):
        state = draw_bits(draw_bits(state, 0), entry)
    return draw_bits(state, lax.iota(np.uint64, math.prod(shape)).reshape(shape))


def draw_uniform(seeds: Array, index: int = 0) -> Array:
    """Uniform draws strictly between 0 and 1."""
    mantissa = draw_bits(seeds, index) >> 12
    return lax.bitcast_convert_type(mantissa | _BITS_OF_ONE, np.float64) - (1 - 2.0**-53)


def draw_exponential(seeds: Array, index: int = 0) -> Array:
    return -log(draw_uniform(seeds, index))


def draw_cosine(seeds: Array, index: int) -> Array:
    """The cosine of a uniform angle."""
    return compute_reduced_sine(math.pi * (draw_uniform(seeds, index) - 0.5))


def draw_normal(seeds: Array) -> Array:
    """By Box and Muller's method, which consumes indices 0 and 1 of each stream."""
    return jnp.sqrt(2 * draw_exponential(seeds, 0)) * draw_cosine(seeds, 1)

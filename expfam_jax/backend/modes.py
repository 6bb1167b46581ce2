"""The JAX settings under which the engine is traced, whatever the caller's are."""

import contextlib
from collections.abc import Iterator

import jax


def has_strict_modes() -> bool:
    """Whether the caller has enabled a checking or debugging mode."""
    return (
        jax.numpy_dtype_promotion.value != "standard"
        or jax.numpy_rank_promotion.value != "allow"
        or jax.debug_nans.value
        or jax.debug_infs.value
        or jax.config.jax_disable_jit
    )


@contextlib.contextmanager
def use_engine_modes() -> Iterator[None]:
    # The engine mixes Boolean, integer and float arrays of several ranks. It marks invalid elements
    # and rejected steps with NaN or ∞, and its loops and primitives must be staged.
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def use_float64_engine() -> Iterator[None]:
    with use_engine_modes(), jax.enable_x64(True):
        yield

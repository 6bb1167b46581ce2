"""The benchmarks behind docs/performance.md, which run in float64: `python -m benchmarks`."""

import jax

jax.config.update("jax_enable_x64", True)

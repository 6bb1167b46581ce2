"""JAX's persistent compilation cache, with thresholds that suit this library's programs."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
lazy import platformdirs

from .program_store import program_store


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> Path:
    """Store compiled programs on disk, so that later processes skip tracing and compiling them.

    This sets JAX's persistent cache for the whole process. Anyone who can write to the directory
    can make the process run their code. Nothing is evicted, and it is safe to delete the directory.

    Args:
        directory: where to store the programs. By default it is `expfam_jax` in the user's cache
            directory.

    Returns:
        The absolute path of the directory.
    """
    if directory is None:
        directory = platformdirs.user_cache_dir("expfam_jax", appauthor=False)
    path = Path(directory).expanduser().resolve()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    compilation_cache.set_cache_dir(str(path))
    # A call runs several programs, most of which compile in under JAX's default of one second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX reads its cache settings only at the first compilation.
    compilation_cache.reset_cache()
    program_store.directory = path
    return path

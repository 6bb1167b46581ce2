"""Eviction of compiled programs, before the process runs out of memory maps.

A CPU program takes up to hundreds of memory maps. Linux limits their number, and a compilation
beyond that limit aborts the process. JAX frees a function's programs together with the function,
so each value of a static argument gets a jitted function of its own, which can be dropped.
"""

import dataclasses
import functools
import gc
import itertools
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

import jax

from .precompilation import call_jitted, report_trace
from .trees import Tree

# Eviction frees memory maps until at most this fraction of the limit is in use.
_TARGET_FRACTION = 1 / 3
# If other code's programs still take this fraction, all of JAX's caches are cleared.
_CRITICAL_FRACTION = 3 / 4
# This bounds the static arguments that are kept alive, even where memory maps have no limit.
_MAX_ENTRY_COUNT = 4096
# Counting the memory maps takes tens of milliseconds, so it is repeated only when the programs
# traced since then could have filled the rest, at this many each.
_MAX_MAPS_PER_PROGRAM = 8192


def count_memory_maps() -> int:
    """Count this process's memory maps, or return 0 if the system does not list them."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


@functools.cache
def read_map_limit() -> int:
    """Read the most memory maps that a process may have, which is Linux's default if unknown."""
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 65_530


@dataclasses.dataclass(slots=True)
class _Entry:
    jitted: jax.stages.Wrapped
    last_use: int = 0


class ProgramCache:
    """Jitted functions, of which the least recently used are evicted after a new trace."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._clock, self._lock = itertools.count(), threading.Lock()
        self._has_new_trace = False
        self._traces_until_count = 0
        self._retained_map_count = 0  # The number of memory maps after the last eviction.

    def jit(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Like `jax.jit(function, static_argnums=0)`, for positional arguments only."""

        @functools.wraps(function)
        def call_compiled(static: Hashable, *args: Tree) -> Tree:
            outputs = call_jitted(self._get_jitted(function, static), *args)
            if self._has_new_trace:
                self._evict_if_needed()
            return outputs

        return call_compiled

    def _get_jitted(self, function: Callable[..., Tree], static: Hashable) -> jax.stages.Wrapped:
        if (entry := self._entries.get((function, static))) is None:

            def run_traced(*args: Tree) -> Tree:
                outputs = report_trace(function, static, *args)
                self._has_new_trace = True
                self._traces_until_count -= 1
                return outputs

            run_traced.__name__ = function.__name__
            entry = self._entries.setdefault((function, static), _Entry(jax.jit(run_traced)))
        entry.last_use = next(self._clock)
        return entry.jitted

    def _evict_if_needed(self) -> None:
        with self._lock:
            self._has_new_trace, limit = False, read_map_limit()
            if len(self._entries) > _MAX_ENTRY_COUNT:
                self._evict_older_half()
            if self._traces_until_count > 0:
                return
            map_count = count_memory_maps()
            self._traces_until_count = (limit - map_count) // _MAX_MAPS_PER_PROGRAM
            # Waiting until half of the free maps are used prevents an eviction at every trace,
            # when most maps belong to something that cannot be evicted.
            if map_count < (self._retained_map_count + limit) / 2:
                return
            while self._entries and count_memory_maps() > _TARGET_FRACTION * limit:
                self._evict_older_half()
            if count_memory_maps() > _CRITICAL_FRACTION * limit:
                jax.clear_caches()
                gc.collect()
            self._retained_map_count = count_memory_maps()

    def _evict_older_half(self) -> None:
        # Other threads may add entries meanwhile.
        last_uses = {key: entry.last_use for key, entry in self._entries.copy().items()}
        for key in sorted(last_uses, key=last_uses.__getitem__)[: (len(last_uses) + 1) // 2]:
            del self._entries[key]
        gc.collect()  # A jitted function is part of a reference cycle.


jit_with_eviction = ProgramCache().jit

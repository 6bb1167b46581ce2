"""Traced programs on disk, so that a later process skips tracing as well as compilation.

JAX's persistent cache is keyed by the lowered program, which takes about half of a first call to
produce. A program is stored here only if this package's source and the key determine it.
"""

import contextlib
import functools
import hashlib
import io
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, override

import jax
import jaxlib
from jax import Array
from jax._src.config import trace_context
from jax._src.core import AxisEnv

from .trees import Tree

_PACKAGE = __name__.partition(".")[0]
# A key may name the classes and functions of these packages, which a user does not edit.
_TRUSTED_PACKAGES = {_PACKAGE, "builtins", "copyreg", "functools", "jaxlib", "numpy"}
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, RecursionError, TypeError, ValueError)
# An exported program, and the structure of its result.
type _Entry = tuple[bytearray, Any]


class _KeyPickler(pickle.Pickler):
    """Describes an object in the same bytes in every process, unless it holds a user's code."""

    @override
    def reducer_override(self, obj: Any) -> Any:
        definition = obj if isinstance(obj, type | FunctionType) else type(obj)
        is_registry = obj is jax.tree_util.default_registry
        if not is_registry and definition.__module__.partition(".")[0] not in _TRUSTED_PACKAGES:
            raise pickle.PicklingError(f"{definition.__module__} may change between processes.")
        if not isinstance(obj, FunctionType):
            return NotImplemented
        code, cells = obj.__code__, [cell.cell_contents for cell in obj.__closure__ or ()]
        return tuple, ([code.co_filename, code.co_firstlineno, code.co_code, cells],)


@functools.cache
def _describe_installation() -> list[object]:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return [digest.digest(), jax.__version__, jaxlib.__version__]


def _compute_digest(key: object, leaves: tuple[Array, ...]) -> str | None:
    """Return None if `key` does not identify the program in another process."""
    pickler = _KeyPickler(buffer := io.BytesIO())
    pickler.fast = True  # Otherwise the bytes depend on which equal objects are identical.
    # The trace context also has this package's own settings, such as `omit_fallbacks`.
    # An eager call's `AxisEnv` is empty, and prints as its address.
    context = [value for value in trace_context() if not isinstance(value, AxisEnv)]
    types = [*map(jax.typeof, leaves)]
    settings = repr((jax.config.values, context, jax.default_backend(), types))
    with contextlib.suppress(*_PICKLING_ERRORS):
        pickler.dump((key, settings, _describe_installation()))
        return hashlib.sha256(buffer.getvalue()).hexdigest()
    return None


def _survives_pickling(structure: object) -> bool:
    with contextlib.suppress(*_PICKLING_ERRORS):
        return bool(pickle.loads(pickle.dumps(structure)) == structure)
    return False


def _read_entry(path: Path) -> _Entry | None:
    """Return None if the file is missing or truncated."""
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(path.read_bytes())
    return None


def _write_entry(path: Path, entry: _Entry) -> None:
    """Write atomically. A full or read-only directory gets JAX's own warning, and stops no call."""
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(entry, file)
        Path(file.name).replace(path)


class ProgramStore:
    """A directory of exported programs. It is None until `enable_compilation_cache` sets it."""

    directory: Path | None = None

    def load_program(
        self, key: object, function: Callable[..., Tree], leaves: tuple[Array, ...]
    ) -> Callable[..., Tree] | None:
        """Load `function` for arguments like `leaves`, and first store it if necessary.

        The result has no derivative. It is None if the program cannot be stored.
        """
        if self.directory is None or (digest := _compute_digest(key, leaves)) is None:
            return None
        path = self.directory / f"{digest}-trace"
        if (entry := _read_entry(path)) is None:
            structure = jax.tree.structure(jax.eval_shape(function, *leaves))
            if not _survives_pickling(structure):
                return None
            flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*leaves)))
            entry = jax.export.export(flat)(*map(jax.typeof, leaves)).serialize(), structure
            _write_entry(path, entry)
        # This process also runs the stored form, so that JAX caches the executable of that form.
        serialized, structure = entry
        exported = jax.export.deserialize(serialized)
        return lambda *leaves: jax.tree.unflatten(structure, exported.call(*leaves))


program_store = ProgramStore()

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.backend.precision import jit_in_float64
from expfam_jax.inputs.conversion import import_optional

PACKAGE = Path(ef.__file__).parent
LAYERS = [
    "backend",
    "numerics",
    "domains",
    "core",
    "inputs",
    "derived",
    "solver",
    "distributions",
    "support",
    "symmetry",
    "families",
    "data",
    "priors",
    "estimation",
    "bayes",
    "models",
    "storage",
    "studies",
    "optim",
    "plot",
    "testing",
    "__init__",
]


def list_imported_layers(path):
    """The layers of every import in `path`: relative or absolute, lazy, nested or for typing."""
    package = ("expfam_jax", *path.relative_to(PACKAGE).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            prefix = [
                *(package[: len(package) + 1 - level] if level else ()),
                *filter(None, [module]),
            ]
            for alias in node.names:
                root, layer, *_ = *".".join([*prefix, alias.name]).split("."), "__init__"
                if root == "expfam_jax":
                    yield layer if layer in LAYERS else "__init__"


def get_layer(path):
    return path.relative_to(PACKAGE).with_suffix("").parts[0]


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        for layer in list_imported_layers(path):
            assert LAYERS.index(layer) <= LAYERS.index(get_layer(path)), (path, layer)


def test_annotations_hide_no_dependency():
    """A value typed `Any`, or looked up at run time, could come from a layer above."""
    layered_names = re.compile(r"\b(\w*family|prior|distribution|dist|likelihood|spec): Any\b")
    dynamic_imports = re.compile(
        r"sys\.modules|__import__|import_module\((?!f.\.\{)|import_optional\(f?.(\.|expfam_jax)"
    )
    for path in PACKAGE.rglob("*.py"):
        # `import_optional` is the only function that may import a module that it is given.
        source = path.read_text(encoding="utf-8").replace(inspect.getsource(import_optional), "")
        assert not layered_names.search(source), path
        assert not dynamic_imports.search(source), path


def test_only_the_backend_knows_about_xla_or_the_platform():
    pattern = re.compile(
        r"jax\.(extend|interpreters|_src)|default_backend|cpu_count|optimization_barrier|__version"
    )
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("backend/*.py")):
        assert not pattern.search(path.read_text(encoding="utf-8")), path


def test_importing_changes_no_setting():
    script = (
        "import jax; before = dict(jax.config.values); "
        "import expfam_jax; print(before == jax.config.values)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True"


@pytest.mark.slow
def test_numpy_arrays_are_shared_safely_with_float32_programs(rng):
    """JAX caches an array's converted form by identity, whatever the x64 setting."""
    with jax.enable_x64(False):
        for used_before in (False, True):
            y = rng.uniform(size=5)
            scale = jax.jit(lambda a, y=y: a * y)
            if used_before:
                scale(1.0)
            fit = ef.fit(ef.Poisson, [1, 2], prior=lambda p, y=y: -(p["rate"] * y).sum())
            assert_allclose(fit.params["rate"], 3 / (2 + y.sum()), 1e-6)
            family = ef.Family(
                jax.nn.logsumexp,
                lambda x, y=y: (x == jnp.arange(5)) * jnp.ones_like(y * x),
                support=ef.support.integers(0, 4),
            )
            assert ef.fit(family, np.arange(5)).converged
            log_prob = jax.jit(lambda y=y: ef.Exponential(1.0).log_prob(y))
            assert_allclose(log_prob(), -y, 1e-6)
            assert_allclose(scale(jnp.ones(5)), y, 1e-6)
            assert jnp.asarray(y).dtype == np.float32


def test_no_matrix_product_is_in_float32():
    """On a GPU such a product would run in TF32, which a CPU never shows."""

    def compute_loss(x):
        fit = ef.fit(ef.MultivariateNormal, x)
        return fit.dist.log_prob(x).sum() + fit.dist.sample(jax.random.key(0)).sum()

    with jax.enable_x64(False):
        program = jax.jit(jax.grad(compute_loss)).lower(jnp.ones((20, 6))).as_text()
    products = re.findall(r"dot_general.*", program)
    assert products
    assert not [line for line in products if "f32" in line]


def test_large_sums_are_compiled_correctly(rng):
    family = ef.Family(
        lambda eta: -(jnp.log(eta) + jnp.log(2 * eta)).sum(),
        jnp.negative,
        support=ef.support.positive_vector,
    )
    eta = rng.uniform(0.1, 1, (3000, 128))
    actual = jax.jit(lambda eta: family.from_natural(eta).log_partition())(eta)
    assert_allclose(actual, -np.log(2 * eta**2).sum(1), 1e-12)
    squares = jit_in_float64(jax.vmap(lambda row: jnp.sum((np.tri(3) @ row) ** 2)))
    x = rng.normal(size=(16385, 3))
    assert_allclose(squares(x), (x.cumsum(1) ** 2).sum(1), 1e-12)


def test_large_batches_of_factorisations_finish(rng):
    root = rng.normal(size=(4, 5003, 6, 12))
    matrices = root @ root.swapaxes(-1, -2)
    factors = jit_in_float64(lambda *stacks: [jnp.linalg.cholesky(stack) for stack in stacks])
    for _ in range(10):
        assert_allclose(factors(*matrices), np.linalg.cholesky(matrices), 1e-10, 1e-12)

"""Run as one process with four CPU devices, or as one of two with two each. Raises on error."""

import re
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import expfam_jax as ef

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
if sys.argv[1:]:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
x, key = np.random.default_rng(0).gamma(3.0, size=(400, 8)), jax.random.key(0)


def create_sharded(axis_type, *spec):
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",), (axis_type,)), PartitionSpec(*spec))
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def fit_rates(x):
    return ef.fit(ef.Gamma, x).params["rate"]


assert_allclose(fit_rates(rows := create_sharded(AxisType.Explicit, "rows")), fit_rates(x), 1e-12)
assert_allclose(
    ef.fit(ef.Normal, create_sharded(AxisType.Auto, "rows")).params["scale"], x.std(0), 1e-12
)
for shard in (batch := fit_rates(create_sharded(AxisType.Auto, None, "rows"))).addressable_shards:
    assert shard.data.shape == (2,)
    assert_allclose(shard.data, np.asarray(fit_rates(x))[shard.index], 1e-12)
program = jax.jit(fit_rates).lower(rows).compile().as_text()
assert re.findall(r" (all-\w+|collective-\w+)[\w-]*\(", program) == ["all-reduce"]

design, counts = (
    create_sharded(AxisType.Explicit, "rows"),
    np.floor(x[:, 0] / 2 + np.arange(400) % 3),
)
regression = jax.jit(lambda x: ef.glm(ef.Poisson, x, counts).stderr)
assert_allclose(regression(design), ef.glm(ef.Poisson, x, counts).stderr, 1e-10)
program = regression.lower(design).compile().as_text()
assert set(re.findall(r" (all-\w+|collective-\w+)[\w-]*\(", program)) == {"all-reduce"}


def compute_in_shards(x, rate):
    fit = ef.fit(ef.Gamma, x, prior={"rate": ef.Gamma(2.0, rate)})
    return fit.params["concentration"] + ef.Gamma(2.0, rate).log_prob(x).sum(0)


def compute_value_and_grad(function):
    return jax.jit(jax.value_and_grad(lambda *args: function(*args).sum(), (0, 1)))


if not sys.argv[1:]:
    mesh, columns = jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec(None, "rows")
    specs = {"in_specs": (columns, PartitionSpec()), "out_specs": PartitionSpec("rows")}
    mapped = jax.shard_map(compute_in_shards, mesh=mesh, **specs)
    expected = compute_value_and_grad(compute_in_shards)(x, 1.5)
    chex.assert_trees_all_close(compute_value_and_grad(mapped)(x, 1.5), expected, rtol=1e-9)
    with jax.enable_x64(False):
        actual = compute_value_and_grad(mapped)(x.astype(np.float32), 1.5)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)

    def fit_under_local_prior(x, strength):
        def compute_log_prior(params):
            return -jax.nn.softplus(strength[0] * params["rate"]) - jnp.where(True, strength[0], 0)

        return ef.fit(ef.Exponential, x, prior=compute_log_prior).params["rate"]

    def fit_sequentially(x, strength):
        parts = zip(jnp.split(x, 4, 1), jnp.split(strength, 4), strict=True)
        return jnp.concatenate([fit_under_local_prior(*part) for part in parts])

    specs["in_specs"], strength = (columns, PartitionSpec("rows")), np.arange(1.0, 5.0)
    mapped = jax.shard_map(fit_under_local_prior, mesh=mesh, **specs)
    actual, expected = (compute_value_and_grad(f)(x, strength) for f in (mapped, fit_sequentially))
    chex.assert_trees_all_close(actual, expected, rtol=1e-9)

    # A family that is first used inside shard_map still works under another mesh.
    specs["in_specs"] = columns
    jax.shard_map(lambda y: ef.glm(ef.Geometric, x[:, :1], y).coef, mesh=mesh, **specs)(x.round())
    probs = ef.fit(ef.Geometric, create_sharded(AxisType.Auto, "rows").round()).params["probs"]
    assert_allclose(probs, 1 / (1 + x.round().mean(0)), 1e-12)

    # Results are placed on the device of the input, which is padded there.
    device = jax.devices()[2]
    on_device, labels = jax.device_put((x[:77], counts[:77]), device)
    results = (
        ef.fit(ef.Gamma, on_device).stderr,
        ef.glm(ef.Poisson, on_device, labels).stderr,
        ef.fit(ef.Gamma, x[:77, 0], groups=labels > 2).stderr,
        ef.Gamma(on_device, 1.0).entropy(),
    )
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))

on_all_devices, on_one_device = (
    ef.monte_carlo(key, ef.Exponential(2.0), 10, 1001, devices=devices).mse["mle"]["rate"]
    for devices in (None, jax.local_devices()[:1])
)
assert len(on_all_devices.sharding.device_set) == 4
assert_allclose(on_all_devices, on_one_device, 1e-12)
print("agrees")

"""Tune a ridge penalty by the gradient of a validation loss, taken through the fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import expfam_jax as ef

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 40))
y = rng.poisson(np.exp(X @ rng.normal(0.0, 0.08, 40)))
train, held_out = slice(100), slice(100, None)


def compute_validation_loss(log_scale):
    fit = ef.glm(ef.Poisson, X[train], y[train], prior=ef.Normal(0.0, jnp.exp(log_scale)))
    return -fit.distribution(X[held_out]).log_prob(y[held_out]).mean()


optimizer, log_scale = optax.adam(0.2), jnp.zeros(())
state = optimizer.init(log_scale)
loss_and_gradient = jax.jit(jax.value_and_grad(compute_validation_loss))
for step in range(61):
    loss, gradient = loss_and_gradient(log_scale)
    if step % 15 == 0:
        print(f"step {step:2}: prior scale {jnp.exp(log_scale):.3f}, validation loss {loss:.4f}")
    update, state = optimizer.update(gradient, state)
    log_scale += update

"""Variational inference for a log-rate, whose Gaussian prior is not conjugate to counts."""

import jax
import jax.numpy as jnp
import optax

import expfam_jax as ef

counts, prior = jnp.array([13, 11, 14, 11, 15]), ef.Normal(0.0, 2.0)
optimizer = ef.optim.natural_gradient(ef.Normal, learning_rate=0.5)


def compute_negative_elbo(eta):
    q = ef.Normal.from_natural(eta)
    rate = ef.LogNormal(**q.params).mean()
    return ef.kl_divergence(q, prior) - (counts.sum() * q.loc - len(counts) * rate)


@jax.jit
def update_eta(eta, state):
    updates, state = optimizer.update(jax.grad(compute_negative_elbo)(eta), state, eta)
    return optax.apply_updates(eta, updates), state


eta = prior.natural()
state = optimizer.init(eta)
for _ in range(30):
    eta, state = update_eta(eta, state)
q = ef.Normal.from_natural(eta)
print(f"The log-rate is {q.loc:.2f} ± {q.scale:.2f}")

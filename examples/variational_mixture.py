"""Fit a Bayesian mixture of Gaussians by coordinate ascent, which empties the spare components."""

import jax
import numpy as np

import expfam_jax as ef


@jax.jit
def update_mixture(x, responsibilities, prior, weight_prior):
    """Return the posteriors of the components and weights, and the next responsibilities."""
    summary = ef.summarize(ef.MultivariateNormal, x[:, None], weights=responsibilities)
    components = ef.posterior(ef.MultivariateNormal, summary, prior=prior)
    weights = ef.Dirichlet(weight_prior.concentration + summary.count)
    logits = components.compute_expected_log_likelihood(x[:, None]) + weights.expectation()
    return components.dist, weights, jax.nn.softmax(logits)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 2)) + rng.choice([[0, 0], [6, 0], [0, 6]], 1000, p=[0.5, 0.3, 0.2])
    prior = ef.NormalInverseWishart(x.mean(0), 1.0, 2.0, np.cov(x.T))
    weight_prior = ef.Dirichlet(np.full(6, 0.01))
    responsibilities = start = rng.dirichlet(np.ones(6), len(x))
    for _ in range(500):
        components, weights, responsibilities = update_mixture(
            x, responsibilities, prior, weight_prior
        )
    for weight, loc in zip(weights.mean(), components.loc, strict=True):
        print(f"weight {weight:.2f} at ({loc[0]:4.1f}, {loc[1]:4.1f})")

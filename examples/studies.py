"""Two classic comparisons of estimators, by simulation."""

import jax

import expfam_jax as ef

key, prior = jax.random.key(0), ef.Beta(2.0, 2.0)
coin_estimators = {
    "mle": lambda x: ef.fit(ef.Bernoulli, x).params,
    "map": lambda x: ef.fit(ef.Bernoulli, x, prior=prior).params,
    "posterior mean": lambda x: {"probs": ef.posterior(ef.Bernoulli, x, prior=prior).dist.mean()},
}
print("A coin of bias 0.3, under a Beta(2, 2) prior:")
coin_study = ef.monte_carlo(key, ef.Bernoulli(0.3), [5, 20, 200], 100_000, coin_estimators)
print(coin_study, end="\n\n")

variance_estimators = {
    "mle": lambda x: {"variance": ef.fit(ef.Normal, x).params["scale"] ** 2},
    "unbiased": lambda x: {"variance": x.var(ddof=1)},
}
print("A Gaussian variance of 4, from five observations:")
variance_study = ef.monte_carlo(key, ef.Normal(0.0, 2.0), 5, 100_000, variance_estimators)
print(variance_study)

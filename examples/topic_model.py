"""Fit latent Dirichlet allocation by stochastic variational inference, on batches of documents."""

import jax
import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

rng = np.random.default_rng(0)
true_topics = rng.dirichlet(np.full(50, 0.1), 4)
corpus = rng.multinomial(80, rng.dirichlet(np.full(4, 0.3), 5000) @ true_topics)
topic_prior = ef.Dirichlet(np.full(50, 0.1))


@jax.jit
def update_topics(summary, counts, step_size):
    topics = ef.posterior(ef.Categorical, summary, prior=topic_prior)
    log_words = topics.compute_expected_log_likelihood(jnp.arange(50)[:, None])

    def assign_words(_, assigned):  # Expected counts, of shape (documents, words, topics).
        log_shares = ef.Dirichlet(0.3 + assigned.sum(1)).expectation()
        return counts[..., None] * jax.nn.softmax(log_shares[:, None] + log_words)

    totals = jax.lax.fori_loop(0, 30, assign_words, jnp.zeros((*counts.shape, 4))).sum(0).T
    batch = ef.Summary.from_totals(ef.Categorical, totals, totals.sum(1))
    return (1 - step_size) * summary + step_size * len(corpus) / len(counts) * batch


start = rng.gamma(100.0, size=(4, 50))
summary = ef.Summary.from_totals(ef.Categorical, start, start.sum(1))
for step in range(300):
    summary = update_topics(summary, rng.choice(corpus, 64), (step + 2) ** -0.6)
topics = ef.posterior(ef.Categorical, summary, prior=topic_prior).dist.mean()
distances = np.abs(true_topics[:, None] - np.asarray(topics)).sum(2).min(1) / 2
print("Total variation from each true topic to the nearest fitted one:", distances.round(2))

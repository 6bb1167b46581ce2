"""Two Bayes classifiers: quadratic discriminants, and naive Bayes on mixed columns."""

import numpy as np
from plotnine.data import penguins

import expfam_jax as ef

# Palmer Archipelago penguins (Gorman, Williams and Fraser, 2014).
birds = penguins.sample(frac=1, random_state=0)
birds["island"], birds["male"] = birds.island.cat.codes, birds.sex.map({"male": 1, "female": 0})
train, test = birds[:200], birds[200:]

sizes = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
quadratic = ef.fit_classifier(ef.MultivariateNormal, train[sizes], train.species)
print(f"Quadratic discriminants: {np.mean(quadratic.predict(test[sizes]) == test.species):.3f}")

family = ef.product(
    bill_length_mm=ef.Normal, body_mass_g=ef.Gamma, island=ef.Categorical, male=ef.Bernoulli
)
smoothing = {"island_probs": ef.Dirichlet(np.full(3, 2.0))}
naive = ef.fit_classifier(family, train, train.species, prior=smoothing)
print(naive)
print(f"Accuracy of naive Bayes: {np.mean(naive.predict(test) == test.species):.3f}")

"""Write gallery.png beside this file: python docs/images/gallery.py"""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from PIL import Image

import expfam_jax as ef

key, rng = jax.random.key(0), np.random.default_rng(0)
figure, panels = plt.subplots(3, 3, figsize=(12, 9), dpi=90, layout="constrained")
axes_iterator = iter(panels.flat)


def draw_panel(plot, *args):
    plot(*args, ax=next(axes_iterator)).set_title(f"ef.plot.{plot.__name__}", loc="left")


waits = pd.Series(rng.gamma(3.0, 2.0, 400), name="wait (minutes)")
fit = ef.fit(ef.Gamma, waits)
draw_panel(ef.plot.fit, fit, waits)
draw_panel(ef.plot.qq, fit, waits)

prior = ef.Gamma(3.0, 1.5)
draw_panel(ef.plot.posterior, ef.posterior(ef.Poisson, [3, 1, 4, 6, 5], prior=prior), prior)

age = rng.normal(size=500)
visits = pd.Series(rng.poisson(np.exp(1 + 0.4 * age) * rng.gamma(2.0, 0.5, 500)), name="visits")
regression = ef.glm(ef.Poisson, age, visits)
draw_panel(ef.plot.rootogram, regression, visits)
draw_panel(ef.plot.residuals, regression)

estimators = {
    "maximum likelihood": lambda x: ef.fit(ef.Exponential, x),
    "Gamma(2, 2) prior": lambda x: ef.fit(ef.Exponential, x, prior=ef.Gamma(2.0, 2.0)),
}
study = ef.monte_carlo(
    key, ef.Exponential(1.0), n=[5, 15, 50, 150], replications=4000, estimators=estimators
)
draw_panel(ef.plot.error, study)

truth = ef.Mixture([0.65, 0.35], ef.Gamma([4.0, 30.0], [2.0, 5.0]))
draw_panel(ef.plot.mixture, truth, truth.sample(key, 1000))

covariances = [[[1, 0.6], [0.6, 1]], [[1, -0.5], [-0.5, 0.6]], [[0.3, 0], [0, 0.3]]]
centres = [[0.0, 0.0], [4.0, 1.0], [0.0, 3.5]]
truth = ef.Mixture([0.5, 0.3, 0.2], ef.MultivariateNormal(centres, covariances))
draw_panel(ef.plot.mixture, truth, truth.sample(key, 500))
draw_panel(ef.plot.coverage, study)

# A palette keeps the file small.
figure.canvas.draw()
image = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
image = image.quantize(256, Image.Quantize.MAXCOVERAGE)
image.save(Path(__file__).with_name("gallery.png"), optimize=True)

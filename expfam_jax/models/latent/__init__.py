"""Models with latent states: one EM driver, finite mixtures and the classifier.

`em.py` is the driver. It runs the `LatentModel` of `model.py`, which has three separate parts:
`emissions.py` scores each row under each state, `states.py` turns the scores into a posterior, and
`accumulation.py` reduces that posterior to the statistics from which the solver takes the M-step.
"""

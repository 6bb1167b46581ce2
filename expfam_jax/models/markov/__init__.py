"""Hidden Markov models, on the emissions and the EM driver of `models/latent`.

Arrays inside this package have an axis of states and then one of steps. Several sequences are
concatenated along the steps.
"""

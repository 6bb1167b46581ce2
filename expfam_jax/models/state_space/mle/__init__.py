"""Maximum-likelihood estimates of linear Gaussian state-space models."""

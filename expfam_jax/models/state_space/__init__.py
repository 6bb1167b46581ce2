"""Linear Gaussian state-space models: filtering, smoothing, forecasts, draws and fits."""

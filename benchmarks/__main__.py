"""Print the tables of docs/performance.md for JAX's default device.

With no name, run every benchmark except `sweep` and `gpu`, or on a GPU run only `gpu`.
`families`, `draws` and `moments` take family names, `gpu` takes section names, and `sweep` has its
own --help.
"""

import argparse
import pkgutil
import subprocess
import sys

import jax

from benchmarks.timing import has_gpu

BENCHMARKS = {
    "fits": "fit:time_batches",
    "single-fits": "fit:time_single_fits",
    "call-modes": "fit:time_call_modes",
    "first-calls": "first_calls:time_first_calls",
    "families": "catalogue:time_fits",
    "draws": "catalogue:time_draws",
    "moments": "moments:time_moments",
    "posteriors": "bayes:time_posteriors",
    "linear-posteriors": "linear_posteriors:time_linear_posteriors",
    "numerical-fits": "bayes:time_numerical_fits",
    "numerical-methods": "bayes:time_numerical_methods",
    "censored-fits": "censoring:time_censored_fits",
    "intervals": "intervals:time_intervals",
    "coverage": "intervals:measure_coverage",
    "bias-reduction": "bias_reduction:time_bias_reduction",
    "studies": "studies:time_studies",
    "regression-studies": "simulated_studies:time_regression_studies",
    "regressions": "regression:time_regressions",
    "regression-inference": "regression_inference:time_regression_inference",
    "censored-regression": "distributional:time_censored_weibull",
    "zero-inflated-regression": "distributional:time_zero_inflated_poisson",
    "beta-regression": "distributional:time_beta",
    "tweedie": "tweedie:time_tweedie",
    "lasso-paths": "shrinkage:time_lasso_paths",
    "shrinkage": "shrinkage:time_shrinkage",
    "shrinkage-errors": "shrinkage:measure_error_rates",
    "sparse-designs": "sparse:time_sparse_designs",
    "largest-sparse-design": "sparse:time_largest_design",
    "mixtures": "mixtures:time_mixtures",
    "hidden-markov": "hidden_markov:time_hidden_markov",
    "state-space-fits": "state_space_fits:time_state_space_fits",
    "kalman-batches": "state_space:time_likelihood_batches",
    "kalman-long": "state_space:time_long_likelihoods",
    "variational": "variational:time_variational_mixtures",
    "numpyro": "numpyro_models:time_float32_steps",
    "numpyro-float64": "numpyro_models:time_float64_steps",
    "sweep": "sweep:run_sweep",
    "gpu": "gpu:time_sections",
}


def run_benchmark(name, arguments):
    device, device_count = jax.devices()[0], jax.device_count()
    hardware = f"{device_count} × {device.device_kind} ({device.platform})"
    print(f"\n`python -m benchmarks {name}`, with JAX {jax.__version__} on {hardware}")
    pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")(*arguments)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.name or has_gpu():
        run_benchmark(options.name or "gpu", options.arguments)
        return
    for name in BENCHMARKS:
        if name not in ("sweep", "gpu"):
            # No benchmark may inherit the compiled code or the memory of another.
            subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main()

"""Hidden Markov models in NumPy: by enumeration of all paths, and by recursions on logarithms."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp


def compute_log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


class Enumeration(NamedTuple):
    log_prob: float
    paths: np.ndarray
    path_probs: np.ndarray
    smoothed: np.ndarray
    transition_counts: np.ndarray


def enumerate_paths(initial, matrix, scores):
    """`scores` holds each state's log-density, with a row for each step."""
    length, count = scores.shape
    paths = np.array(list(itertools.product(range(count), repeat=length)))
    logs = compute_log(initial)[paths[:, 0]] + scores[np.arange(length), paths].sum(1)
    logs += compute_log(matrix)[paths[:, :-1], paths[:, 1:]].sum(1)
    probs, indicators = np.exp(logs - logsumexp(logs)), np.eye(count)[paths]
    counts = np.einsum("p,pti,ptj->ij", probs, indicators[:, :-1], indicators[:, 1:])
    return Enumeration(logsumexp(logs), paths, probs, np.tensordot(probs, indicators, 1), counts)


def run_forward_backward(initial, matrix, scores):
    """The log-likelihood, the smoothed probabilities and the expected transitions."""
    peaks = scores.max(1, keepdims=True)
    scores = scores - peaks
    log_matrix, alpha, beta = compute_log(matrix), scores.copy(), np.zeros_like(scores)
    alpha[0] += compute_log(initial)
    for t in range(1, len(scores)):
        alpha[t] += np.logaddexp.reduce(alpha[t - 1, :, None] + log_matrix)
        beta[-1 - t] = np.logaddexp.reduce(log_matrix + scores[-t] + beta[-t], 1)
    total = logsumexp(alpha[-1])
    pairs = alpha[:-1, :, None] + log_matrix + (scores + beta)[1:, None] - total
    return total + peaks.sum(), np.exp(alpha + beta - total), np.exp(pairs).sum(0)


def run_baum_welch_step(initial, matrix, means, sequences, compute_scores):
    """The next parameters, where the estimate is a mean; and the given ones' log-likelihood."""
    results = [
        run_forward_backward(initial, matrix, np.nan_to_num(compute_scores(x[:, None], means)))
        for x in sequences
    ]
    totals, smoothed, counts = zip(*results, strict=True)
    x, counts = np.concatenate(sequences), sum(counts)
    weights = np.concatenate(smoothed)[~np.isnan(x)]
    return (
        np.mean([probs[0] for probs in smoothed], 0),
        counts / counts.sum(1, keepdims=True),
        x[~np.isnan(x)] @ weights / weights.sum(0),
    ), sum(totals)


def simulate_states(rng, matrix, length):
    cumulative, states = np.cumsum(matrix, 1), [rng.integers(len(matrix))]
    for level in rng.random(length - 1):
        states.append(np.searchsorted(cumulative[states[-1]], level))
    return np.array(states)

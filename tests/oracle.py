"""The formulas as they are printed, in float64 and with no care for speed."""

import numpy as np
from scipy.special import logsumexp, softmax


def joint(x, weights, means, variances, temperature=1):
    """Each row's log(w p^(1/T)) (N, K), and its offsets z (N, K, D)."""
    z = (np.asarray(x, float)[:, None] - means) / np.sqrt(variances)
    log_densities = -0.5 * ((z**2).sum(axis=2) + np.log(2 * np.pi * variances).sum(axis=1))
    return np.log(weights) + log_densities / temperature, z


def log_likelihood(x, weights, means, variances):
    return logsumexp(joint(x, weights, means, variances)[0], axis=1).sum()


def plain(x, weights, means, variances, temperature=1, row_weights=None):
    scores, z = joint(x, weights, means, variances, temperature)
    shares = np.ones(len(z)) if row_weights is None else row_weights
    shares = (shares / shares.sum())[:, None]
    posteriors = softmax(scores, axis=1)
    g = posteriors * shares
    root = np.sqrt(weights)
    by_weights = ((posteriors - weights) * shares).sum(axis=0) / root
    by_means = np.einsum("nk,nkd->kd", g, z) / root[:, None]
    by_variances = np.einsum("nk,nkd->kd", g, z**2 - 1) / (np.sqrt(2) * root[:, None])
    return np.concatenate([by_weights, by_means.ravel(), by_variances.ravel()])


def improve(vector, power=0.5):
    vector = np.sign(vector) * np.abs(vector) ** power
    return vector / np.linalg.norm(vector)


def slope(function, point, step=1e-5):
    """By central differences."""
    rises = [function(point + step * e) - function(point - step * e) for e in np.eye(len(point))]
    return np.array(rises) / (2 * step)

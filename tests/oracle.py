"""The formulas as they are printed, in float64 and with no care for speed."""

import numpy as np
from scipy.special import logsumexp, softmax


def joint(x, weights, means, variances):
    z = (np.asarray(x, float)[:, None] - means) / np.sqrt(variances)
    return np.log(weights) - 0.5 * (z**2 + np.log(2 * np.pi * variances)).sum(axis=2), z


def log_likelihood(x, weights, means, variances):
    return logsumexp(joint(x, weights, means, variances)[0], axis=1).sum()


def plain(x, weights, means, variances):
    scores, z = joint(x, weights, means, variances)
    g, root = softmax(scores, axis=1), np.sqrt(weights)
    by_weights = (g - weights).mean(axis=0) / root
    by_means = (g[:, :, None] * z).mean(axis=0) / root[:, None]
    by_variances = (g[:, :, None] * (z**2 - 1)).mean(axis=0) / (np.sqrt(2) * root[:, None])
    return np.concatenate([by_weights, by_means.ravel(), by_variances.ravel()])


def improve(vector):
    vector = np.sign(vector) * np.sqrt(np.abs(vector))
    return vector / np.linalg.norm(vector)


def slope(function, point, step=1e-5):
    return np.array([function(point + step * e) - function(point - step * e) for e in np.eye(len(point))]) / (
        2 * step
    )

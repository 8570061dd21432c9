"""Print the names of half of each class: python split.py DESCRIPTORS.h5 train|test SEED"""

import sys

import h5py
import numpy as np


def training_half(labels: np.ndarray, seed: int) -> np.ndarray:
    random, chosen = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        chosen[members[: (len(members) + 1) // 2]] = True
    return chosen


if __name__ == "__main__":
    with h5py.File(sys.argv[1]) as file:
        training = training_half(file["labels"].asstr()[:], int(sys.argv[3]))
        print(*file["names"].asstr()[:][training == (sys.argv[2] == "train")], sep="\n")

"""Seeded damage to valid files ends in a clean error or a valid result."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.io
from fixtures import FOREIGN, save_vecs
from support import read

from fvcli.errors import FvError
from fvcli.io.containers import close_all
from fvcli.io.read.files import Files
from fvcli.mixture.file import load_model

ROWS = np.random.default_rng(0).integers(1, 99, (6, 3)).astype("f4")
CELLS = np.array([ROWS.T, ROWS[:2].T, "text"], object)


def joined(path):
    with open(path, "wb") as file:
        np.save(file, ROWS)
        np.save(file, np.asfortranarray(ROWS))


def labelled(path):
    np.save("items.npy", ROWS.reshape(3, 2, 3))
    return read("items.npy", labels=(path,))


def modelled(path):
    return load_model(Files(), path).mixture.arrays()


CASES = {
    "x.npy": (joined, read),
    "x.npz": (
        lambda path: np.savez_compressed(path, descriptors=ROWS, offsets=[0, 2, 6], names=["a", "b"]),
        read,
    ),
    "x.mat": (lambda path: scipy.io.savemat(path, {"c": CELLS, "s": {"f": ROWS.T}}), read),
    "z.mat": (lambda path: scipy.io.savemat(path, {"c": CELLS}, do_compression=True), read),
    "v4.mat": (lambda path: scipy.io.savemat(path, {"x": ROWS.T}, format="4"), read),
    "x.safetensors": (lambda path: safetensors.numpy.save_file({"a": ROWS, "b": ROWS}, path), read),
    "CM.ark": (lambda path: shutil.copy(FOREIGN / path, path), read),
    "text.ark": (lambda path: shutil.copy(FOREIGN / path, path), read),
    "x.csv.gz": (lambda path: np.savetxt(path, ROWS), read),
    "x.fvecs": (lambda path: save_vecs(path, ROWS), read),
    "x.bvecs": (lambda path: save_vecs(path, ROWS.astype("u1")), read),
    "x.csv": (lambda path: np.savetxt(path, ROWS, "%g", ",", header="a,b,c", comments=""), read),
    "labels.csv": (
        lambda path: Path(path).write_text('name,label\nitems/0,a\nitems/1,"b"\nitems/2,a\n'),
        labelled,
    ),
    "model.mat": (
        lambda path: scipy.io.savemat(
            path, {"priors": [0.5, 0.5], "means": ROWS[:2].T, "covariances": ROWS[2:4].T}
        ),
        modelled,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_damage(name):
    write, reader = CASES[name]
    write(name)
    valid, random, refused = Path(name).read_bytes(), np.random.default_rng(0), 0
    assert reader(name)
    for _ in range(200):
        data, at, run = bytearray(valid), random.integers(len(valid)), random.integers(1, 5)
        data[at : at + random.choice([0, run, run, run, len(valid)])] = [
            random.bytes(run),
            b"\xff" * run,
            bytes(run),
            b"",
        ][random.integers(4)]
        Path(name).write_bytes(data)
        close_all()
        try:
            result = reader(name)
        except FvError as error:
            assert name in str(error)
            refused += 1
        else:
            assert all(np.isfinite(values).all() for values in result.values())
    assert refused > 20

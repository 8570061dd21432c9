"""Running fvcli in tests: by its command line, or through the functions under its commands."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import h5py
import numpy as np
import pytest
from in_process import in_process

from fvcli.backends import choose_backend
from fvcli.encode.encoder import Encoder
from fvcli.encode.options import vector_options
from fvcli.engine.executor import Machine
from fvcli.fit.options import FitOptions
from fvcli.fit.run import Fit
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.items import Item
from fvcli.io.read.opening import InputOptions, open_catalog
from fvcli.mixture.model import Model

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "sample_data" / "descriptors.h5"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def command(*arguments):
    """Strings are split as a shell would; paths are taken whole."""
    return [
        "fvcli",
        *(word for a in arguments for word in (shlex.split(a) if isinstance(a, str) else [str(a)])),
    ]


def run(*arguments, status=0, env=None, **options):
    """In this process, unless an `env` or one of subprocess's `options` needs a new one."""
    words = command(*arguments)
    if env is None and not options:
        done = in_process(words)
    else:
        environment = os.environ | (env or {})
        done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=120, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert "a fault in fvcli" not in done.stderr
    assert "Warning:" not in done.stderr
    return done


def fails(*arguments, saying, status=1, **options):
    message = run(*arguments, status=status, **options).stderr
    for words in [saying] if isinstance(saying, str) else saying:
        assert words in message
    return message


def shell(line, status=0):
    done = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def report(*arguments):
    return json.loads(run(*arguments).stdout)


def load(path):
    """Every dataset of an HDF5 file's own stage, with strings as lists."""
    with h5py.File(path) as file:
        return {
            name: d.asstr()[:].tolist() if d.dtype == object else d[()]
            for name, d in file.items()
            if name != "pipeline"
        }


def save_hdf5(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def save_packed(path, items, **more):
    offsets = np.cumsum([0, *map(len, items)])
    return save_hdf5(path, {"descriptors": np.concatenate(items), "offsets": offsets, **more})


def save_mixture(path, **arrays):
    np.savez(path, **arrays)
    return path


def catalog_of(items, weights=None):
    weights = weights or [None] * len(items)
    return Catalog([Item.in_memory(str(i), np.asarray(x), weights[i]) for i, x in enumerate(items)])


def read(*inputs, **options):
    """The items of files, as {name: rows}."""
    catalog = open_catalog(Files(), [str(path) for path in inputs], InputOptions(**options))
    catalog.require(None)
    return {
        item.name: item.read(0, item.rows).values if item.rows else np.empty((0, 0)) for item in catalog.items
    }


def fit(rows, backend=None, init=None, weights=None, **options):
    machine = Machine(backend=backend or choose_backend())
    return Fit.of(catalog_of([rows], [weights]), FitOptions(**options), init and Model(init), machine).run()


def encode(model, items, backend=None, weights=None, reference=None, **options):
    machine, catalog = Machine(backend=backend or choose_backend()), catalog_of(items, weights)
    model = model if isinstance(model, Model) else Model(model)
    encoder = Encoder.of(model, vector_options(**options), machine, reference and catalog_of(reference))
    encoder.check(catalog)
    return np.concatenate(
        [v for _, v in encoder.vectors(catalog, encoder.blocks(catalog, catalog.items), machine)]
    )


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def needs(name):
    """Skips without a program or a library, except where everything must run."""
    there = shutil.which(name) or find_library(name) or os.environ.get("FVCLI_TEST_EVERYTHING")
    return pytest.mark.skipif(not there, reason=f"{name} is not installed")

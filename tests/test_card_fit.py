"""A fit with the cuda backend: on a card if there is one, and otherwise on PyTorch's CPU device."""

import os
import subprocess
import sys
from dataclasses import asdict
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support import ROOT, SAMPLE, fails, fit, load, run

from fvcli.backends import choose_backend
from fvcli.batch import Rows
from fvcli.fit.floor import Survey
from fvcli.mixture.gaussian import Diagonal

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one block may have


def clusters(count):
    random = np.random.default_rng(0)
    return random.normal(random.normal(0, 6, (6, 5))[random.integers(6, size=count)]).astype("f4")


def test_the_kernels_give_the_results_of_float64():
    pytest.importorskip("triton")
    interpret = {"TRITON_INTERPRET": "1"} if choose_backend("cuda").device == "cpu" else {}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        ROOT / "tests" / "kernel_cases.py",
    ]
    done = subprocess.run(command, env=os.environ | interpret, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("target", "rough", "value_bytes"), [*product(SHARED_BYTES, [False, True], [4]), (89, False, 8)]
)
def test_the_kernels_compile_within_the_shared_memory(target, rough, value_bytes, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from fvcli.backends.cuda.fit import Tiles, launch_options
    from fvcli.backends.cuda.kernels import far_kernel, score_kernel, sum_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {
        "VALUES": f"*fp{8 * value_bytes}",
        "FAR": "*i64",
        "far_count": "i32",
        "COEFFICIENTS": "*fp16",
        "SHARES": "*fp16" if rough else "*fp32",
        "count": "i32",
    }
    for kernel, constants in zip(
        (score_kernel, sum_kernel, far_kernel), Tiles.of(256, 64, rough), strict=True
    ):  # the largest
        signature = {
            name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names
        }
        # As at a launch. Aligned loads are prefetched into shared memory, so they take more of it.
        aligned = {
            (at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if "*" in kind
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", target, 32), launch_options(value_bytes))
        assert kernel is far_kernel or "mma" in compiled.asm["ptx"]  # tensor cores
        assert compiled.metadata.shared <= SHARED_BYTES[target]


def test_the_whole_fit_of_sift_ends_where_the_cpus_does():
    for backend in ("cuda", "auto"):
        run("fit-gmm", SAMPLE, f"-k 12 --root --pca 16 --restarts 1 --backend {backend} -o {backend}.h5")
    found, expected = load("cuda.h5"), load("auto.h5")
    assert_allclose(found["pca_projection"], expected["pca_projection"], atol=1e-9)
    assert_allclose(found["log_likelihood"], expected["log_likelihood"], atol=1e-3)
    assert_allclose(found["means"], expected["means"], atol=1e-3)


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_a_sampled_start_with_weights_and_a_wild_row(covariance, monkeypatch):
    from fvcli.fit import card, defaults, measure

    monkeypatch.setattr(card, "CHUNK_VALUES", 1 << 17)
    monkeypatch.setattr(defaults, "MIN_BATCH_ROWS", 300)
    monkeypatch.setattr(defaults, "USUAL_BATCH_ROWS", 300)
    monkeypatch.setattr(measure, "PCA_ROWS", 1)
    rows = clusters(8000)
    rows[77, 0] = -9999
    weights = np.random.default_rng(0).integers(3, size=len(rows)) + (rows[:, 0] == -9999.0)
    for given in ({"weights": 1.0 * weights}, {"pca": 4, "arcsinh": 50.0}):
        options = {"components": 7, "covariance": covariance, "restarts": 1, "max_iter": 2, **given}
        found, expected = (fit(rows, choose_backend(name), **options) for name in ("cuda", "auto"))
        assert_allclose(found.history, expected.history, atol=1e-3)


def test_adapting_keeps_the_constant_columns():
    rows = clusters(300)
    np.save("old.npy", rows * [1, 1, 0, 1, 1])
    np.save("new.npy", rows)
    run("fit-gmm old.npy -k 2 --restarts 1")
    for backend in ("cuda", "auto"):
        run(f"fit-gmm new.npy --init old.gmm.h5 --adapt 16 --backend {backend} -o {backend}.h5")
    assert_allclose(load("cuda.h5")["means"], load("auto.h5")["means"], atol=1e-9)


def test_a_full_card_streams_the_rows_and_changes_nothing(monkeypatch):
    import torch

    from fvcli.fit import card

    monkeypatch.setattr(card, "CHUNK_VALUES", 1 << 15)
    rows, backend = clusters(1000), choose_backend("cuda")
    options = {"components": 3, "pca": 4, "restarts": 1, "max_iter": 2}
    expected = fit(rows, backend, **options)
    failures = [torch.cuda.OutOfMemoryError()]
    top_two = card.CardStarter.top_two

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return top_two(*arguments)

    monkeypatch.setattr(card.CardStarter, "top_two", failing_once)
    found = fit(rows, backend, **options)
    assert not failures
    assert_array_equal(found.mixture.means, expected.mixture.means)

    failures += [torch.cuda.OutOfMemoryError()] * 2
    np.save("rows.npy", rows)
    fails("fit-gmm rows.npy -k 3 --backend cuda", saying=["read again in each pass", "ran out of memory"])


def test_plain_pytorch_serves_where_the_kernels_do_not_start(monkeypatch):
    from fvcli.backends.cuda import fit as kernels
    from fvcli.fit import card

    def no_compiler(*arguments):
        raise kernels.KernelsFailed("no C compiler")

    monkeypatch.setattr(card, "MIN_KERNEL_WORK", 0)
    monkeypatch.setattr(card, "has_kernels", lambda device: True)
    monkeypatch.setattr(kernels.KernelScorer, "_sums", no_compiler)
    rows = clusters(300)
    start = Diagonal(np.ones(2) / 2, rows[:2].astype(float), np.full((2, 5), 30.0))
    found, expected = (fit(rows, choose_backend(name), start, max_iter=2) for name in ("cuda", "auto"))
    assert_allclose(found.history, expected.history, rtol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_cards_survey_is_the_cpus(weighted):
    from fvcli.backends.cuda.device import to_device
    from fvcli.fit import card

    rows = Rows(clusters(500).round(1), np.arange(500.0) % 3 if weighted else None)
    device = choose_backend("cuda").device
    found = card._extremes(Rows(*(None if array is None else to_device(array, device) for array in rows)))
    assert_equal(asdict(found), asdict(Survey.of(rows, probe=False)))

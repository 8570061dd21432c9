"""What the backend contract does not cover of the cuda backend."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import SAMPLE, fails

from fvcli.backends import choose_backend
from fvcli.errors import FvError


@pytest.mark.cuda
def test_with_no_gpu_it_says_so(model):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "FVCLI_TORCH_DEVICE": ""}
    fails("encode", SAMPLE, "-m", model, "--backend cuda", env=hidden, saying="found no GPU")


@pytest.mark.cuda
def test_products_keep_their_precision_whatever_was_asked_before(gpu):
    import torch

    torch.set_float32_matmul_precision("medium")
    backend = choose_backend("cuda")
    assert torch.get_float32_matmul_precision() == "highest"
    vectors = np.random.default_rng(0).normal(size=(128, 256)).astype("f4")
    products = np.empty((128, 128), "f4")
    backend.dot_products(vectors, vectors, products)
    assert_allclose(products, vectors.astype(float) @ vectors.T, atol=5e-4)


def test_without_the_extra_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(FvError, match="`gpu` extra"):
        choose_backend("cuda")

"""What the backend contract does not cover of the cuda backend."""

import sys

import pytest
from support import SAMPLE, fails

from fvcli.backends import choose_backend
from fvcli.errors import FvError


@pytest.mark.cuda
def test_with_no_gpu_it_says_so(model):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "FVCLI_TORCH_DEVICE": ""}
    fails("encode", SAMPLE, "-m", model, "--backend cuda", env=hidden, saying="found no GPU")


def test_without_the_extra_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(FvError, match="`gpu` extra"):
        choose_backend("cuda")

"""What the backend contract does not cover of the cuda backend."""

import subprocess
import sys

import pytest
from support import SAMPLE, fails

COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from fvcli.backends import cuda, triton_kernels

for dtype, own in ((torch.float32, "*fp32"), (torch.float64, "*fp64")):
    for kernel in (triton_kernels.log_totals, triton_kernels.accumulate):
        constants = {"components": 256, "dims": 80, **cuda.TILES[dtype]}
        types = {"out": "*fp64", "totals": "*fp64", "edges": "*i64", "count": "i32"}
        types |= dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, {name: types.get(name, own) for name in kernel.arg_names}, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        assert compiled.asm["cubin"] and compiled.metadata.shared < 200_000
"""


@pytest.mark.cuda
def test_the_kernels_compile_for_an_h100(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
def test_with_no_gpu_it_says_so(model):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    fails("encode", SAMPLE, "-m", model, "--backend cuda", env=hidden, saying="found no GPU")


def test_without_the_extra_it_says_so():
    code = "import sys; sys.modules['torch'] = None; from fvcli.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "info", "--backend", "cuda"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "`gpu` extra" in done.stderr

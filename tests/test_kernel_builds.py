"""The C kernel as other compilers and flags build it."""

import os
import subprocess
import sys

import pytest
from support import ROOT, needs

pytestmark = pytest.mark.slow
CROSS_COMPILER = "aarch64-linux-gnu-gcc"


def test_fast_math_in_cflags_changes_no_result(tmp_path):
    """It would fold away the rounding in the kernel's 2^t, and flush the whole process's tiny numbers."""
    build = ["setup.py", "-q", "build", "--force", "--build-base", tmp_path, "--build-lib", tmp_path / "lib"]
    subprocess.run(
        [sys.executable, *build], cwd=ROOT, env=os.environ | {"CFLAGS": "-Ofast -ffast-math"}, check=True
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "lib")}
    code = "from fvcli.backends import _kernel; tiny = 1e-310; print(_kernel.__file__, tiny / 2 > 0)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.startswith(str(tmp_path))
    assert printed.endswith("True\n")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        ROOT / "tests" / "test_native_kernel.py",
        "-k",
        "any_shape",
    ]
    subprocess.run(tests, env=environment, check=True)


@needs(CROSS_COMPILER)
def test_it_compiles_for_neon():
    source = ROOT / "fvcli" / "backends" / "kernel_baseline.c"
    flags = ["-O2", "-Wall", "-Werror", "-fopenmp-simd", "-c"]
    subprocess.run([CROSS_COMPILER, *flags, source, "-o", "kernel.o"], check=True)

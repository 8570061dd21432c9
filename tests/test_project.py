"""The package as it is installed, its examples and its layers."""

import ast
import graphlib
import os
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from support import ROOT, SAMPLE, load, shell

# From the bottom up. A backend computes what a recipe asks for, so those two modules lie under the backends.
ORDER = """
    errors progress options digest batch io mixture encode.options encode.recipe backends engine extract
    fit mle encode search learn upstream pipeline loading assign plots info merge sklearn torch cli
"""
LAYERS = ORDER.split()


def test_no_imports_run_in_a_circle():
    """Those inside functions count too."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "fvcli").rglob("*.py")
    }
    del modules["fvcli"]  # it names the estimators, and imports them only when asked
    imports = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else []:
                whole = f"{node.module}.{alias.name}"
                imports[name] |= {whole if whole in modules else node.module} - {name}
    assert set(modules) <= set(graphlib.TopologicalSorter(imports).static_order())


def layer(module):
    holders = [name for name in LAYERS if f"{module}.".startswith(f"fvcli.{name}.")]
    return LAYERS.index(max(holders, key=len))


def test_imports_point_down():
    for path in (ROOT / "fvcli").rglob("*.py"):
        own = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        if own.startswith("fvcli.__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fvcli."):
                for alias in node.names:
                    assert layer(f"{node.module}.{alias.name}") <= layer(own), f"{own} imports {node.module}"


@pytest.mark.parametrize(
    ("makefile", "given"), [("demo.mk", "DATA"), ("cluster/Makefile", "FIT='-k 2' INPUT")]
)
def test_makefiles_run_in_parallel_and_only_once(makefile, given):
    make = f"make -j 4 -f {ROOT}/examples/{makefile} {given}={SAMPLE}"
    assert "fvcli kernel" in shell(make).stdout
    assert "fvcli " not in shell(make).stdout


def test_the_speech_example():
    os.mkdir("sounds")
    random = np.random.default_rng(0)
    for digit, index in np.ndindex(2, 10):
        tone = 3000 * np.sin(np.arange(4000) * (0.3 + digit)) + random.normal(0, 300, 4000)
        wavfile.write(f"sounds/{digit}_tone_{index}.wav", 8000, tone.astype(np.int16))
    assert (
        shell(f"make -f {ROOT}/examples/speech/Makefile DATA=sounds").stderr.count(
            "accuracy 100.00% (10 of 10)"
        )
        == 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [True, False])
def test_a_wheel_works_outside_the_checkout(compiler):
    source = Path("source")
    shutil.copytree(ROOT / "fvcli", source / "fvcli", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    shell(f"{'' if compiler else 'CC=/nowhere'} python -m build source --outdir wheels")
    shell("python -m venv fresh && fresh/bin/pip install --no-deps wheels/*.whl")
    # The dependencies come from here; a path, unlike a site, does not bring this checkout along.
    fvcli = f"PYTHONPATH={sysconfig.get_path('platlib')} fresh/bin/fvcli"
    shell(f"{fvcli} fit-gmm {SAMPLE} && {fvcli} info > info")
    assert ("native" in Path("info").read_text()) == compiler
    assert load("descriptors.gmm.h5")["means"].shape == (64, 128)
    assert list(Path("fresh").rglob("fvcli/py.typed"))

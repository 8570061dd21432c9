import os
from importlib.util import find_spec

import pytest

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it, before NumPy loads

pytest.register_assert_rewrite("support")

import h5py  # noqa: E402
from support import SAMPLE, fit, run, save_mixture  # noqa: E402

from fvcli.backends import choose_backend  # noqa: E402

os.environ.pop("PYTHONUNBUFFERED", None)  # it hides failures on pipes


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def outside_make(monkeypatch):
    """Or the flags of `make -s test` would reach the Makefiles under test."""
    monkeypatch.delenv("MAKEFLAGS", raising=False)


@pytest.fixture(scope="session")
def sift():
    with h5py.File(SAMPLE) as file:
        return file["descriptors"][:]


@pytest.fixture(scope="session")
def mixture(sift):
    """Fitted to real SIFT, so that its weights and its variances are all unequal."""
    return fit(sift, components=24, max_iter=5).mixture


@pytest.fixture(scope="session")
def model(mixture, tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("model") / "model.npz", **mixture.arrays())


@pytest.fixture(scope="session")
def vectors(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "vectors.h5"
    run("encode", SAMPLE, "-m", model, "-o", path)
    return path


@pytest.fixture(scope="session")
def gpu():
    """The cuda backend runs on a card if there is one, and otherwise on PyTorch's CPU device."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        os.environ["FVCLI_TORCH_DEVICE"] = "cpu"


@pytest.fixture(params=["numpy", "native", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    if request.param == "native" and not find_spec("fvcli.backends._kernel"):
        pytest.skip("the C kernel was not built")
    return choose_backend(request.param)

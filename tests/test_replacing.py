"""An output replaces only what could be an earlier output of the same kind."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image
from support import SAMPLE, fails, load, run, save_hdf5, save_mixture

from fvcli.io.kinds import KINDS


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    """Four items of three dimensions, and their vectors of length 14."""
    random = np.random.default_rng(0)
    np.save("x.npy", random.normal(size=(4, 20, 3)).astype("f4"))
    Path("y.csv").write_text("name,label\nx/0,1\nx/1,2\nx/2,1\nx/3,2\n")
    save_mixture("m.npz", weights=[0.5, 0.5], means=random.normal(size=(2, 3)), variances=np.ones((2, 3)))
    run("encode x.npy -m m.npz --labels y.csv -o v.h5")


def assert_kept(name, *arguments):
    before = Path(name).read_bytes()
    fails(*arguments, "-o", name, saying=[name, "--force"])
    assert Path(name).read_bytes() == before


COMMANDS = {
    "vectors": "encode x.npy -m m.npz --labels y.csv",
    "kernel": "kernel v.h5",
    "neighbours": "kernel v.h5 --top 2",
    "table": "predict x.npy -m m.npz",
    "report": "divergence m.npz m.npz --samples 100",
    "estimate": "mle x.npy",
}


@pytest.mark.parametrize("kind", COMMANDS)
def test_each_output_is_replaced_by_its_own_kind_and_by_no_other(kind):
    for format in KINDS[kind].formats:
        for _ in range(2):
            run(COMMANDS[kind], "--format", format, "-o", format)
        for other in COMMANDS.keys() - {kind}:
            assert_kept(format, COMMANDS[other], "--format", KINDS[other].formats[0])


@pytest.mark.parametrize("format", ["npy", "npz", "mat", "safetensors", "csv", "libsvm"])
def test_other_options_replace_earlier_vectors(format):
    run(f"encode x.npy -m m.npz -o out.{format}")
    before = Path(f"out.{format}").read_bytes()
    run(f"encode x.npy -m m.npz --parts means --select x/0 -o out.{format}")
    assert Path(f"out.{format}").read_bytes() != before


def test_an_unmarked_npy_of_the_right_shape_is_an_earlier_output():
    """That is how the first release wrote them."""
    np.save("out.npy", np.zeros((3, 14), "f4"))
    run("encode x.npy -m m.npz -o out.npy")
    assert (np.load("out.npy") == load("v.h5")["vectors"]).all()
    np.save("gram.npy", np.zeros((4, 4), "f4"))
    run("kernel v.h5 -o gram.npy")
    assert np.load("gram.npy").all()


@pytest.mark.parametrize("options", ["-m m.npz", "-m one.npz --parts means"])
def test_a_forgotten_name_does_not_destroy_the_first_input(options):
    """With one component's means, vectors are as wide as descriptors."""
    save_mixture("one.npz", weights=[1], means=np.zeros((1, 3)), variances=np.ones((1, 3)))
    for name in "abc":
        np.save(f"{name}.npy", np.ones((20, 3), "f4"))
    assert_kept("a.npy", "encode b.npy c.npy", options)


def test_the_files_of_users_are_kept():
    rows = np.ones((4, 14), "f4")
    shutil.copy("m.npz", "other_model.npz")
    scipy.io.savemat("descriptors.mat", {"vectors": rows})
    save_hdf5("precious.h5", {"vectors": rows})
    np.save("counts.npy", rows.astype(int))
    np.insert(np.ones((4, 3), "f4").view("i4"), 0, 3, axis=1).tofile("sift.fvecs")
    Path("features.csv").write_text("name,label,age\nann,1,30\n")
    Path("sparse.libsvm").write_text("1 1:0.5 7:0.1\n")
    Path("cut.npz").write_bytes(Path("m.npz").read_bytes()[:99])
    Path("notes").write_text("Do not lose this.")
    for name in ("other_model.npz", "descriptors.mat", "precious.h5", "counts.npy", "sift.fvecs"):
        assert_kept(name, "encode x.npy -m m.npz")
    for name in ("y.csv", "features.csv", "sparse.libsvm", "cut.npz", "notes"):
        assert_kept(name, "encode x.npy -m m.npz")
        assert_kept(name, "kernel v.h5")
    assert_kept("y.csv", "predict x.npy -m m.npz")
    Path("settings.json").write_text('{\n  "classes": []\n}')
    assert_kept("settings.json", "mle x.npy")
    run("kernel v.h5 -o precious.h5 --force")
    assert "kernel" in load("precious.h5")


def test_an_empty_file_is_replaced():
    Path("out").touch()
    run("kernel v.h5 -o out")
    assert "kernel" in load("out")


@pytest.mark.parametrize("format", KINDS["picture"].formats)
def test_pictures(format):
    for _ in range(2):
        run(f"plot v.h5 -o out.{format}")
    Image.new("L", (2, 2)).save("photo.png")
    assert_kept("photo.png", "plot v.h5")


@pytest.mark.parametrize("suffix", ["txt", "pt", "parquet", "csv.gz", "json", "PKL"])
def test_a_suffix_that_promises_another_format(suffix):
    fails("encode", SAMPLE, f"-m m.npz -o out.{suffix}", saying="cannot be written as", status=2)


def test_suffixes_that_promise_nothing_or_only_text():
    run("encode x.npy -m m.npz -o run.k2")
    assert "vectors" in load("run.k2")
    run("mle x.npy -o estimate.txt")
    assert Path("estimate.txt").read_text().startswith("{")
    run("encode x.npy -m m.npz --format libsvm -o train.txt")
    assert Path("train.txt").read_text().startswith("0 1:")

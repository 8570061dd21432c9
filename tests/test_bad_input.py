"""Bad input ends in status 1 and a message with the place, the cause and the remedy."""

import os
import pickle
import resource
from pathlib import Path

import h5py
import numpy as np
import pytest
from fixtures import Bomb
from numpy.lib import format as npy_format
from numpy.testing import assert_array_equal
from support import SAMPLE, encode, fails, load, read, report, run, save_hdf5, save_mixture, save_packed

from fvcli.errors import FvError

ROWS = np.ones((6, 128), np.float32)


@pytest.mark.parametrize(
    ("command", "value", "word", "dtype"),
    [
        ("fit-gmm -k 2", np.nan, "NaN", "f4"),
        ("fit-gmm -k 2", -np.inf, "infinite", "f2"),
        ("encode -m {}", np.nan, "NaN", "f4"),
        ("encode -m {}", -np.inf, "infinite", "f2"),
        ("kernel -m {}", np.nan, "NaN", "f4"),
        ("mle", -np.inf, "infinite", "f2"),
        ("predict -m {}", np.nan, "NaN", "f4"),
    ],
)
def test_values_that_are_not_finite(model, sift, command, value, word, dtype):
    bad = sift[:9000].astype(dtype)
    bad[8500, 3] = value
    save_hdf5("x.h5", {"good": sift[:9], "bad": bad})
    fails(command.format(model), "x.h5", saying=f"x.h5, item 'bad': row 8500 is {word} in column 3")
    assert os.listdir() == ["x.h5"]


@pytest.mark.parametrize(
    ("command", "scale"), [("fit-gmm -k 2", 1e200), ("fit-gmm -k 2", 1e-200), ("mle", 1e200)]
)
def test_values_that_cannot_be_squared(command, scale):
    np.save("x.npy", np.arange(9.0) * scale)
    fails(command, "x.npy", saying="Rescale")


def test_a_vector_that_is_not_finite():
    np.save("x.npy", [[1, 2], [np.nan, 0]])
    fails("kernel x.npy", saying="item 'x/1': row 1 holds NaN")


def test_shapes_are_checked_before_any_rows_are_read(model):
    save_hdf5("x.h5", {"a": ROWS * np.nan, "b": ROWS[:, :64]})
    fails("encode x.h5 -m", model, saying=["item 'b'", "dimension 64, and the model takes 128"])


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.npz"])
def test_truncated_files(name):
    {"x.npy": np.save, "x.npz": np.savez, "x.h5": lambda path, x: save_hdf5(path, {"x": x})}[name](name, ROWS)
    os.truncate(name, os.path.getsize(name) - 100)
    with pytest.raises(FvError, match=f"(?s){name}.*truncated.*Copy it again"):
        read(name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (pickle.dumps(Bomb()), "pickle"),
        (b"<html>404</html>", "not really .h5"),
    ],
)
def test_files_that_are_not_data(content, cause):
    Path("x.h5").write_bytes(content)
    with pytest.raises(FvError, match=f"(?s)x.h5.*{cause}"):
        read("x.h5")
    assert not os.path.exists("exploded")


def test_pickles_inside_numpy_files():
    np.save("blank.npy", None)
    np.savez("x.npz", descriptors=np.array([Bomb()]))
    fails("mle blank.npy", saying=["pickle", "blank image"])
    fails("mle x.npz", saying="pickle")
    assert not os.path.exists("exploded")


def test_dead_links_and_missing_sources():
    os.symlink("gone.npy", "link.npy")
    fails("mle link.npy", saying="dead link to gone.npy")
    fails(
        "mle",
        save_hdf5("a.h5", {"x": ROWS, "y": h5py.ExternalLink("gone.h5", "y")}),
        saying=["'y'", "gone.h5"],
    )
    with h5py.File("b.h5", "w") as file:
        layout = h5py.VirtualLayout(ROWS.shape, "f4")
        layout[:] = h5py.VirtualSource("gone.h5", "x", ROWS.shape)
        file.create_virtual_dataset("x", layout)
    fails("mle b.h5", saying="virtual source gone.h5::x is missing")


def test_bad_models(mixture, model):
    good = mixture.arrays()
    for change, cause in [
        ({"variances": -good["variances"]}, "component 0 has a negative variance"),
        ({"variances": 0 * good["variances"]}, "singular"),
        ({"weights": 2 * good["weights"]}, "weights sum to 2"),
        ({"means": good["means"].T}, "do not fit"),
        ({"means": good["means"] * np.nan}, "NaN"),
    ]:
        fails("encode", SAMPLE, "-m", save_mixture("bad.npz", **good | change), saying=["bad.npz", cause])
    fails("encode", model, "-m", model, saying="mixture file, not descriptors")
    fails("encode", SAMPLE, "-m", SAMPLE, saying="not a model")
    fails("kernel", SAMPLE, saying="model")


def test_a_newer_format(vectors):
    Path("x.h5").write_bytes(vectors.read_bytes())
    with h5py.File("x.h5", "a") as file:
        file.attrs["format_version"] = 99
    fails("kernel x.h5", saying=["format version 99", "Upgrade"])


def test_absurd_sizes_are_refused_under_a_memory_cap():
    with open("a.npy", "wb") as file:
        npy_format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 128)}
        )
    with open("b.npy", "wb") as file:
        npy_format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 0, 128)}
        )
    with h5py.File("c.h5", "w") as file:
        file.create_dataset("x", (10**12, 128), "f4", chunks=(64, 128))[0] = 1
    Path("d.fvecs").write_bytes(np.int32([2**31 - 1, 0, 0]).tobytes())
    for name, cause in {
        "a.npy": "claims",
        "b.npy": "limit",
        "c.h5": "never written",
        "d.fvecs": "truncated",
    }.items():
        fails(
            "mle",
            name,
            saying=cause,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30,) * 2),
        )


def test_skip_in_fit_gmm_and_mle(sift):
    long = sift.astype("f4")
    long[9000, 0] = np.nan
    save_packed("x.h5", [sift[:50], long])
    run("fit-gmm x.h5 -k 2 --on-error skip")
    for found in (report("info x.gmm.h5 --json"), report("mle x.h5 --on-error skip")):
        assert found.get("rows", found.get("n")) == 50
        assert found["skipped"] == [
            {"name": "x/1", "reason": "x.h5, item 'x/1': row 9000 is NaN in column 0"}
        ]


def test_skip_carries_on_and_records(mixture, model, sift):
    long = sift.astype("f4")
    long[9000, 0] = np.nan
    save_packed("a.h5", [sift[:5], long, ROWS * np.inf, sift[5:9]], names=["p", "long", "q", "r"])
    np.save("b.npy", ROWS[:, :3])
    Path("c.npy").write_bytes(b"junk")
    messages = run("encode a.h5 b.npy c.npy --on-error skip -o out.h5 -q -m", model).stderr
    found = load("out.h5")
    assert found["names"] == ["p", "r"]
    assert_array_equal(found["vectors"], encode(mixture, [sift[:5], sift[5:9]]))
    assert sorted(found["skipped_names"]) == ["b", "c", "long", "q"]
    assert all(reason in messages for reason in found["skipped_reasons"])
    fails("encode b.npy --on-error skip -m", model, saying="no item is left")

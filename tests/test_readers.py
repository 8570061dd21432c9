"""Each producer's layout gives the numbers that went in."""

import os
import struct
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.io
from fixtures import SQUARE, A, B, check, save_matlab73, save_vecs
from numpy.testing import assert_array_equal
from support import encode, load, read, report, run, save_hdf5, save_packed, shell

from fvcli.engine import plan
from fvcli.errors import FvError
from fvcli.io.containers import open_container
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog
from fvcli.mixture.file import load_model

RANDOM = np.random.default_rng(0)


def points(rows):
    return np.zeros((len(rows), 2), "f4")


@pytest.mark.parametrize(
    "dtype", ["f2", ">f2", "f4", ">f4", "f8", "g", "u1", "i1", ">i2", "u4", "i8", ">u8", "?"]
)
@pytest.mark.parametrize("order", "CF")
def test_every_type_and_order_gives_the_same_vector(mixture, model, sift, dtype, order):
    rows = np.asarray(sift[:30] // 2, dtype, order)
    np.save("x.npy", rows)
    save_hdf5("x.h5", {"x": rows})
    found = encode(mixture, [read("x.npy")["x"], read("x.h5")["x"], np.array(rows, "f4", order="C")])
    assert_array_equal(found[:2], found[[2, 2]])


def test_bfloat16():
    halves = (A.view("u4") >> 16).astype("<u2").view("V2")
    np.save("x.npy", halves)
    check(read("x.npy"), {"x": A})
    check(read(save_hdf5("x.h5", {"tokens": halves})), {"x": A})


def test_hloc():
    datasets = {"db/3.jpg/descriptors": np.empty(0), "db/3.jpg/keypoints": np.empty((0, 2))}
    for name, rows in {"db/10.jpg": A, "db/2.jpg": B, "q/1.jpg": SQUARE}.items():
        datasets |= {f"{name}/descriptors": rows.T.astype("f2"), f"{name}/keypoints": points(rows)}
        datasets |= {f"{name}/scores": np.ones(len(rows)), f"{name}/image_size": [640, 480]}
    check(
        read(save_hdf5("x.h5", datasets)), {"db/2.jpg": B, "db/3.jpg": [], "db/10.jpg": A, "q/1.jpg": SQUARE}
    )
    check(read("x.h5::db/10.jpg"), {"db/10.jpg": A})
    check(read("x.h5::/db/2.jpg/descriptors"), {"db/2.jpg": B})


def test_a_lone_square_item_is_not_guessed():
    save_hdf5("x.h5", {"1.jpg/descriptors": SQUARE.T, "1.jpg/keypoints": points(SQUARE)})
    with pytest.raises(FvError, match="--layout DN"):
        read("x.h5")
    check(read("x.h5", layout="DN"), {"1.jpg": SQUARE})


def test_a_dataset_for_each_item():
    save_hdf5("x.h5", {"im10": A, "im2": B, "none": np.empty(0), "a note": "text", "version": 3})
    check(read("x.h5"), {"im2": B, "im10": A, "none": []})
    check(read("x.h5::im2", "x.h5::im10"), {"im2": B, "im10": A})


def test_slides():
    os.makedirs("slides/b")
    for name, rows in {"slides/TCGA.01.h5": SQUARE, "slides/b/x.y.H5": B}.items():
        with h5py.File(name, "w") as file:
            file.create_dataset("features", data=rows, chunks=(1, 8))
            file["coords"] = points(rows)
    Path("slides/labels.csv").write_text("name,label\n")
    Path("slides/._TCGA.01.h5").write_text("a file manager's litter")
    check(read("slides"), {"TCGA.01": SQUARE, "b/x.y": B})
    with pytest.raises(FvError, match="no descriptors; found: coords"):
        read(save_hdf5("patches.h5", {"coords": points(A)}))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_under_any_suffix(save):
    os.mkdir("d")
    for name, rows in {"x.jpg.d2-net": A, "y.png.other": SQUARE}.items():
        with open(f"d/{name}", "wb") as file:
            save(file, descriptors=rows, keypoints=np.ones((len(rows), 3)), scores=np.ones(len(rows)))
    check(read("d"), {"x.jpg": A, "y.png": SQUARE})


@pytest.mark.parametrize(
    "save", [scipy.io.savemat, lambda *given: scipy.io.savemat(*given, do_compression=True), save_matlab73]
)
def test_matlab(save):
    cells = np.empty((2, 2), object)
    cells[0, 0], cells[1, 0], cells[0, 1], cells[1, 1] = A.T, np.empty((0, 0)), B.T.astype("u1"), A[:1].T
    save(
        "cells.mat",
        {"sets": cells, "title": "some text", "mask": np.ones((8, 3), bool), "k": np.ones((1, 1))},
    )
    check(read("cells.mat"), {"cells/0": A, "cells/1": [], "cells/2": B, "cells/3": A[:1]})
    save("one.mat", {"descrs": A.T, "frames": np.ones((4, 5))})
    check(read("one.mat"), {"one": A})
    save("stack.mat", {"x": np.dstack([A.T, A.T + 1])})
    check(read("stack.mat"), {"stack/0": A, "stack/1": A + 1})
    save("map.mat", {"hog": B.reshape(4, 5, 8)})
    check(read("map.mat", layout="HWD"), {"map": B})


@pytest.mark.parametrize("save", [scipy.io.savemat, save_matlab73])
def test_a_vlfeat_mixture(save):
    means, variances = A[:3], B[:3] + 1
    save(
        "gmm.mat",
        {"means": means.T, "covariances": variances.T, "priors": np.float32([[0.2], [0.3], [0.501]])},
    )
    mixture = load_model(Files(), "gmm.mat").mixture
    assert_array_equal(mixture.means, means)
    assert_array_equal(mixture.variances, variances)
    assert mixture.weights.sum() == pytest.approx(1, abs=1e-15)


def test_a_large_npz_member():
    rows = np.asfortranarray(np.tile(B, (3000, 1)))
    np.savez_compressed("x.npz", rows)
    check(read("x.npz"), {"x": rows})


def test_librosa():
    np.save("a.npy", A.T)
    np.save("b.npy", B.T)
    with pytest.raises(FvError, match="--layout DN"):
        read("a.npy", "b.npy")
    check(read("a.npy", "b.npy", layout="dn"), {"a": A, "b": B})


@pytest.mark.parametrize("layout", ["BDHW", "BHWD", "HWDB", "DWBH"])
@pytest.mark.parametrize("order", "CF")
def test_any_part_of_a_feature_map(layout, order):
    maps = RANDOM.normal(size=(2, 70, 9, 11))
    np.save("x.npy", np.asarray(maps.transpose(["BHWD".index(axis) for axis in layout]), order=order))
    item = open_catalog(Files(), ["x.npy"], InputOptions(layout=layout)).items[1]
    for start, stop in [(0, 630), (4, 5), (7, 600)]:
        assert_array_equal(item.read(start, stop).values, maps[1].reshape(-1, 11)[start:stop])


def test_tokens_and_rows_as_items():
    np.save("x.npy", np.stack([B, B + 1]))
    check(read("x.npy", drop_rows=5), {"x/0": B[5:], "x/1": B[5:] + 1})
    np.save("y.npy", A[:2])
    check(read("y.npy", layout="BD"), {"y/0": A[:1], "y/1": A[1:2]})
    np.save("z.npy", np.ones((2, 3, 4, 5)))
    with pytest.raises(FvError, match="--layout"):
        read("z.npy")


def test_a_search_benchmark_is_not_four_items():
    save_hdf5("x.h5", {"train": B, "test": A, "neighbors": A, "distances": A})
    with pytest.raises(FvError, match=r"(?s)distances, neighbors, test, train.*FILE::PATH"):
        read("x.h5")
    check(read("x.h5::train"), {"train": B})


@pytest.mark.parametrize(("name", "dtype"), [("x.fvecs", "f4"), ("x.BVECS", "u1")])
def test_vecs(name, dtype):
    save_vecs(name, B.astype(dtype))
    check(read(name), {"x": B})
    with open(name, "r+b") as file:
        file.seek(3 * (4 + B[0].astype(dtype).nbytes))
        file.write(struct.pack("<i", 7))
    with pytest.raises(FvError, match="row 3 claims 7"):
        read(name)


@pytest.mark.parametrize("compression", [hdf5plugin.Blosc(), hdf5plugin.LZ4(), hdf5plugin.Zstd()])
def test_plugin_filters(compression):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=np.tile(B, (50, 1)), **compression)
    assert report("mle x.h5")["classes"][0]["mean"] == pytest.approx(B.mean(axis=0))
    Path("hdf5plugin.py").write_text("raise ImportError")
    assert "pip install hdf5plugin" in run("mle x.h5", env={"PYTHONPATH": "."}, status=1).stderr


def test_one_huge_chunk():
    rows = np.tile(B, (2000, 1))
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=rows.shape, compression="gzip")
    check(read("x.h5"), {"x": rows})


def test_links_and_virtual_datasets():
    os.mkdir("d")
    save_hdf5("d/other.h5", {"b": B})
    with h5py.File("d/x.h5", "w", userblock_size=512) as file:
        file["a"], file["soft"], file["far"] = A, h5py.SoftLink("/a"), h5py.ExternalLink("other.h5", "b")
        file["group/loop"] = h5py.SoftLink("/")
        layout = h5py.VirtualLayout(B.shape, "f4")
        layout[:] = h5py.VirtualSource("other.h5", "b", B.shape)
        file.create_virtual_dataset("virtual", layout)
    check(read("d/x.h5"), {"a": A, "far": B, "soft": A, "virtual": B})


def test_packed_items():
    save_packed("x.h5", [A, A[:0], B], names=["p", "q", "r"])
    check(read("x.h5"), {"p": A, "q": [], "r": B})
    check(read(save_packed("none.h5", [A[:0], A[:0]])), {"none/0": [], "none/1": []})
    check(read(save_packed("y.h5", [A, B])), {"y/0": A, "y/1": B})
    with pytest.raises(FvError, match="offsets do not rise"):
        read(save_hdf5("z.h5", {"descriptors": B, "offsets": [0, 5, 19]}))


def test_lists_selections_and_names():
    for name, rows in {"a/x.npy": A, "b/x.npy": B, "b/y[1].npy": SQUARE}.items():
        os.makedirs(name[0], exist_ok=True)
        np.save(name, rows)
    Path("inputs").write_text("\ufeff# made by ls\r\nb/x.npy\r\n\r\n a/x.npy \r\n")
    check(read("@inputs", names="path"), {"b/x.npy": B, "a/x.npy": A})
    Path("names").write_text("b/y[1]\na/x\n")
    check(read(".", select=("@names",)), {"b/y[1]": SQUARE, "a/x": A})
    check(read(".", select=("*/x",)), {"a/x": A, "b/x": B})
    with pytest.raises(FvError, match="selects no item"):
        read(".", select=("z*",))
    with pytest.raises(FvError, match="--names path"):
        open_catalog(Files(), ["@inputs"], InputOptions()).require_unique_names()


def test_arrays_joined_on_a_pipe(mixture, model, sift):
    np.save("a.npy", sift[:9])
    np.save("b.npy", sift[9:30].astype("f8"))
    shell(f"cat a.npy b.npy | fvcli encode - -m <(cat {model}) -o - | cat > out.h5")
    assert load("out.h5")["names"] == ["stdin/0", "stdin/1"]
    assert_array_equal(load("out.h5")["vectors"], encode(mixture, [sift[:9], sift[9:30]]))


def test_a_file_that_another_program_has_locked():
    with h5py.File("x.h5", "w") as file:
        file["x"] = A
        file.flush()
        assert report("info x.h5 --json")["rows"] == 5


def test_info_shows_the_decision():
    save_hdf5("x.h5", {"a/descriptors": A.T, "a/keypoints": points(A), "b/descriptors": np.empty(0)})
    found = report("info x.h5 --json")
    expected = {
        "datasets": ["a/descriptors"],
        "axes": ["DN"],
        "items": 2,
        "rows": 5,
        "empty_items": 1,
        "names": ["a", "b"],
    }
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    "options", [{}, {"drop_rows": 1}, {"weights": "mass"}, {"select": ("x/1*", "x/3", "x/2")}], ids=str
)
def test_items_read_together_are_those_read_alone(options):
    random = np.random.default_rng(0)
    items = [random.normal(size=(rows, 3)) for rows in random.choice([0, 1, 2, 300, 3000, 9000], 40)]
    save_packed("x.h5", items, mass=random.random(sum(map(len, items))))
    spans = plan.whole(open_catalog(Files(), ["x.h5"], InputOptions(**options)).items)
    for span, pieces in zip(spans, plan.Block(0, spans).read(), strict=True):
        for found, piece in zip(pieces, span.pieces(), strict=True):
            np.testing.assert_equal(found, piece.read())


def test_a_large_groups_names_stay_in_the_cache():
    """Otherwise HDF5 reads them all again for each one."""
    save_hdf5("x.h5", {f"{i:05000}": B for i in range(600)})
    container = open_container(Files().find("x.h5"))
    assert len(container.arrays()) == 600
    assert container.file.id.get_mdc_size()[0] > 600 * 5000


@pytest.mark.parametrize("array", [B, np.stack([B, B + 1]), np.asfortranarray(B), B.astype(">f4"), B > 50])
def test_reading_into_a_given_array(array):
    np.save("x.npy", array)
    item = open_catalog(Files(), ["x.npy"], InputOptions(drop_rows=1)).items[-1]
    out = np.empty((4, 8), item.dtype)
    assert item.read(2, 6, out=out).values is out
    assert_array_equal(out, array.reshape(-1, 20, 8)[-1, 3:7])

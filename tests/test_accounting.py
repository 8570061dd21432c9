"""Every file and array is read, is a companion or is reported; and axes follow evidence."""

import gzip
import json
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from fixtures import SQUARE, A, B, catalog, check
from numpy.testing import assert_allclose, assert_array_equal
from support import read, save_hdf5, save_packed

from fvcli.cli.info import info
from fvcli.errors import FvError
from fvcli.info import about
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions
from fvcli.io.stages import Stages
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model

TALL = np.arange(275 * 12.0).reshape(275, 12)


def model_of(dims, **more):
    return Model(Diagonal(np.ones(1), np.zeros((1, dims)), np.ones((1, dims))), **more)


def rows_of(found):
    return {item.name: item.read(0, item.rows).values for item in found.items}


def positions(item):
    item.measure()
    return item.read(0, item.rows).positions


def test_an_array_that_may_be_an_item_does_not_vanish():
    save_hdf5("x.h5", {"cat": A, "dog": B, "features": SQUARE})
    with pytest.raises(FvError, match=r"(?s)'cat'.*FILE::PATH"):
        read("x.h5")
    check(read("x.h5::*"), {"cat": A, "dog": B, "features": SQUARE})
    save_hdf5("y.h5", {"a": A, "b": B, "squeezed": A[0]})
    with pytest.raises(FvError, match="'squeezed'"):
        read("y.h5")


def test_no_array_takes_the_place_of_one_that_cannot_be_read():
    ragged = np.array([A.ravel(), B.ravel()], object)
    np.savez("ragged.npz", X=ragged, y=np.eye(2))
    with h5py.File("vlen.h5", "w") as file:
        file.create_dataset("features", data=ragged, dtype=h5py.vlen_dtype("f4"))
        file["shapes"] = [A.shape, B.shape]
    save_hdf5("cells.h5ad", {"X/data": [1.0], "X/indices": [0], "X/indptr": [0, 1], "obsm/X_pca": A})
    for name, cause in {"ragged.npz": "pickle", "vlen.h5": "array of arrays", "cells.h5ad": "sparse"}.items():
        with pytest.raises(FvError, match=cause):
            read(name)


def test_info_shows_what_is_read_what_is_a_companion_and_what_is_reported(caplog):
    os.mkdir("d")
    save_hdf5("d/x.h5", {"features": A, "coords": A[:, :2], "attention": A[:, :3], "note": "text"})
    Path("d/labels.csv").write_text("x,cat\n")
    Path("d/x.jpg").write_bytes(b"\xff\xd8\0")
    found = about(Files(), "d", InputOptions(labels=("d/labels.csv",)))
    assert found["datasets"] == ["features"]
    assert found["companions"] == ["d/labels.csv", "coords", "note"]
    assert found["not_read"] == ["d/x.jpg", "d/x.h5::attention (5, 3)"]
    assert caplog.messages == ["1 file is not read: d/x.jpg", "1 array is not read: d/x.h5::attention (5, 3)"]


def test_info_shows_a_models_parameters_only_on_a_terminal(monkeypatch, capsys):
    np.savez("m.npz", weights=[1.0], means=[[12.5, 3]], variances=[[4.0, 1]])
    for terminal in (False, True):
        monkeypatch.setattr(sys.stdout, "isatty", lambda terminal=terminal: terminal)
        info.main(["m.npz"], standalone_mode=False)
        assert ("12.5" in capsys.readouterr().out) == terminal


def test_a_folder_that_is_mostly_unreadable():
    np.save("x.npy", A)
    for i in range(60):
        Path(f"{i}.htk").write_bytes(bytes(20))
    with pytest.raises(FvError, match=r"60 files .*0\.htk"):
        read(".")


def test_a_folder_of_tables():
    Path("a.csv").write_text("x,y\n1,2\n")
    Path("b.csv.gz").write_bytes(gzip.compress(b"y,x\n4,3\n"))
    Path("c.csv").write_text("")
    Path("d.csv").write_text("x,y\n")
    save_hdf5("earlier.gmm.h5", {"means": A})
    with h5py.File("earlier.gmm.h5", "a") as file:
        file.attrs["fvcli_kind"] = "mixture"
    check(read("."), {"a": [[1, 2]], "b": [[3, 4]], "c": [], "d": []})


@pytest.mark.parametrize(
    "content",
    [
        b"2 128\n1.5 2.5 1.2 0.3\n" + (b" 1" * 20 + b"\n") * 6 + b" 1" * 8,
        b"128\n2\n" + (b"1.5 " * 133 + b"\n") * 2,
        b"%YAML:1.0\n---\ndescriptors: !!opencv-matrix\n   rows: 2\n",
        b"\0\0\0\2\0\1\x86\xa0\0\4\0\x09" + bytes(8),
        b"# Created by Octave 10.3.0\n# name: X\n# type: matrix\n 1 2\n",
    ],
    ids=["Lowe", "Oxford", "OpenCV", "HTK", "Octave"],
)
def test_other_formats_are_called_that(content):
    Path("x.key").write_bytes(content)
    with pytest.raises(FvError, match="not a format that fvcli reads"):
        read("x.key")


def test_labels_beside_the_rows_are_their_classes():
    np.savez("x.npz", features=A, labels=[7, 7, 3, 7, 3])
    item = catalog("x.npz", row_labels=True, drop_rows=1).items[0]
    assert [item.fields.class_names[code] for code in item.row_classes(0, 4)] == ["7", "3", "7", "3"]
    assert catalog("x.npz", layout="BD").labels == ["7", "7", "3", "7", "3"]
    assert catalog("x.npz").labels is None


@pytest.mark.parametrize(
    "variables",
    [{"X": TALL}, {"X": TALL[:, :1]}, {"X": TALL, "y": TALL[:, :3]}],
    ids=["table", "column", "Xy"],
)
def test_a_tall_matlab_matrix_is_not_guessed(variables):
    scipy.io.savemat("x.mat", variables)
    with pytest.raises(FvError, match="--layout ND"):
        read("x.mat")


def test_evidence_turns_a_matlab_matrix():
    scipy.io.savemat("x.mat", {"X": TALL})
    scipy.io.savemat("y.mat", {"X": TALL[:200]})
    check(read("x.mat", "y.mat"), {"x": TALL, "y": TALL[:200]})
    for dims, expected in {12: TALL, 275: TALL.T}.items():
        found = catalog("x.mat", drop_rows=1)
        model_of(dims).check(found)
        check(rows_of(found), {"x": expected[1:]})
    scipy.io.savemat("d2.mat", {"descriptors": A, "keypoints": np.ones((5, 3))})
    check(read("d2.mat"), {"d2": A})


def test_labels_in_the_same_file_are_no_item(caplog):
    scipy.io.savemat("x.mat", {"X": TALL, "y": np.arange(275)[:, None] % 2})
    found = catalog("x.mat", labels=("x.mat::y",), row_labels=True)
    assert (found.require(None), found.items[0].fields.class_names) == (12, ("0", "1"))
    np.savez("x.npz", X=SQUARE, y=np.arange(8))
    assert catalog("x.npz", labels=("x.npz::y",), layout="BD").labels == list("01234567")
    assert not caplog.messages


def test_a_square_beside_keypoints_is_not_guessed():
    np.savez("x.npz", descriptors=SQUARE, keypoints=SQUARE[:, :2])
    with pytest.raises(FvError, match="--layout DN"):
        model_of(8).check(catalog("x.npz"))


def test_batches_of_one_are_named_as_their_files():
    for name, rows in {"a": A, "b": B}.items():
        save_hdf5(f"{name}.h5", {"features": rows[None], "coords": rows[None, :, :2]})
    check(read("a.h5", "b.h5"), {"a": A, "b": B})
    np.save("pair.npy", [A, A])
    assert list(read("pair.npy", "a.h5")) == ["pair/0", "pair/1", "a/0"]


def test_image_sizes():
    item = {"descriptors": A[:1].T, "keypoints": [[50.0, 90.0]]}
    save_hdf5("hloc.h5", {**item, "image_size": [200, 100]})
    save_hdf5("dim.h5", {**item, "image_size": [100, 200], "tile_idx": [0]})
    for name in ("hloc.h5", "dim.h5"):
        assert_array_equal(positions(catalog(name).items[0]), [[0.25, 0.9]])
    with pytest.raises(FvError, match="outside its image_size"):
        positions(catalog(save_hdf5("bad.h5", {**item, "image_size": [100, 60]})).items[0])
    save_packed("x.h5", [A[:1], A[:1]], keypoints=[[10, 10]] * 2, image_size=[[20, 40], [100, 10]])
    assert_array_equal([positions(item)[0] for item in catalog("x.h5").items], [[0.5, 0.25], [0.1, 1]])


def test_a_grid_for_flat_tokens():
    np.save("tokens.npy", [B[:7], B[7:14]])
    np.save("map.npy", B[8:14].reshape(2, 3, 8))
    flat = catalog("tokens.npy", drop_rows=1, grid=(2, 3)).items[1]
    assert_allclose(positions(flat), positions(catalog("map.npy", layout="HWD").items[0]))
    assert_allclose(positions(flat)[3], [1 / 6, 3 / 4])
    with pytest.raises(FvError, match="--drop-rows"):
        read("tokens.npy", grid=(2, 3))


def test_names_from_a_list():
    np.save("x.npy", [A, A + 1])
    Path("names").write_text("cat/1.jpg\ndog/1.jpg\n")
    check(read("x.npy", names="@names", select=("dog/*",)), {"dog/1.jpg": A + 1})
    assert catalog("x.npy", names="@names", folder_labels=True).labels == ["cat", "dog"]
    with pytest.raises(FvError, match="2 names for 4 items"):
        read("x.npy", "x.npy", names="@names")
    with pytest.raises(FvError, match="sorted"):
        read(save_hdf5("x.h5", {"a": A, "b": B}), names="@names")


def test_columns_of_an_array():
    np.save("x.npy", B.T)
    check(read("x.npy", layout="DN", columns="7,1-3"), {"x": B[:, [7, 1, 2, 3]]})
    with pytest.raises(FvError, match="from 0 to 7"):
        read("x.npy", layout="DN", columns="5-8")


def test_named_columns_are_matched_by_name():
    Path("a.csv").write_text("x,y\n1,2\n")
    Path("b.csv").write_text("Y,X\n4,3\n")
    Path("c.csv").write_text("x,z\n5,6\n")
    check(read("a.csv", "b.csv"), {"a": [[1, 2]], "b": [[3, 4]]})
    found = catalog("a.csv", "b.csv")
    assert found.columns == ("x", "y")
    model_of(2, columns=("y", "x")).check(found)
    check(rows_of(found), {"a": [[2, 1]], "b": [[4, 3]]})
    with pytest.raises(FvError, match="its columns are x, z"):
        read("a.csv", "c.csv")
    check(read("b.csv", "c.csv", columns="0-1"), {"b": [[4, 3]], "c": [[5, 6]]})


def test_origins_do_not_mix():
    for name, layer in {"a.h5": 9, "b.h5": 9, "c.h5": 6}.items():
        with h5py.File(save_packed(name, [A], groups=["p"]), "a") as file:
            file.attrs.update(fvcli_kind="descriptors", origin=json.dumps({"layer": layer}))
    found = catalog("a.h5", "b.h5")
    assert (found.stages.origin, found.groups) == ({"layer": 9}, ["p", "p"])
    with pytest.raises(FvError, match="layer 9 against 6"):
        model_of(8, stages=Stages().plus("extractor", {"origin": {"layer": 6}})).check(found)
    with pytest.raises(FvError, match="layer 9 against 6"):
        read(".")

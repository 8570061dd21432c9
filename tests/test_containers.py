"""PyTorch, safetensors, Kaldi, COLMAP, older MATLAB and HDF5's traps, on their own programs' files."""

import os
import shutil
import sqlite3
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from fixtures import FOREIGN, A, B, Bomb, catalog, check, save_matlab73
from numpy.testing import assert_allclose, assert_array_equal
from support import fails, read, save_hdf5

from fvcli.errors import FvError
from fvcli.io.containers import open_container
from fvcli.io.formats import hdf5, npy
from fvcli.io.read import bands
from fvcli.io.read.files import Files
from fvcli.io.source import MachineError
from fvcli.mixture.file import read_mixture


def test_safetensors():
    safetensors.numpy.save_file({"im10": A.astype("f2"), "im2": B.astype("i4")}, "x.safetensors")
    check(read("x.safetensors"), {"im2": B, "im10": A})
    packed = {"descriptors": np.vstack([A, B]), "offsets": np.array([0, 5, 25])}
    safetensors.numpy.save_file(packed, "y.bin", metadata={"names": '["p", "q"]', "format": "pt"})
    check(read("y.bin"), {"p": A, "q": B})


@pytest.mark.deep
@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch(zipped):
    import safetensors.torch
    import torch

    def saved(content):
        name = f"{len(os.listdir())}/x.pt"
        os.mkdir(os.path.dirname(name))
        torch.save(content, name, _use_new_zipfile_serialization=zipped)
        return name

    a, b = torch.tensor(A), torch.tensor(B)
    check(read(saved(a.bfloat16())), {"x": A})
    assert (open_container(Files().find(saved(a))).array("").offset is not None) == zipped
    views = [b[3:], b[:, :], b.T.contiguous().T, b[::2], a.clone().requires_grad_(), a[:0]]
    expected = [B[3:], B, B, B[::2], A, []]
    check(read(saved(views)), {f"x/{i}": rows for i, rows in enumerate(expected)})
    check(read(saved({"q": a, "p": {"features": b, "coords": b[:, :2]}, "epoch": 3})), {"p": B, "q": A})
    found = catalog(saved({"features": torch.stack([a, a]), "names": ["p", "q"], "labels": [4, 5]}))
    assert (found.names, found.labels) == (["p", "q"], ["4", "5"])
    check(read(saved({"features": a, "meta": {"a": None, "size": [None, 3]}})), {"x": A})
    with pytest.raises(FvError, match="NoneType"):
        read(saved({"p": a, "q": None}))
    torch.save(a, "newer.pt", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    with pytest.raises(FvError, match="pickle_protocol=4"):
        read("newer.pt")
    safetensors.torch.save_file({"features": a.bfloat16()}, "x.safetensors")
    check(read("x.safetensors"), {"x": A})

    circle = [a]
    circle.append(circle)
    for content, cause in [
        ([a, Bomb()], "could run code"),
        ([a, None], "item 'x/1': it is a NoneType"),
        ({"p": a, "q": a.to_sparse()}, "sparse"),
        (circle, "repeats"),
        (torch.ones(1).expand(10**6, 10**6), "claims the shape"),
    ]:
        with pytest.raises(FvError, match=cause):
            read(saved(content))
    assert not os.path.exists("exploded")


def test_without_pytorch_a_pt_file_is_not_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("x.pt").write_bytes(npy.ZIP_MAGIC + b"x/data.pkl")
    with pytest.raises(MachineError, match=r"fvcli\[deep\]"):
        read("x.pt", on_error="skip")


@pytest.mark.parametrize(
    ("archive", "as_kaldi_reads_it"),
    [("text", "plain"), *((kind, f"{kind}.decoded") for kind in ("CM", "CM2", "CM3"))],
)
def test_kaldi_archives(archive, as_kaldi_reads_it):
    found = read(FOREIGN / f"{archive}.ark")
    expected = read(FOREIGN / f"{as_kaldi_reads_it}.ark")
    assert {name: len(rows) for name, rows in found.items()} == {
        "utt10": 12,
        "a/utt2": 3,
        "empty": 0,
        "labels": 9,
    }
    for name, rows in found.items():
        assert_allclose(rows, expected[name], atol=3e-6)  # float32's rounding, at values up to 12


def test_kaldi_script_files():
    for name in ("plain.ark", "CM.ark", "vector.ark"):
        shutil.copy(FOREIGN / name, ".")
    plain, compressed = read("plain.ark")["utt10"], read("CM.ark")["utt10"]
    Path("x.scp").write_text("b plain.ark:6\na CM.ark:6[2:13]\nv vector.ark:2\n")
    check(read("x.scp"), {"b": plain, "a": compressed[2:], "v": [[1, 2, 3, 4]]})
    Path("y.scp").write_text("a plain.ark:6[1:2,2:3]\n")
    check(read("y.scp"), {"a": plain[1:3, 2:]})
    for i, (line, cause) in enumerate(
        [
            ("a mkdir exploded |", "runs nothing"),
            ("a gone.ark:6", "gone.ark is missing"),
            ("a plain.ark:7", "does not start a Kaldi matrix"),
            ("a plain.ark:6[0:20]", "not within 0:11"),
            ("a plain.ark:6\na plain.ark:6", "twice"),
        ]
    ):
        Path(f"{i}.scp").write_text(line)
        with pytest.raises(FvError, match=cause):
            read(f"{i}.scp")
    assert not os.path.exists("exploded")


def test_colmap():
    import pycolmap

    random = np.random.default_rng(0)
    sift = random.integers(256, size=(128, 128), dtype="u1")
    learned = random.random((5, 128), "f4")
    kinds = pycolmap.FeatureExtractorType
    with pycolmap.Database.open("x.db") as database:
        camera = pycolmap.Camera(model="SIMPLE_PINHOLE", width=200, height=100, params=[1, 100, 50])
        camera_id = database.write_camera(camera)
        for name, descriptors in {
            "b/10.jpg": pycolmap.FeatureDescriptors(type=kinds.SIFT, data=sift),
            "b/2.jpg": pycolmap.FeatureDescriptors(type=kinds.ALIKED_N32, data=learned.view("u1")),
        }.items():
            image = database.write_image(pycolmap.Image(name=name, camera_id=camera_id))
            database.write_descriptors(image, descriptors)
            database.write_keypoints(image, np.tile(np.float32([50, 75]), (len(descriptors.data), 1)))
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    check(read("x.db"), {"b/2.jpg": learned, "b/10.jpg": sift})
    item = catalog("x.db").items[0]
    item.measure()
    assert_array_equal(item.read(0, 1).positions, [[0.25, 0.75]])
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before

    shutil.copy("x.db", "live.db")
    live = sqlite3.connect("live.db")  # the change stays in its log while it is open
    live.execute("UPDATE images SET name = 'new.jpg' WHERE name = 'b/2.jpg'").connection.commit()
    assert catalog("live.db").names == ["b/10.jpg", "new.jpg"]
    live.close()


@pytest.mark.parametrize("save", [scipy.io.savemat, save_matlab73])
def test_every_matlab_cell_is_an_item(save):
    cells = np.empty(4, object)
    cells[:] = [B.T, scipy.sparse.csc_matrix(A.T.astype("f8")), A.T > 50, A.T]
    save("x.mat", {"c": cells, "y": np.array(["cat  ", "horse", "cat  ", "dog  "])})
    check(read("x.mat"), {"x/0": B, "x/1": A, "x/2": A > 50, "x/3": A})
    assert catalog("x.mat", labels=("x.mat::y",)).labels == ["cat", "horse", "cat", "dog"]


def test_older_matlab_files():
    scipy.io.savemat("v4.mat", {"x": B.T}, format="4")
    check(read("v4.mat"), {"v4": B})
    save_matlab73("early.mat", {"x": B.T})
    with open("early.mat", "r+b") as file:
        file.write(b"MATLAB 7.0")
    check(read("early.mat"), {"early": B})
    check(read(FOREIGN / "octave-v7.mat"), {"octave-v7": np.arange(1, 25).reshape(6, 4)})


def test_other_toolkits_mixtures():
    weights, means, variances = np.array([0.25, 0.75]), A[:2], 2.0 ** np.arange(-8, 8).reshape(2, 8)
    scipy.io.savemat("msr.mat", {"ubm": {"w": weights, "mu": means.T, "sigma": variances.T}})
    save_hdf5("sidekit.h5", {"w": weights, "mu": means, "invcov": 1 / variances, "cst": weights})
    save_hdf5("bob.h5", {"weights": weights, "gaussians/means": means, "gaussians/variances": variances})
    for name in ("msr.mat", "sidekit.h5", "bob.h5"):
        mixture = read_mixture(Files().open_whole(name), "")
        assert_array_equal(mixture.means, means)
        assert_array_equal(mixture.variances, variances)
        with pytest.raises(FvError, match="mixture file, not descriptors"):
            read(name)
    np.save("centres.npy", A)
    assert_array_equal(read_mixture(Files().open_whole("centres.npy"), "", centres=True).means, A)
    with pytest.raises(FvError, match="not a model"):
        read_mixture(Files().open_whole("centres.npy"), "")


def test_a_long_user_block():
    with h5py.File("x.h5", "w", userblock_size=8192) as file:
        file["x"] = A
    check(read("x.h5"), {"x": A})


def test_netcdf_packing():
    with h5py.File("x.nc", "w") as file:
        file["t"] = A.astype("i2")
        file["t"].attrs.update(scale_factor=[0.5], add_offset=[280.0], _FillValue=np.int16([-99]))
        file["longitude"] = np.arange(8.0)
        file["longitude"].make_scale()
        file.create_dataset("time", (5,), "f4").make_scale()  # a dimension with no coordinates
    check(read("x.nc"), {"x": A / 2 + 280})
    with h5py.File("y.nc", "w") as file:
        file["gap"] = np.int16([[1, -99]])
        file["gap"].attrs["_FillValue"] = np.int16([-99])
    with pytest.raises(FvError, match="row 0 is NaN in column 1"):
        read("y.nc")


def virtual(name, mappings):
    """A dataset of B's shape, from (rows of it, rows of B) in another file that claims to be longer."""
    layout = h5py.VirtualLayout(B.shape, "f4")
    for rows, source_rows in mappings:
        layout[rows] = h5py.VirtualSource("source.h5", "b", (40, 8))[source_rows]
    with h5py.File(name, "w") as file:
        file.create_virtual_dataset("x", layout)
    return name


def test_hdf5_never_gives_zeros_for_missing_data():
    save_hdf5("source.h5", {"b": B})
    first, second = slice(0, 10), slice(10, 20)
    check(read(virtual("x.h5", [(first, second), (second, first)])), {"x": np.roll(B, 10, axis=0)})
    with pytest.raises(FvError, match="has no source"):
        read(virtual("gap.h5", [(first, first), (slice(5, 15), second)]))
    with pytest.raises(FvError, match="not what is mapped"):
        read(virtual("past.h5", [(first, first), (second, slice(15, 25))]))
    for name, data in {"whole": B, "short": B[:-1]}.items():
        data.tofile(f"{name}.raw")
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("x", B.shape, "f4", external=[(f"{name}.raw", 0, h5py.h5f.UNLIMITED)])
    check(read("whole.h5"), {"whole": B})
    with pytest.raises(FvError, match="missing or too short"):
        read("short.h5")
    for name in ("x.h5", save_hdf5("link.h5", {"x": h5py.ExternalLink("source.h5", "b")})):
        with open(name, "rb") as file:
            fails("mle -", stdin=file, saying="Give it by its path")


@pytest.mark.parametrize("layout", ["BND", "NDB", "ND", "DN"])
def test_scattered_chunks_are_each_read_once(layout, monkeypatch):
    tokens = np.random.default_rng(0).random((23, 9, 10), "f4")
    flat = "B" not in layout
    values = tokens.reshape(-1, 10) if flat else tokens
    values = values.transpose([("ND" if flat else "BND").index(axis) for axis in layout])
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(4,) * len(layout), compression="gzip")
    for name in ("CACHED_BYTES", "MIN_BAND_BYTES", "TILE_BYTES"):
        monkeypatch.setattr(bands, name, 1)
    times_read = np.zeros(values.shape)
    real = hdf5.Hdf5.read

    def counted(container, stored, index):
        assert all(part.start % 4 == 0 for part in index)
        times_read[index] += 1
        return real(container, stored, index)

    monkeypatch.setattr(hdf5.Hdf5, "read", counted)
    items = catalog("x.h5", layout=layout).items
    pieces = [item.read(start, start + 3).values for item in items for start in range(0, item.rows, 3)]
    assert_array_equal(np.vstack(pieces), tokens.reshape(-1, 10))
    assert (times_read == 1).all()


def test_only_a_files_own_faults_are_blamed_on_it(monkeypatch):
    np.save("x.npy", A)
    np.savez("large.npz", np.tile(B, (2000, 1)))
    found = catalog("x.npy", "large.npz", on_error="skip")

    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(MachineError, match="TMPDIR"):
        found.keep(lambda item: item.read(0, 1))
    np.save("x.npy", B)
    with pytest.raises(MachineError, match="changed while the job ran"):
        found.keep(lambda item: item.read(0, 1))
    for slip in ("undefined", "[][0]", "int('x')"):
        monkeypatch.setattr(npy, "require_bytes", lambda *arguments, slip=slip: eval(slip))
        with pytest.raises((NameError, IndexError, ValueError)) as raised:
            read("x.npy", on_error="skip")
        assert not isinstance(raised.value, FvError)

"""An output replaces only a file that fvcli wrote, and that nobody has changed since."""

import errno
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image
from support import ROOT, SAMPLE, fails, load, run, save_hdf5, save_mixture

from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.kinds import KINDS
from fvcli.io.read.files import Files
from fvcli.io.read.options import LabelOptions
from fvcli.io.write import proof
from fvcli.io.write.publish import Output
from fvcli.merge import merge, open_parts

RELEASED = ROOT / "tests" / "stored" / "0.2.0"


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    """Four items of three dimensions, and their vectors of length 14."""
    random = np.random.default_rng(0)
    for name in "xab":
        np.save(f"{name}.npy", random.normal(size=(4, 20, 3)).astype("f4"))
    Path("y.csv").write_text("name,label\nx/0,1\nx/1,2\nx/2,1\nx/3,2\n")
    save_mixture("m.npz", weights=[0.5, 0.5], means=random.normal(size=(2, 3)), variances=np.ones((2, 3)))
    run("encode x.npy -m m.npz --labels y.csv -o v.h5")


@pytest.fixture(params=["attributes", "no attributes"])
def any_file_system(request, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    if request.param == "no attributes":
        monkeypatch.setattr(os, "setxattr", refuse, raising=False)


def copies():
    return sorted(str(path) for path in Path().rglob("*~"))


def assert_refused(name, *arguments, saying="--force"):
    before = Path(name).read_bytes()
    fails(*arguments, "-o", name, saying=[name, saying])
    assert Path(name).read_bytes() == before


def assert_set_aside(name, *arguments, number=1):
    before = Path(name).read_bytes()
    assert f"kept as {name}.~{number}~" in run(*arguments, "-o", name).stderr
    assert Path(f"{name}.~{number}~").read_bytes() == before != Path(name).read_bytes()


# Each with an option that changes its result.
COMMANDS = {
    "vectors": ("encode x.npy -m m.npz --labels y.csv", "--parts means"),
    "kernel": ("kernel v.h5", "--select x/0"),
    "neighbours": ("kernel v.h5 --top 2", "--select 'x/[012]'"),
    "table": ("predict x.npy -m m.npz", "--select x/0"),
    "estimate": ("mle x.npy", "--select x/0"),
    "samples": ("sample m.npz -n 3", "--seed 1"),
    "assignments": ("assign x.npy -m m.npz", "--select x/0"),
}


@pytest.mark.parametrize("kind", COMMANDS)
def test_each_output_is_replaced_by_its_own_kind_and_by_no_other(kind, any_file_system):
    command, change = COMMANDS[kind]
    other = "table" if kind != "table" else "samples"
    for format in KINDS[kind].formats:
        run(command, "--format", format, "-o", format)
        before = Path(format).read_bytes()
        run(command, change, "--format", format, "-o", format)
        assert Path(format).read_bytes() != before
        assert_refused(format, COMMANDS[other][0], "--format csv")
    assert not copies()


@pytest.mark.parametrize("format", KINDS["picture"].formats)
def test_pictures(format, any_file_system):
    run("kernel v.h5 -o k.h5")
    for name in ("v.h5", "k.h5"):
        run(f"plot {name} -o out.{format}")
    assert not copies()
    Image.new("L", (2, 2)).save("photo.png")
    assert_set_aside("photo.png", "plot v.h5")


@pytest.mark.parametrize("format", ["h5", "npy", "csv"])
def test_an_output_that_was_changed_is_kept_though_its_size_and_time_are_not(format, any_file_system):
    name = f"out.{format}"
    run("encode x.npy -m m.npz -o", name)
    before = os.stat(name)
    with open(name, "r+b") as file:
        file.seek(-40, os.SEEK_END)
        file.write(b"77")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_set_aside(name, "encode x.npy -m m.npz")


def test_a_dataset_that_was_added_is_kept():
    with h5py.File("v.h5", "r+") as file:
        file["notes"] = ["mine"]
    assert_set_aside("v.h5", "encode x.npy -m m.npz")


def test_a_large_output_is_read_only_if_its_time_has_changed(monkeypatch):
    reads = []

    def checksum(*arguments, real=proof.checksum):
        reads.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(proof, "MAX_REREAD_BYTES", 100)
    monkeypatch.setattr(proof, "checksum", checksum)
    run("encode a.npy -m m.npz -o v.h5")
    assert not reads
    os.utime("v.h5", (1, 1))
    run("encode b.npy -m m.npz -o v.h5")
    assert len(reads) == 1
    assert not copies()


def test_a_plain_copy_of_hdf5_proves_itself_and_other_copies_go_if_nothing_differs():
    run("encode x.npy -m m.npz -o v.csv")
    for format in ("h5", "csv"):
        shutil.copyfile(f"v.{format}", f"copy.{format}")
    run("encode a.npy -m m.npz -o copy.h5")
    for name in "xa":
        run(f"encode {name}.npy -m m.npz -o copy.csv")
    assert not copies()


@pytest.mark.parametrize("format", ["h5", "csv", "mat", "npy", "npz", "safetensors"])
def test_an_output_of_the_last_release_is_set_aside_once(format, any_file_system):
    name = f"vectors.{format}"
    shutil.copyfile(RELEASED / name, name)
    assert_set_aside(name, "encode x.npy -m m.npz")
    for other in "ab":
        run(f"encode {other}.npy -m m.npz -o", name)
    assert copies() == [f"{name}.~1~"]


def test_the_arrays_of_users_are_refused():
    rows = np.ones((4, 14), "f4")
    shutil.copy("m.npz", "other_model.npz")
    scipy.io.savemat("descriptors.mat", {"vectors": rows})
    save_hdf5("precious.h5", {"vectors": rows})
    np.save("same_shape.npy", rows)
    Path("cut.npz").write_bytes(Path("m.npz").read_bytes()[:99])
    Path("notes").write_text("Do not lose this.")
    for name in ("other_model.npz", "descriptors.mat", "precious.h5", "same_shape.npy", "cut.npz", "notes"):
        assert_refused(name, "encode x.npy -m m.npz")
        assert_refused(name, "reduce v.h5")
    run("kernel v.h5 -o precious.h5 --force")
    assert "kernel" in load("precious.h5")
    assert not copies()


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("truth.txt", "x/0 x/1\nx/1 x/0\n", "kernel v.h5 --top 1 --format pairs"),
        ("heart.libsvm", "1 1:0.5 2:0.1\n", "encode x.npy -m m.npz"),
        ("table.csv", "name,label,v0\nann,1,30\n", "encode x.npy -m m.npz"),
        ("kl.json", '{\n  "kl": 1\n}', "divergence m.npz m.npz --samples 100"),
    ],
)
def test_a_text_that_looks_like_an_output_is_set_aside(name, text, command):
    Path(name).write_text(text)
    assert_set_aside(name, command)
    Path(name).write_text(text * 2)  # in place, under the output's receipt
    assert_set_aside(name, command, number=2)


def test_a_copy_that_was_set_aside_is_no_input():
    os.mkdir("parts")
    shutil.copyfile(RELEASED / "vectors.h5", "parts/0.h5")
    assert_set_aside("parts/0.h5", "encode x.npy -m m.npz --shard 0/1")
    run("merge parts -o all.h5")


def test_an_empty_file_is_replaced():
    Path("out").touch()
    run("kernel v.h5 -o out")
    assert "kernel" in load("out")


def test_a_default_name_never_replaces_the_result_of_other_inputs(any_file_system):
    for folder, name in (("train", "a.npy"), ("test", "b.npy")):
        os.makedirs(f"project/{folder}")
        shutil.copy(name, f"project/{folder}/feat.npy")
    model = os.path.abspath("m.npz")
    os.chdir("project")
    run("encode train/feat.npy -m", model)
    before = Path("feat.fv.h5").read_bytes()
    for other in ("test/feat.npy", "train/feat.npy --select feat/0"):
        fails("encode", other, "-m", model, saying=["feat.fv.h5", "other inputs"])
    assert Path("feat.fv.h5").read_bytes() == before
    os.rename("../project", "../moved")
    run("encode ./train/feat.npy --parts means -m", model)
    assert not copies()
    shutil.copyfile("../v.h5", "x.fv.h5")  # which does not tell its inputs
    assert "kept as x.fv.h5.~1~" in run("encode ../x.npy -m", model).stderr


@pytest.mark.parametrize("made_by", ["encode {}.npy -m m.npz", "reduce {}.h5 --type float16"])
def test_reduce_with_a_forgotten_name(made_by):
    for name in "ab":
        run(f"encode {name}.npy -m m.npz -o {name}.h5")
        run(made_by.format(name), f"-o {name}.fv")
    assert_refused("a.fv", "reduce b.fv --type sign")
    for type in ("float32", "float32", "sign"):
        run(f"reduce a.h5 --type {type} -o codes.h5")


def shards_of(name):
    for number in range(2):
        run(f"encode {name} -m m.npz --shard {number}/2 -o s{number}.h5")
    return "merge s0.h5 s1.h5"


def test_shards_do_not_replace_a_collection():
    assert_refused("v.h5", shards_of("a.npy"), saying="4 vectors that the result would lack")
    run("encode a.npy b.npy -m m.npz -o both.h5")
    assert_refused("both.h5", shards_of("a.npy"), saying="4 vectors that the result would lack")


def test_the_same_merge_runs_again_after_an_item_has_gone():
    run(shards_of("a.npy"), "-o all.h5")
    np.save("a.npy", np.load("a.npy")[:3])
    run(shards_of("a.npy"), "-o all.h5")
    assert len(load("all.h5")["names"]) == 3
    assert not copies()
    assert_refused("all.h5", shards_of("b.npy"))


@pytest.fixture
def parts():
    for name in "xab":
        run(f"encode {name}.npy -m m.npz -o {name}.h5")


@pytest.mark.parametrize("first", ["x.h5", None])
def test_of_two_merges_into_one_file_one_fails(parts, monkeypatch, first):
    """Both have written their results, and neither has yet renamed its own."""
    both = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(os, "fsync", lambda descriptor: both.wait())
    target = first or "new.h5"

    def add(name):
        files = Files()
        try:
            merge(
                Job(Output(target, kind="vectors"), files=files),
                open_parts(files, ["x.h5", f"{name}.h5"]),
                LabelOptions(),
            )
        except FvError as error:
            assert "while this merge ran" in error.cause
            return ""
        return name

    with ThreadPoolExecutor(2) as pool:
        winner = "".join(pool.map(add, "ab"))
    assert winner in ("a", "b")
    assert load(target)["names"][4:] == [f"{winner}/{i}" for i in range(4)]
    assert not [name for name in os.listdir() if name.endswith((".lock", ".part"))]


ADDITIONS = {
    "notes": lambda file: file.create_dataset("notes", data=["mine"]),
    "owner": lambda file: file.attrs.create("owner", "me"),
    "units of vectors": lambda file: file["vectors"].attrs.create("units", "none"),
    "empty": lambda file: file.create_group("empty"),
    "alias": lambda file: file.update(alias=h5py.SoftLink("/nowhere")),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_a_merge_in_place_drops_nothing_that_was_added(parts, addition):
    with h5py.File("x.h5", "r+") as file:
        ADDITIONS[addition](file)
    assert_refused("x.h5", "merge x.h5 a.h5", saying=f"it also holds {addition},")


def test_a_merge_in_place_drops_no_text_from_an_npz(parts):
    run("merge x.h5 -o x.npz")
    run("merge x.npz a.h5 -o x.npz")
    np.savez("x.npz", **np.load("x.npz"), notes=["mine"])
    assert_refused("x.npz", "merge x.npz b.h5", saying="it also holds notes")


@pytest.mark.parametrize(("name", "format"), [("vectors.h5", "h5"), ("hloc.h5", "hloc")])
def test_a_collection_of_the_last_release_grows_in_place(name, format):
    shutil.copyfile(RELEASED / name, name)
    shutil.copyfile(RELEASED / "descriptors.h5", "new.h5")
    with h5py.File("new.h5", "r+") as file:
        file["names"][:] = [f"new/{old}" for old in file["names"].asstr()]
    run("encode new.h5 -o more.h5 -m", RELEASED / "mixture.h5")
    assert (
        f"into {2 * len(load('more.h5')['names'])} vectors"
        in run(f"merge {name} more.h5 -o {name} --format {format}").stderr
    )
    assert not copies()


def test_a_merge_in_place_notices_a_program_that_is_writing(parts):
    with open("x.h5", "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as HDF5 does
        assert_refused("x.h5", "merge x.h5 a.h5", saying="open for writing")


def test_labels_that_differ_only_in_case_do_not_merge():
    for name, label in (("a", "cat"), ("b", "Cat")):
        Path("y.txt").write_text(f"{label}\n{label}\ndog\ndog\n")
        run(f"encode {name}.npy -m m.npz --labels y.txt -o {name}.h5")
    fails("merge a.h5 b.h5 -o all.h5", saying=["differ only in case", "--exact-labels"])
    run("merge a.h5 b.h5 -o all.h5 --exact-labels")
    assert set(load("all.h5")["labels"]) == {"cat", "Cat", "dog"}


def test_two_outputs_of_one_job():
    job = Job(Output("a.csv", "csv", kind="table"))
    with pytest.raises(FvError, match="two outputs"):
        job.add_output("./a.csv", "table", "csv")
    with pytest.raises(FvError, match="it is a vectors file"):
        job.add_output("v.h5", "classifier", "h5")
    job.add_output("y.csv", "table", "csv")
    job.files.find("y.csv")
    with pytest.raises(FvError, match="one of the inputs"):
        job.start()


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

"""Whatever goes wrong, an output is whole or untouched, and nothing is left behind."""

import os
import resource
import signal
import stat
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import SAMPLE, command, fails, load, run, save_hdf5, shell


def start_long_encode(model, sift):
    np.save("long.npy", np.tile(sift[:18000], (20, 1)).reshape(-1, 1000, 128))
    Path("out.npy").write_text("earlier")
    process = subprocess.Popen(
        command("encode long.npy -o out.npy --force --backend numpy --threads 1 -m", model),
        stderr=subprocess.PIPE,
    )
    while not any(name.endswith(".part") for name in os.listdir()):
        assert process.poll() is None
        time.sleep(0.002)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_signals(model, sift, number):
    if number != signal.SIGKILL:
        signal.signal(number, signal.default_int_handler)  # a child inherits an ignored signal
    process = start_long_encode(model, sift)
    process.send_signal(number)
    assert process.communicate()[1] == b""
    assert process.returncode == -number
    assert Path("out.npy").read_text() == "earlier"
    if number != signal.SIGKILL:
        assert sorted(os.listdir()) == ["long.npy", "out.npy"]


@pytest.mark.parametrize("limit", [600, 20_000])
@pytest.mark.parametrize(
    "given",
    [
        "encode -o out",
        "encode -o out --format hloc",
        "encode -o out --format npz",
        "encode -o out --format mat",
        "kernel -o out",
    ],
)
def test_a_file_size_limit(model, given, limit):
    Path("out").write_text("earlier")
    capped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))}
    message = fails(given, "--force", SAMPLE, "-m", model, saying=["out", "File too large"], **capped)
    assert len(message.splitlines()) == 2
    assert os.listdir() == ["out"]
    assert Path("out").read_text() == "earlier"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk(model):
    fails("encode", SAMPLE, "-m", model, "-o /dev/full", saying="No space left")
    assert "No space left" in shell(f"fvcli mle {SAMPLE} > /dev/full", status=1).stderr
    assert "No space left" in shell("fvcli info > /dev/full", status=1).stderr


def test_a_closed_pipe(model):
    done = shell(f"fvcli encode {SAMPLE} -m {model} -o - | head -c 10 > /dev/null", status=141)
    assert not done.stderr
    assert not os.listdir()


def test_devices_pipes_and_links_are_not_replaced(model, vectors):
    run("encode", SAMPLE, "-m", model, "-o /dev/null")
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode)
    shell(f"mkfifo pipe; cat pipe > piped.h5 & fvcli encode {SAMPLE} -m {model} -o pipe; wait")
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    os.symlink("real.h5", "link.h5")
    run("encode", SAMPLE, "-m", model, "-o link.h5")
    assert Path("piped.h5").read_bytes() == Path("real.h5").read_bytes() == vectors.read_bytes()


def test_permissions(vectors):
    run("kernel", vectors, "-o k.h5", umask=0o027)
    assert stat.S_IMODE(os.stat("k.h5").st_mode) == 0o640
    os.chmod("k.h5", 0o600)
    run("kernel", vectors, "-o k.h5", umask=0o022)
    assert stat.S_IMODE(os.stat("k.h5").st_mode) == 0o600


def test_an_input_is_never_replaced(model, sift):
    np.save("x.npy", sift[None, :9])
    os.link("x.npy", "alias.npy")
    Path("y.csv").write_text("x,a\n")
    fails("encode x.npy -o alias.npy --force -m", model, saying="one of the inputs")
    fails("encode x.npy --labels y.csv -o y.csv -m", model, saying="one of the inputs")
    with open("x.npy", "rb") as file:
        fails("encode - -o x.npy -m", model, stdin=file, saying="one of the inputs")
    assert (np.load("x.npy") == sift[:9]).all()


def test_outputs_inside_the_input_folder(sift):
    np.save("x.npy", sift[:90])
    for _ in range(2):
        run("fit-gmm . -k 2 -o model.h5")
        run("encode . -m model.h5 -o vectors.h5")
    assert load("vectors.h5")["names"] == ["x"]
    fails("encode . -m model.h5 -o x.npy", saying="one of the inputs")
    fails("fit-gmm . --init model.h5 -o model.h5", saying="one of the inputs")


def test_a_linked_file_is_an_input_too(model, sift):
    save_hdf5("real.h5", {"x": sift[:9]})
    save_hdf5("x.h5", {"x": h5py.ExternalLink("real.h5", "x")})
    fails("encode x.h5 -o real.h5 --force -m", model, saying="one of the inputs")


def test_a_missing_folder_is_found_before_the_work():
    np.save("x.npy", [[np.nan], [1]])
    fails("fit-gmm x.npy -k 1 -o nowhere/m.h5", saying="its folder is missing")


def test_many_files_under_a_limit_of_open_files(model, sift):
    os.mkdir("d")
    for i in range(200):
        np.savez_compressed(f"d/{i}.npz", descriptors=sift[i : i + 2])
    run("encode d -m", model, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
    assert load("d.fv.h5")["names"] == [str(i) for i in range(200)]

import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import command, fails, run, save_packed

JOBS = {
    "fit-gmm": "fit-gmm x.h5 -k 24 --root --pca 48 --tol 0 --max-iter 15 --backend numpy --threads 1",
    "encode": "encode x.h5 -m {} --on-error skip --backend numpy --threads 1",
}


@pytest.fixture(params=JOBS)
def job(request, model, sift):
    items = [*np.split(sift[:18000], 20), sift] * (2 if request.param == "fit-gmm" else 12)
    if request.param == "encode":
        items[3] = items[-3] = np.full((2, 128), np.nan, "f2")
    save_packed("x.h5", items)
    job = JOBS[request.param].format(model)
    run(job, "-o unbroken.h5")
    return f"{job} -o out.h5 --resume"


def kill_at_a_checkpoint(job):
    process = subprocess.Popen(command(job), stderr=subprocess.DEVNULL)
    while not any(path.suffix == ".state" for path in Path("out.h5.resume").glob("*")):
        assert process.poll() is None
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert not os.path.exists("out.h5")


def assert_finished():
    assert Path("out.h5").read_bytes() == Path("unbroken.h5").read_bytes()
    assert sorted(os.listdir()) == ["out.h5", "unbroken.h5", "x.h5"]


def test_it_carries_on_to_the_same_bytes(job):
    kill_at_a_checkpoint(job)
    assert "resuming after" in run(job, "--threads 2").stderr
    assert_finished()


@pytest.mark.parametrize("change", ["options", "input"])
def test_a_change_drops_the_checkpoint(job, change):
    kill_at_a_checkpoint(f"{job} --drop-rows 1" if change == "options" else job)
    if change == "input":
        os.utime("x.h5")
    messages = run(job).stderr
    assert "checkpoint is dropped" in messages
    assert "resuming" not in messages
    assert_finished()


def test_streams_cannot_resume(model, sift):
    np.save("x.npy", sift[:9])
    fails("encode x.npy --resume -o - -m", model, saying="needs an output file", status=2)


@pytest.mark.slow
def test_fifty_kills_at_random_moments(job):
    started = time.monotonic()
    run(job)
    duration, random, kills = time.monotonic() - started, np.random.default_rng(0), 0
    while kills < 50:
        os.unlink("out.h5")
        while True:
            process = subprocess.Popen(command(job), stderr=subprocess.DEVNULL)
            try:
                assert process.wait(random.uniform(0, duration)) == 0
                break
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                kills += 1
            assert (
                not os.path.exists("out.h5")
                or Path("out.h5").read_bytes() == Path("unbroken.h5").read_bytes()
            )
        assert_finished()

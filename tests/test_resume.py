"""--resume ends in the bytes of an unbroken run, whatever happened to the checkpoint or to the inputs."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from in_process import in_process
from support import command, fails, run, save_hdf5, save_mixture, save_packed

from fvcli.io.write import checkpoint
from fvcli.io.write.checkpoint import Checkpoint
from fvcli.io.write.publish import Output

JOBS = {
    "fit-gmm": "fit-gmm x.h5 --init m.npz --tol 0 --max-iter 12 --threads 1",
    "encode": "encode x.h5 -m m.npz --on-error skip --threads 1",
}
PRELOADED = ("fvcli", "numpy", "scipy", "h5py", "threadpoolctl")
FOLDER = Path("out.h5.resume")


class Killed(BaseException):
    pass


@pytest.fixture(params=JOBS)
def job(request, monkeypatch):
    """A job that saves at every chance. x.h5 is input-0.h5, and unbroken-N.h5 comes from input-N.h5."""
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "WORK_PER_SAVE", 0)
    random = np.random.default_rng(0)
    save_mixture("m.npz", weights=[0.25] * 4, means=random.random((4, 16)), variances=np.ones((4, 16)))
    for version in (1, 0):
        # encode saves after blocks, so it needs many, and an item that takes several.
        sizes = [3000] * 12 + [20_000] + [3000] * 12 if request.param == "encode" else [3000, 2000]
        items = [random.random((rows, 16), "f4") for rows in sizes]
        if request.param == "encode":
            items[1][0] = items[-2][0] = np.nan
        shutil.copy(save_packed("x.h5", items), f"input-{version}.h5")
        run(JOBS[request.param], f"-o unbroken-{version}.h5")
    return f"{JOBS[request.param]} -o out.h5 --resume"


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a job, and does `action` after its third save."""

    def kill():
        raise Killed

    def run_with(job, action=kill, saying=None):
        saves = Counter()

        def save(*arguments, real=Checkpoint.save, **options):
            real(*arguments, **options)
            saves["done"] += 1
            if saves["done"] == 3:
                action()

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Checkpoint, "save", save)
            fails(job, saying=saying) if saying else run(job)
        assert saves["done"] >= 3

    return run_with


def swap_input(version):
    shutil.copy(f"input-{version}.h5", "next.h5")
    os.replace("next.h5", "x.h5")


def damage(path, how, random):
    data = bytearray(path.read_bytes())
    if how == "deleted" or not data:
        path.unlink()
        return
    with open(path, "r+b") as file:
        at = int(random.integers(len(data)))
        if how == "cut":
            file.truncate(at)
        else:
            file.seek(at)
            file.write(bytes([data[at] ^ 1]))


def assert_finished(version=0):
    assert Path("out.h5").read_bytes() == Path(f"unbroken-{version}.h5").read_bytes()
    assert not FOLDER.exists()


def test_it_carries_on_to_the_same_bytes(job, interrupt):
    interrupt(job)
    assert not os.path.exists("out.h5")
    assert "resuming after" in run(job.replace("--threads 1", "--threads 2")).stderr
    assert_finished()


@pytest.mark.parametrize("job", ["fit-gmm"], indirect=True)
def test_a_fit_carries_on_with_its_own_start_and_preprocessing(job, interrupt):
    job = job.replace("--init m.npz", "-k 2 --root --pca 8 --restarts 1")
    run(job)
    os.replace("out.h5", "unbroken-0.h5")
    interrupt(job)
    assert "resuming after" in run(job).stderr
    assert_finished()


def test_a_damaged_checkpoint_is_not_believed(job, interrupt):
    random = np.random.default_rng(0)
    for suffix in ["state", "rows"] if job.startswith("encode") else ["state"]:
        for how in ("cut", "flipped", "deleted"):
            interrupt(job)
            damage(next(FOLDER.glob(f"*.{suffix}")), how, random)
            messages = run(job).stderr
            assert "resuming" not in messages
            assert "starts again" in messages or (suffix, how) == ("state", "deleted")
            assert_finished()


@pytest.mark.parametrize("change", ["options", "input"])
def test_a_change_drops_the_checkpoint(job, interrupt, change):
    interrupt(f"{job} --drop-rows 1" if change == "options" else job)
    if change == "input":
        before = os.stat("x.h5")
        swap_input(1)
        os.utime("x.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    messages = run(job).stderr
    assert "checkpoint is dropped" in messages
    assert "resuming" not in messages
    assert_finished(int(change == "input"))


def test_a_change_behind_a_link_drops_it_too(job, interrupt):
    os.rename("x.h5", "real.h5")
    save_hdf5("x.h5", {key: h5py.ExternalLink("real.h5", key) for key in ("descriptors", "offsets")})
    interrupt(job)
    os.utime("real.h5", ns=(0, 1))
    assert "checkpoint is dropped" in run(job).stderr


def test_an_input_that_changes_under_the_job_is_named(job, interrupt):
    interrupt(job, lambda: swap_input(1), saying="x.h5 changed while the job ran")
    assert not os.path.exists("out.h5")


def test_two_live_jobs_never_share_a_checkpoint(job, interrupt):
    def second_job():
        done = subprocess.run(command(job, "--drop-rows 1"), capture_output=True, text=True)
        assert done.returncode == 1
        assert "another job is running" in done.stderr

    interrupt(job, second_job)
    assert_finished()


@pytest.mark.parametrize("job", ["encode"], indirect=True)
def test_rows_that_are_cut_under_the_job_are_not_published(job, interrupt):
    interrupt(job, lambda: os.truncate(next(FOLDER.glob("*.rows")), 0), saying="damaged while the job ran")
    assert "starts again" in run(job).stderr
    assert_finished()


def test_a_state_comes_back_exactly():
    state = {"gain": float("inf"), "history": [0.1 + 0.2, -1e-300]}
    arrays = {"means": np.arange(6.0).reshape(2, 3).T, "none": np.empty(0, int)}
    first = Checkpoint(Output("out.h5"), "0" * 16)
    first.save(state, arrays)
    first.close(finished=False)
    saved = Checkpoint(Output("out.h5"), "0" * 16).load()
    assert saved.state == state
    np.testing.assert_equal(saved.arrays, arrays)


def test_jobs_that_cannot_resume(model, sift):
    np.save("x.npy", sift[:9])
    fails("encode x.npy --resume -o - -m", model, saying="needs an output file", status=2)
    fails("fit-gmm x.npy --resume --shard 0/2 -o s.h5 --init", model, saying="--resume", status=2)


def run_in_child(job):
    checkpoint.MIN_INTERVAL = checkpoint.WORK_PER_SAVE = 0
    os.fsync = lambda descriptor: None  # only a loss of power could tell, and the wait is most of a run
    Path("started").touch()
    done = in_process(command(job))
    Path("error" if done.returncode else "messages").write_text(done.stderr)


def start(job):
    """A real process, forked from one that has the imports done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", *(name for name in sys.modules if name.startswith(PRELOADED))])
    for name in ("started", "messages", "error", "out.h5"):
        Path(name).unlink(missing_ok=True)
    process = context.Process(target=run_in_child, args=[job])
    process.start()
    while not os.path.exists("started"):
        assert process.exitcode is None or os.path.exists("started")
        time.sleep(0.001)
    return process


@pytest.mark.slow
def test_a_hundred_runs_with_kills_damage_and_swapped_inputs(job, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    random = np.random.default_rng(0)
    process = start(job)
    began = time.monotonic()
    process.join()
    duration = time.monotonic() - began
    results = [Path(f"unbroken-{version}.h5").read_bytes() for version in (0, 1)]
    version = 0
    seen = Counter()

    def meddle():
        nonlocal version
        action = random.choice(["nothing", "nothing", "swap", "cut", "flipped", "deleted"])
        if action == "swap":
            version = 1 - version
            swap_input(version)
        elif action != "nothing" and (files := sorted([*FOLDER.glob("*.state"), *FOLDER.glob("*.rows")])):
            with suppress(FileNotFoundError):  # a live job may have just finished
                damage(random.choice(files), action, random)

    for _ in range(100):
        process = start(job)
        time.sleep(random.uniform(0, duration))
        killed = random.random() < 0.7
        if killed:
            process.kill()
            process.join()
        meddle()
        process.join()
        assert killed or process.exitcode == 0
        if os.path.exists("out.h5"):
            assert Path("out.h5").read_bytes() in results
        elif not killed:
            assert "while the job ran" in Path("error").read_text()
            seen["error"] += 1
        messages = run(job).stderr
        seen.update(word for word in ("resuming", "starts again", "is dropped") if word in messages)
        assert_finished(version)
    assert len(seen) == 4, f"the runs missed an outcome: {seen}"

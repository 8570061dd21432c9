"""The budget, and each command's real peak at an awkward shape."""

import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import command, fails, run, save_hdf5, save_mixture

from fvcli.cli.main import COMMANDS, fvcli
from fvcli.engine import limits, memory
from fvcli.engine.executor import Machine, Threads
from fvcli.engine.memory import OVERHEAD, USUAL_MEMORY
from fvcli.errors import FvError

MB = 1 << 20


def test_a_given_budget_runs_fewer_tasks_or_refuses():
    machine = Machine(threads=64, memory=512 * MB)
    assert machine.admit(112 * MB, 100 * MB) == 4
    with pytest.raises(FvError, match="Give --memory 958M"):
        machine.local.admit(900 * MB, 58 * MB)
    assert Machine(threads=64, memory=958 * MB).admit(900 * MB, 58 * MB) == 1


@pytest.fixture
def limit(monkeypatch):
    """Sets the memory limit, in megabytes, of a process that has not loaded PyTorch."""
    monkeypatch.setattr(memory, "PYTORCH_BYTES", 0)
    return lambda megabytes: monkeypatch.setattr(limits, "memory_limit", lambda: megabytes * MB)


def test_the_default_budget_grows_up_to_the_limit_and_says_so_once(limit, caplog):
    limit(4000)
    machine = Machine(threads=2)
    with caplog.at_level("INFO", "fvcli"):
        assert machine.admit(0, 58 * MB) == 2
        assert not caplog.messages
        assert machine.admit(900 * MB, 58 * MB) == machine.local.admit(900 * MB, 58 * MB) == 2
    assert caplog.messages == ["this job needs more memory than the usual 512M, so it takes 1016M"]
    with pytest.raises(FvError, match="needs 5000M of memory, and there is room for 3750M"):
        machine.admit(4999 * MB, MB)


@pytest.mark.parametrize(("given", "cause"), [(0, "may use has room for 15"), (800, "800M has room for 8")])
def test_a_limit_that_costs_threads_is_named_once(limit, caplog, given, cause):
    limit(2250)
    machine = Machine(threads=64, memory=given * MB)
    with caplog.at_level("INFO", "fvcli"), machine.executor(100 * MB), machine.executor(100 * MB):
        [message] = caplog.messages
    assert message.endswith(f"{cause} of the 64 threads; all would need 6400M")


def test_a_limit_keeps_room_for_pytorch_once_it_is_loaded(monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 2250 * MB)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    machine = Machine(threads=64)
    assert machine.admit(0, 100 * MB) == 15
    monkeypatch.setitem(sys.modules, "torch", None)
    assert machine.admit(0, 100 * MB) == 9


@pytest.mark.parametrize(
    ("variables", "megabytes"),
    [
        ({"NTASKS": 16, "CPUS_ON_NODE": 16}, 8000),
        ({"NTASKS": 16}, 8000),
        ({"NTASKS": 16, "JOB_NUM_NODES": 4, "CPUS_ON_NODE": 2}, 1000),
        ({"CPUS_PER_TASK": 4}, 2000),
        ({"NTASKS": 8, "STEP_NUM_TASKS": 8, "CPUS_PER_TASK": 2, "CPUS_ON_NODE": 16}, 1000),
    ],
)
def test_slurms_memory_for_each_cpu(monkeypatch, variables, megabytes):
    monkeypatch.setattr(limits, "MEMBERSHIP", Path("none"))
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 20)
    for name, value in (variables | {"MEM_PER_CPU": 500}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert limits.memory_limit() == megabytes * MB


class Planned(Exception):
    """Stops a command at its first pass, with what was planned for it."""


@pytest.mark.parametrize("job", ["encode x.h5 -m m.npz", "fit-gmm x.h5 --init m.npz"])
@pytest.mark.parametrize(
    ("count", "rows", "dims", "dtype", "components"),
    [(900, 9600, 128, "u1", 256), (20_000, 256, 384, "f4", 64), (20_000, 49, 2048, "f4", 64)],
    ids=["sift", "tokens", "resnet"],
)
def test_the_plan_keeps_64_threads_busy(limit, monkeypatch, job, count, rows, dims, dtype, components):
    def stop(executor, task, works):
        raise Planned(executor.tasks, len(works), executor.spare_memory)

    limit(64_000)
    monkeypatch.setattr(Threads, "map", stop)
    mixture(components, dims)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("descriptors", (count * rows, dims), dtype)[-1] = 1  # a sparse file
        file["offsets"] = rows * np.arange(count + 1)
    with pytest.raises(Planned) as planned:
        fvcli.main([*job.split(), "--threads", "64"], standalone_mode=False)
    tasks, blocks, cache = planned.value.args
    assert tasks == 64
    assert blocks >= 4 * 64
    assert cache >= 4000 * MB


def test_a_job_that_cannot_fit_is_refused_before_it_starts():
    np.save("x.npy", np.full((5000, 2), np.nan, "f4"))
    fails("kernel x.npy --memory 16M -o k.mat", saying="Give --memory 191M")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def items(count, rows, dims, classes=1):
    """x.npy, and y.txt with the items' labels."""
    np.save("x.npy", normal(count, rows, dims))
    Path("y.txt").write_text("".join(f"c{i % classes}\n" for i in range(count)))


def grids(count, side, dims):
    np.save("x.npy", normal(count, dims, side, side))


def vectors(count, length, classes=1, name="v.h5"):
    labels = [str(i % classes) for i in range(count)]
    save_hdf5(name, {"vectors": normal(count, length), "labels": labels})


def mixture(components, dims):
    means = normal(components, dims) / 10
    save_mixture(
        "m.npz", weights=np.full(components, 1 / components), means=means, variances=np.ones_like(means)
    )


def gaussians(dims):
    for name, scale in (("p.npz", 1), ("q.npz", 2)):
        covariance = scale * np.eye(dims) + 0.01
        save_mixture(name, weights=[1], means=np.zeros((1, dims)), covariances=covariance[None])


def images(count, side):
    from PIL import Image

    Path("images").mkdir()
    pixels = np.uint8(127 + 30 * normal(side, side))
    for i in range(count):
        Image.fromarray(np.roll(pixels, i)).save(f"images/{i}.png", compress_level=0)


def made_by(*arguments):
    run(*arguments)


# A line for each case: the command, and the steps that make its inputs, each a function and its arguments.
PEAKS = {
    "extract images -o out.h5": [(images, 8, 1000)],
    "encode x.npy -m m.npz --preset vlad": [(items, 16, 8192, 8), (mixture, 4096, 8)],
    "encode x.npy -m m.npz --pyramid 16x16 --layout BDHW": [(grids, 2, 32, 512), (mixture, 256, 512)],
    "encode x.npy -m m.npz -o out.csv": [(items, 2, 10, 1024), (mixture, 1024, 1024)],
    "fit-gmm x.npy -k 256 --covariance full --max-iter 1": [(items, 24, 8192, 8)],
    "fit-gmm x.npy -k 4 --pca 64 --max-iter 1": [(items, 8, 256, 4096)],
    "kernel v.h5": [(vectors, 5100, 4096)],
    "kernel v.h5 w.h5 --top 30000 -o out.h5": [(vectors, 1111, 16), (vectors, 31_000, 16, 1, "w.h5")],
    "kernel v.h5 --top 10": [(vectors, 8000, 16)],
    "merge s.h5 -o out.npz": [(vectors, 10_000, 4), (made_by, "kernel v.h5 --shard 0/1 -o s.h5")],
    "merge v.h5 -o out.h5": [(vectors, 25_000, 4096, 1, "x.h5"), (made_by, "reduce x.h5 -o v.h5")],
    "fit-pca v.h5 -d 16": [(vectors, 2500, 20_000)],
    "fit-pca v.h5 -d 64": [(vectors, 100, 1_000_000)],
    "fit-pca v.h5 -d 4": [(vectors, 6000, 12_000)],
    "reduce v.h5 --type int8": [(vectors, 400, 250_000)],
    "reduce v.h5 -m v.pca.h5": [(vectors, 1200, 60_000), (made_by, "fit-pca v.h5 -d 1000")],
    "sample m.npz -n 200000 -o out.npy": [(mixture, 64, 512)],
    "mle x.npy --labels y.txt --covariance shared -o out.h5 --shrinkage 0.1": [(items, 100, 30, 2048, 100)],
    "divergence p.npz q.npz": [(gaussians, 768)],
    "mle x.npy --labels y.txt --covariance shared -o out.h5": [(items, 10, 300, 2048, 10)],
    "mle x.npy --labels y.txt --covariance diag -o out.h5": [(items, 100, 30, 2048, 100)],
    "mle x.npy --per-item -o out.json": [(items, 10, 800, 768)],
    "fit-classifier v.h5 -C 1": [(vectors, 30_000, 64, 1000)],
    "fit-regressor v.h5 -C 1": [(vectors, 4000, 8192, 1000)],
    "predict images -m x.classifier.h5": [
        (images, 24, 640), (Path("y.txt").write_text, "0.png,a\n1.png,a\n2.png,b\n3.png,b\n"),
        (made_by, "extract images --select [0-3].png --labels y.txt -o x.h5"),
        (made_by, "fit-gmm x.h5 -k 4 --sample 5000 -o m.h5"),
        (made_by, "encode x.h5 -m m.h5"), (made_by, "fit-classifier x.fv.h5 -C 1"),
    ],
    "predict x.npy -m m.npz": [(items, 8, 4096, 8), (mixture, 4096, 8)],
    "assign x.npy -m m.npz -o out.csv": [(items, 8, 65536, 2), (mixture, 512, 2)],
    "assign x.npy -m m.npz --classifier x.classifier.h5 --layout BDHW -o out.h5": [
        (grids, 4, 64, 64), (mixture, 1024, 64), (Path("y.txt").write_text, "a\nb\na\nb\n"),
        (made_by, "encode x.npy -m m.npz --layout BDHW --labels y.txt --pyramid 1x1,4x4"),
        (made_by, "fit-classifier x.fv.h5 -C 1"),
    ],
    "evaluate x.npy --labels y.txt": [(items, 200, 200, 256, 10)],
    "info x.npy": [(items, 100_000, 2, 8)],
    "plot v.h5 -o out.png": [(vectors, 5000, 1024, 10)],
}  # fmt: skip
# A child starts from its parent's peak, so a small process stands between the tests and fvcli.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


def test_every_command_has_its_peak_measured():
    assert {line.split()[0] for line in PEAKS} == set(COMMANDS)


@pytest.mark.slow
@pytest.mark.parametrize("line", PEAKS)
def test_the_peak_is_within_what_the_command_promised(line):
    for make, *arguments in PEAKS[line]:
        make(*arguments)
    options = {parameter.name for parameter in fvcli.get_command(None, line.split()[0]).params}

    def measure(budget):
        """With more threads than the budget holds, so that every task that it admits is running."""
        flags = {"threads": "--threads 64", "memory": f"--memory {budget // MB}M"}
        arguments = command(line, *(flag for name, flag in flags.items() if name in options))
        return subprocess.run([sys.executable, "-c", MEASURE, *arguments], capture_output=True, text=True)

    budget = USUAL_MEMORY
    while needed := re.search(r"Give --memory (\d+)M", (done := measure(budget)).stderr):
        assert int(needed[1]) * MB > budget
        budget = int(needed[1]) * MB
    assert done.returncode == 0, done.stderr
    announced = [int(size) * MB for size in re.findall(r"so it takes (\d+)M", done.stderr)]
    promised = max([budget, *announced]) + OVERHEAD
    print(f"{line}: {int(done.stdout) // MB} MB of {promised // MB}")
    assert int(done.stdout) <= promised

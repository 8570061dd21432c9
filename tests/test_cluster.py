import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Client
from loopback import Loopback
from support import SAMPLE, command, fails, needs, run, save_mixture, shell

from fvcli.engine.cache import Store

IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Loopback(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        yield cluster


@pytest.fixture
def impatient():
    """As IMPATIENT, for commands that run in this process."""
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        yield


def test_every_command_gives_the_local_bytes(cluster, model, vectors, tmp_path_factory):
    classifier = tmp_path_factory.mktemp("classifier") / "classifier.h5"
    run("fit-classifier", vectors, "-C 1 -o", classifier)
    np.save("relative.npy", np.random.default_rng(0).normal(size=(1400, 5)))
    jobs = [
        f"fit-gmm {SAMPLE} -k 8 --root --pca 16 --max-iter 3",
        f"encode {SAMPLE} -m {model}",
        "kernel relative.npy",
        f"mle {SAMPLE}",
        f"kernel {SAMPLE} -m {model}",
        f"assign {SAMPLE} -m {model} --classifier {classifier}",
    ]
    for job, scheduler in zip(jobs, [cluster.address, cluster.file] * 3, strict=False):
        run(job, "-o local.h5 --force")
        run(job, "-o remote.h5 --force --scheduler", scheduler)
        assert Path("remote.h5").read_bytes() == Path("local.h5").read_bytes()
    assert sorted(os.listdir()) == ["local.h5", "relative.npy", "remote.h5"]


def test_runs_of_blocks_added_on_the_workers_give_the_local_bytes(cluster):
    """Two workers add up their own runs, and 64 threads leave that to the main one."""
    np.save("x.npy", np.random.default_rng(0).normal(size=(100 * 8192, 1)).astype("f4"))
    save_mixture("m.npz", weights=[0.5, 0.5], means=[[-1.0], [1.0]], variances=[[1.0], [1.0]])
    job = "fit-gmm x.npy --init m.npz --max-iter 1"
    run(job, "-o local.h5 --threads 64")
    run(job, "-o remote.h5 --scheduler", cluster.address)
    assert Path("remote.h5").read_bytes() == Path("local.h5").read_bytes()


def test_a_worker_reports_bad_rows(cluster):
    np.save("x.npy", [[1], [np.nan]])
    fails("mle x.npy --scheduler", cluster.address, saying="row 1 is NaN")
    assert "is a pipe" in shell(f"cat x.npy | fvcli mle - --scheduler {cluster.address}", status=2).stderr


def start_fit(cluster, iterations=20):
    job = f"fit-gmm {SAMPLE} -k 16 --tol 0 --max-iter {iterations} -v"
    process = subprocess.Popen(
        command(job, "-o remote.h5 --scheduler", cluster.address),
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | IMPATIENT,
    )
    assert any("iteration 3:" in line for line in process.stderr)
    return job, process


def test_a_worker_killed_in_mid_fit_changes_nothing(tmp_path):
    with Loopback(tmp_path) as cluster:
        doomed, _ = cluster.add_worker(), cluster.add_worker()
        job, process = start_fit(cluster)
        doomed.kill()
        assert "iteration 20:" in process.communicate(timeout=100)[1]
    run(job, "-o local.h5")
    assert Path("remote.h5").read_bytes() == Path("local.h5").read_bytes()


@pytest.mark.parametrize(("victim", "cause"), [("worker", "no workers"), ("scheduler", "the cluster at")])
def test_a_cluster_lost_in_mid_fit(tmp_path, victim, cause):
    with Loopback(tmp_path) as cluster:
        worker = cluster.add_worker()
        _, process = start_fit(cluster, iterations=10_000)
        (worker if victim == "worker" else cluster.scheduler).kill()
        assert cause in process.communicate(timeout=100)[1].splitlines()[-2]
    assert process.returncode == 1


@pytest.mark.slow
def test_a_scheduler_that_falls_silent(tmp_path):
    with Loopback(tmp_path) as cluster:
        cluster.add_worker()
        _, process = start_fit(cluster, iterations=10_000)
        os.kill(cluster.scheduler.pid, signal.SIGSTOP)
        assert "has not answered" in process.communicate(timeout=100)[1]


def cached_bytes(cluster):
    with Client(cluster.address, set_as_default=False) as client:
        return sum(client.run(Store.used).values())


def test_a_killed_client_leaves_no_cache(cluster):
    _, process = start_fit(cluster, iterations=10_000)
    assert cached_bytes(cluster) > 0
    process.kill()
    process.communicate()
    end = time.monotonic() + 30
    while cached_bytes(cluster):
        assert time.monotonic() < end


@pytest.mark.slow
def test_the_cache_follows_the_workers_limit(tmp_path, sift, impatient):
    """The rows would take 930 MB, and with spilling off nothing else can save the worker from its pause."""
    np.save("x.npy", np.tile(sift, (100, 1)))
    no_spilling = {f"DASK_DISTRIBUTED__WORKER__MEMORY__{mark}": "False" for mark in ("TARGET", "SPILL")}
    with Loopback(tmp_path) as cluster:
        cluster.add_worker(no_spilling)
        with Client(cluster.address, set_as_default=False) as client:
            client.run(lambda dask_worker: setattr(dask_worker.memory_manager, "memory_limit", 1000 << 20))
        for _ in range(2):
            run("fit-gmm x.npy -k 2 --max-iter 2 --memory 850M --scheduler", cluster.address)
    assert "Pausing" not in Path("dask-1.log").read_text()


def test_paused_workers_are_passed_over_or_reported(tmp_path, impatient):
    with Loopback(tmp_path) as cluster:
        cluster.add_worker({"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "0.000001"})
        fails("mle", SAMPLE, "--scheduler", cluster.address, saying=["no progress", "is paused"])
        cluster.add_worker()
        run("mle", SAMPLE, "--scheduler", cluster.address)


@pytest.mark.slow
def test_a_worker_that_pauses_in_mid_fit_loses_its_tasks(tmp_path):
    def pause(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-6

    with Loopback(tmp_path) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        with Client(cluster.address, set_as_default=False) as client:
            _, process = start_fit(cluster, iterations=40)
            client.run(pause, workers=[min(client.nthreads())])
        assert "iteration 40:" in process.communicate(timeout=100)[1]


def test_kernel_multiplies_on_the_cluster_if_that_sees_the_outputs_folder(tmp_path, model):
    spy = "import os\nos.access = lambda p, *_, real=os.access: 'private' not in str(p) and real(p, 4)\n"
    spy += "from fvcli.search.products import Multiply as M\n"
    spy += "M.__call__ = lambda *a, real=M.__call__: open('multiplied', 'w').close() or real(*a)"
    os.mkdir("private")
    with Loopback(tmp_path) as cluster:
        cluster.add_worker(first=spy)
        job = f"kernel {SAMPLE} -m {model} --scheduler {cluster.address}"
        assert "multiplied here" in run(job, "-o private/k.h5").stderr
        assert not os.path.exists("multiplied")
        run(job, "-o k.h5")
        assert os.path.exists("multiplied")
    assert Path("k.h5").read_bytes() == Path("private/k.h5").read_bytes()


def test_an_unreachable_scheduler(impatient):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        fails(
            "mle",
            SAMPLE,
            "--scheduler",
            address,
            saying=f"cannot reach the scheduler {address}",
        )
    fails("mle", SAMPLE, "--scheduler none.json", saying="none.json")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (None, "no workers"),
        ("import fvcli; fvcli.__version__ = '0.0.1'", "has fvcli 0.0.1"),
        ("import sys; sys.modules['fvcli'] = None", "has no fvcli"),
        (
            "import os; os.access = lambda p, *_, real=os.access: '.h5' not in str(p) and real(p, 4)",
            "cannot see",
        ),
    ],
)
def test_workers_that_cannot_do_the_job(tmp_path, impatient, code, cause):
    with Loopback(tmp_path) as cluster:
        if code:
            cluster.add_worker(first=code)
        fails("mle", SAMPLE, "--scheduler", cluster.address, saying=cause)


@needs("openssl")
def test_tls(tmp_path, impatient):
    shell(
        "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -keyout key.pem -out cert.pem"
    )
    files = {"CA_FILE": "cert.pem"} | {
        f"{role}__{part.upper()}": f"{part}.pem"
        for role in ("CLIENT", "WORKER", "SCHEDULER")
        for part in ("key", "cert")
    }
    tls = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": str(tmp_path / file) for name, file in files.items()}
    with Loopback(tmp_path, "tls", tls) as cluster:
        cluster.add_worker()
        assert run("mle", SAMPLE, "--scheduler", cluster.file, env=tls).stdout == run("mle", SAMPLE).stdout
        fails("mle", SAMPLE, "--scheduler", cluster.file, saying="TLS")


def test_fvcli_listens_on_nothing(cluster, monkeypatch):
    listened = []
    monkeypatch.setattr(socket.socket, "listen", lambda *arguments: listened.append(arguments))
    assert '"classes"' in run("mle", SAMPLE, "--scheduler", cluster.address).stdout
    assert not listened

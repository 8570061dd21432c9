"""What every command has in common."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from support import SAMPLE, command, fails, load, report, run, shell

from fvcli import progress
from fvcli.cli.main import COMMANDS, fvcli
from fvcli.engine import limits
from fvcli.engine.memory import default_memory


def imported(*arguments):
    messages = run(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.split("|")[-1].strip().split(".")[0] for line in messages.splitlines()}


def test_help_imports_no_numerical_library():
    modules = imported("--help")
    assert "click" in modules
    assert not modules & {"numpy", "h5py", "scipy", "sklearn"}
    subprocess.run([sys.executable, "-c", "import fvcli, sys; assert 'numpy' not in sys.modules"], check=True)


@pytest.mark.parametrize("given", ["encode -m {}", "kernel -m {}", "mle", "fit-gmm -k 2"])
def test_the_main_commands_import_nothing_heavy(model, given):
    modules = imported(given.format(model), SAMPLE)
    assert "numpy" in modules
    assert not modules & {"sklearn", "scipy", "torch", "matplotlib", "dask"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short_and_has_an_example(name):
    text = run(name, "--help").stdout
    assert f"Example:\n  fvcli {name} " in text
    assert len(text.splitlines()) <= 80


def test_default_names_are_printed_and_nothing_else():
    assert run("fit-gmm", SAMPLE, "-k 2").stdout == "descriptors.gmm.h5\n"
    assert run("encode", SAMPLE, "-m descriptors.gmm.h5").stdout == "descriptors.fv.h5\n"
    assert run("kernel descriptors.fv.h5").stdout == "descriptors.kernel.h5\n"
    quiet = run("kernel descriptors.fv.h5 -o k.h5 -q")
    assert quiet.stdout == quiet.stderr == ""
    shell(f"fvcli fit-gmm {SAMPLE} -k 2 -o - | fvcli encode {SAMPLE} -m - -o - | fvcli kernel - -o gram.npy")
    assert (np.load("gram.npy") == load("k.h5")["kernel"]).all()
    assert (
        report("info descriptors.fv.h5 --json")["model_fingerprint"]
        == report("info k.h5 --json")["model_fingerprint"]
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("fit-gmm a.npy b.npy", "Add -o"),
        ("fit-gmm -", "Add -o"),
        ("encode a.npy -m m.h5 --shard 0/2", "Add -o"),
        ("encode a.npy -m m.h5 --shard 2/2 -o x.h5", "I/N"),
        ("encode - -m - -o x.h5", "only one input"),
        ("encode a.npy -m m.h5 --parts mean", "not one of"),
        ("encode a.npy -m m.h5 --power nan", "finite"),
        ("fit-gmm a.npy --memory 512", "512M"),
        ("fit-gmm a.npy --layout XY", "does not name the axes"),
        (f"fit-gmm {SAMPLE} --whiten", "--pca"),
        ("predict a.npy -m a.h5 --model b.h5", "-m/--model takes one value"),
        ("kernel a.npy --preset plain", "-m MODEL"),
        ("mle a.npy --family poisson --ddof 1", "no covariance"),
    ],
)
def test_bad_usage(given, cause):
    fails(given, saying=cause, status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_drops_a_value(name):
    parameters = fvcli.get_command(None, name).params
    files = ["x"] * sum(isinstance(p, click.Argument) for p in parameters)
    for option in parameters:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            fails(name, *files, option.opts[0], "1", option.opts[-1], "1", saying="given 2 times", status=2)


def test_a_system_without_posix_signals():
    code = "import signal; del signal.SIGHUP; from fvcli.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "Linux and macOS" in done.stderr


def test_a_traceback_only_when_asked():
    assert "Traceback" in subprocess.run(command("mle none.npy -v"), capture_output=True, text=True).stderr
    fails("mle none.npy", saying="none.npy: No such file")


def test_a_terminal_is_neither_waited_on_nor_filled():
    _, terminal = pty.openpty()
    fails("mle -", stdin=terminal, saying="terminal", status=2)
    assert (
        subprocess.run(command("fit-gmm", SAMPLE, "-o -"), stdout=terminal, stderr=terminal).returncode == 2
    )


def test_completion():
    def complete(words):
        env = {"_FVCLI_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return run(env=env).stdout.split()

    assert complete("fvcli fit") == [
        "plain,fit-gmm",
        "plain,fit-classifier",
        "plain,fit-regressor",
        "plain,fit-pca",
    ]
    assert complete("fvcli encode --preset vl") == ["plain,vlfeat", "plain,vlad"]
    assert complete("fvcli encode de") == ["file,de"]


def test_progress_in_a_log(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LINE_INTERVAL", 0)
    with caplog.at_level("INFO", "fvcli"), progress.progress("encode", 10) as advance:
        advance(4)
    assert "encode: 4 of 10 rows" in caplog.text
    assert "s left" in caplog.text


@pytest.fixture
def large_node(monkeypatch):
    """64 cores, whose cgroups are the files that the test writes."""
    monkeypatch.setattr(limits, "CGROUPS", Path("groups"))
    monkeypatch.setattr(limits, "MEMBERSHIP", Path("own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("fvcli.engine.memory.PYTORCH_BYTES", 0)  # another test may have loaded it


def test_limits_follow_the_cgroup_and_slurm(large_node):
    os.makedirs("groups/job/step")
    Path("own").write_text("0::/job/step\n")
    Path("groups/job/step/cpu.max").write_text("max 100000\n")
    Path("groups/job/cpu.max").write_text("250000 100000\n")
    Path("groups/job/memory.max").write_text(f"{650 << 20}\n")
    assert (limits.default_threads(), default_memory()) == (3, 300 << 20)
    found = run("info", env={"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "350"}).stdout.split()
    assert found[-4:] == ["threads", "1", "memory", "75M"]


def test_limits_under_memory_high_and_cgroups_of_version_1(large_node):
    os.makedirs("groups/cpuacct,cpu/job")
    os.makedirs("groups/job")
    Path("own").write_text("4:cpu,cpuacct:/job\n3:cpuset:/\n0::/job\n")
    Path("groups/cpuacct,cpu/job/cpu.cfs_quota_us").write_text("500000\n")
    Path("groups/cpuacct,cpu/job/cpu.cfs_period_us").write_text("100000\n")
    Path("groups/job/memory.max").write_text("max\n")
    Path("groups/job/memory.high").write_text(f"{450 << 20}\n")
    assert (limits.default_threads(), default_memory()) == (5, 150 << 20)

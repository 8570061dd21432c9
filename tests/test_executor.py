"""Jobs that share one machine."""

import itertools
import time

import numpy as np
import pytest

from fvcli.engine.executor import Machine, total_over_blocks
from fvcli.engine.plan import Block

MB = 1 << 20


def test_jobs_side_by_side_keep_their_order_and_the_count_of_threads():
    busy, counts = [], []

    def compute(value):
        busy.append(value)
        counts.append(len(busy))
        time.sleep(0.002)
        busy.remove(value)
        return value

    def job(machine, number):
        with machine.executor(MB) as executor:
            return compute(number) + sum(executor.map(compute, [number] * 9))

    assert Machine(threads=3).side_by_side(job, range(7)) == [10 * number for number in range(7)]
    assert max(counts) == 3


def test_a_job_too_large_for_its_share_runs_alone():
    def job(machine, megabytes):
        machine.admit(megabytes * MB)
        return machine.max_memory // MB

    assert Machine(threads=4, memory=800 * MB).side_by_side(job, [10, 700, 10, 10]) == [200, 800, 200, 200]


def test_the_first_error_ends_the_other_jobs():
    def job(machine, fails):
        with machine.executor(MB) as executor:
            for step in executor.map(abs, itertools.count()):
                if fails and step == 5:
                    raise KeyError

    with pytest.raises(KeyError):
        Machine(threads=2).side_by_side(job, [False, True, False])


def test_a_total_has_the_same_bytes_whoever_adds_the_runs():
    values = np.random.default_rng(0).lognormal(0, 9, (100, 50))
    blocks = [Block(number, []) for number in range(100)]
    totals = []
    for threads in (1, 64):
        with Machine(threads=threads).executor(MB) as executor:
            totals.append(total_over_blocks(executor, lambda block: values[block.number], blocks, "add"))
    assert (totals[0] == totals[1]).all()
    assert np.allclose(totals[0], values.sum(axis=0), rtol=1e-14)

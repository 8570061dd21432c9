"""The Triton kernels against float64. test_card_fit.py runs this file in a process of its own, because
Triton chooses its interpreter once, when it is imported."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import catalog_of, fit

from fvcli.backends import choose_backend
from fvcli.backends.cuda import fit as kernels
from fvcli.backends.cuda.device import to_device, using
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.fit import card, defaults
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.preprocess import Preprocess

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    """So that a few rows make several."""
    monkeypatch.setattr(kernels, "SEGMENT", 128)


def by_kernels(mixture, rows, rough=False):
    device = choose_backend("cuda").device
    with using(device):
        scorer = kernels.KernelScorer(mixture, device, rough)
        on_card = Rows(*(None if array is None else to_device(array, device) for array in rows))
        return scorer.moments(on_card.pieces(200)) if scorer.accurate else None


def random_case(components, dims, dtype, count=230):
    random = np.random.default_rng(0)
    shape = components, dims
    mixture = Diagonal(
        random.dirichlet(np.full(components, 5)), random.normal(99, 6, shape), random.uniform(300, 900, shape)
    )
    return mixture, random.normal(99, 25, (count, dims)).clip(0, 255).astype(dtype)


@pytest.mark.parametrize(("rough", "error", "nats"), [(False, 2e-5, 5e-5), (True, 1e-2, 2e-3)])
@pytest.mark.parametrize(
    ("components", "dims", "dtype", "weighted"),
    [(1, 1, "f4", False), (7, 13, "f8", True), (130, 20, "u1", True), (16, 80, "f2", False)],
)
def test_the_moments_are_those_of_float64(components, dims, dtype, weighted, rough, error, nats):
    mixture, values = random_case(components, dims, dtype)
    weights = np.random.default_rng(1).integers(0, 4, len(values)) * 1e12 if weighted else None
    rows = Rows(values, weights)
    found, expected = by_kernels(mixture, rows, rough), mixture.moments(rows)
    assert (found.rows, found.model) == (expected.rows, expected.model)
    assert_allclose(found.mass, expected.mass, rtol=error)
    assert_allclose(found.mean, expected.mean, atol=25 * error)
    assert_allclose(found.scatter, expected.scatter, rtol=2 * error)
    assert found.log_likelihood / rows.total == pytest.approx(expected.log_likelihood / rows.total, abs=nats)


@pytest.mark.parametrize("rough", [False, True])
def test_a_tight_component_off_the_centre_keeps_its_variance(rough):
    """As the flat patches of dense SIFT make one."""
    mixture = Diagonal(
        np.array([0.995, 0.005]), np.array([[0.0] * 8, [3.0] * 8]), np.array([[1.0] * 8, [1e-4] * 8])
    )
    random = np.random.default_rng(0)
    values = np.concatenate([mixture.sample(k, random.normal(size=(n, 8))) for k, n in enumerate((180, 20))])
    rows = Rows(values.astype("f4"))
    assert_allclose(by_kernels(mixture, rows, rough).scatter, mixture.moments(rows).scatter, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflow
def test_what_they_cannot_hold_is_declined():
    mixture, values = random_case(2, 3, "f4", count=40)
    wild = values.copy()
    wild[5, 1] = 1e5
    assert by_kernels(mixture, Rows(wild)) is None
    assert by_kernels(mixture, Rows(values / 1e4 + 200)) is None  # their scatter would cancel
    spikes = Diagonal(mixture.weights, mixture.means, mixture.variances * 1e-9)
    assert by_kernels(spikes, Rows(values)) is None


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_a_pass_waits_once_and_its_launches_do_not_grow_with_the_items(monkeypatch):
    monkeypatch.setattr(card, "MIN_KERNEL_WORK", 0)
    launches = []
    launch = kernels._launch

    def counted(*arguments):
        with torch._C.DisableTorchFunction():  # the interpreter's own copies are not ours
            launches.append(launch(*arguments))

    monkeypatch.setattr(kernels, "_launch", counted)
    mixture, values = random_case(3, 4, "f4", count=120)
    machine = Machine(backend=choose_backend("cuda"))
    seen = []
    for items in (1, 60):
        blocks = plan.pooled_blocks(plan.whole(catalog_of(np.split(values, items)).items), 4)
        with card.CardPasses(blocks, [], machine, 1, 0) as passes:
            passes.prepare_for(Preprocess())
            passes.moments(mixture, "")  # which brings the rows to the card
            with Operations() as operations:
                passes.moments(mixture, "")
        seen.append(operations.names)
    assert seen[0] == seen[1]
    assert len(launches) == 2 * 2 * 2
    assert sum(name in ("cpu", "item", "tolist", "__bool__", "__float__") for name in seen[0]) == 1


def test_a_fit_by_the_kernels_ends_where_the_cpus_does(monkeypatch):
    monkeypatch.setattr(card, "MIN_KERNEL_WORK", 0)
    monkeypatch.setattr(defaults, "FLOAT32_TOLERANCE", 0)  # or so small a fit would be in float64
    steps = []
    moments = kernels.KernelScorer.moments

    def recorded(scorer, chunks):
        found = moments(scorer, chunks)
        steps.append(found and ("rough" if scorer._rough else "precise"))
        return found

    monkeypatch.setattr(kernels.KernelScorer, "moments", recorded)
    random = np.random.default_rng(0)
    rows = random.normal(random.choice([0, 4, 9], (250, 1)), 1, (250, 5)).astype("f4")
    start = Diagonal(np.ones(3) / 3, np.array([[1.0] * 5, [3] * 5, [6] * 5]), np.full((3, 5), 9.0))
    found = fit(rows, choose_backend("cuda"), start, tol=0.01)
    expected = fit(rows, choose_backend(), start, tol=0.01)
    assert (steps[0], steps[-2], steps[-1]) == ("rough", "precise", "precise")
    assert_allclose(found.mixture.means, expected.mixture.means, atol=1e-4)
    assert_allclose(found.mixture.variances, expected.mixture.variances, rtol=1e-4)
    exact = found.mixture.moments(Rows(rows)).log_likelihood
    assert found.report["log_likelihood"] == pytest.approx(exact, rel=1e-12)

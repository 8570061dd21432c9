"""fvcli.torch.FisherVector."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from recipes import CASES, case, encoder_for, expected
from support import ROOT, SAMPLE, distance, load, run, save_packed

from fvcli.backends import choose_backend
from fvcli.errors import FvError

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _imports():
    """Here and not at the top, so that collecting the quick suite does not load PyTorch."""
    global torch, FisherVector
    torch = pytest.importorskip("torch")
    from fvcli.torch import FisherVector


def layer_and_inputs(name, lengths, trainable=False):
    """The padding is NaN."""
    model, options, items = case(name, lengths)
    layer = FisherVector(encoder_for(model, options, choose_backend("numpy")).recipe, trainable)
    x, weights, positions = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, own)), True, torch.nan)
        for own in zip(*items, strict=True)
    )
    given = {"mask": ~weights.isnan(), "weights": weights, "positions": positions}
    return layer, x, given, expected(model, options, items)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_encodes_vectors_and_their_slopes(name):
    layer, x, given, vectors = layer_and_inputs(name, [6, 0, 3], trainable=name != "mean")
    assert_allclose(layer(x, **given).detach(), vectors, rtol=1e-7, atol=1e-8)
    names = [name for name, _ in layer.named_parameters()]

    def vectors_of(x, *steps):
        return torch.func.functional_call(layer, dict(zip(names, steps, strict=True)), x, given)

    torch.manual_seed(0)
    steps = [(0.1 * torch.randn_like(step)).requires_grad_() for step in layer.parameters()]
    step = 1e-8 if name == "far component" else 1e-6  # well within its deviation
    assert torch.autograd.gradcheck(vectors_of, (x.requires_grad_(), *steps), eps=step, fast_mode=True)


@pytest.mark.parametrize("name", ["improved", "preprocessed", "intra", "softened pyramid", "vlad", "poisson"])
def test_gradients_are_finite_where_entries_are_zero(name):
    layer, x, given, _ = layer_and_inputs(name, [4, 4, 0, 1], trainable=True)
    x[0] = 0  # rows of zeros, under the root
    x[1] = layer.mixture().get("means", x[0])[0].detach()  # no offset from a mean, in any column
    x[3, 0] = 1e4  # the other components get nothing at all
    with torch.autograd.set_detect_anomaly(True):
        vectors = layer(x.requires_grad_(), **given)
        (vectors * torch.arange(layer.out_features)).sum().backward()
    assert (vectors == 0).any()
    assert all(own.grad.isfinite().all() for own in (x, *layer.parameters()))
    assert not x.grad[~given["mask"]].any()


@pytest.mark.parametrize("name", ["improved", "spherical", "full", "poisson"])
def test_a_trained_mixture_is_one_that_encode_agrees_with(name):
    from fvcli.mixture.model import Model

    layer, x, given, before = layer_and_inputs(name, [30, 20], trainable=True)
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(10):
        optimiser.zero_grad()
        torch.dot(*layer(x, **given)).neg().backward()
        optimiser.step()
    after = layer(x, **given).detach().numpy()
    assert after[0] @ after[1] > before[0] @ before[1] + 0.1
    model, options, items = case(name, [30, 20])
    trained = type(model.mixture)(*(own.detach().numpy() for own in layer.mixture().values()))
    assert_allclose(after, expected(Model(trained), options, items), atol=1e-8)


def test_it_compiles_to_one_graph():
    layer, x, given, vectors = layer_and_inputs("softened pyramid", [9, 4], trainable=True)
    found = torch.compile(layer, fullgraph=True, backend="aot_eager")(x.requires_grad_(), **given)
    assert_allclose(found.detach(), vectors, atol=1e-8)
    slopes = [torch.autograd.grad(own[:, 0].sum(), x)[0] for own in (found, layer(x, **given))]
    assert_allclose(*slopes, atol=1e-10)


@pytest.mark.parametrize("cast", ["double", "float", "bfloat16"])
def test_autocast_and_casts_cost_no_precision(cast):
    layer, x, given, _ = layer_and_inputs("preprocessed", [50, 20], trainable=True)
    x = x.bfloat16()
    exact = layer(x.double(), **given).detach().numpy()
    with torch.autocast("cpu", torch.bfloat16):
        found = getattr(layer, cast)()(x, **given)
    assert found.dtype == torch.float32
    assert distance(found.detach().numpy(), exact) < (1e-4 if cast == "float" else 1e-6)


def test_it_loads_a_files_whole_recipe(sift):
    tokens = sift[: 12 * 13].reshape(12, 13, -1).astype("f4")
    source = save_packed("tokens.h5", list(tokens))
    run("fit-gmm", source, "-k 3 --root --pca 6 --drop-rows 1 -o model.h5")
    run("encode", source, "-m model.h5 --grid 3x4 --pyramid 1x1,2x2 --power 0.4 -o vectors.h5")
    layer = FisherVector.load("vectors.h5")
    assert not list(layer.parameters())
    assert distance(layer(torch.tensor(tokens)).numpy(), load("vectors.h5")["vectors"]) < 5e-4
    retyped = FisherVector.load("model.h5", pyramid="1x1,2x2", power=0.4)
    with pytest.raises(FvError, match="position"):
        retyped(torch.tensor(tokens))


def test_feature_maps_give_their_own_positions(model, sift):
    maps = sift[: 2 * 5 * 3].reshape(2, 5, 3, -1)
    np.save("maps.npy", maps)
    run("encode maps.npy --layout BHWD -m", model, "--pyramid 2x2 -o vectors.npy")
    layer = FisherVector.load(model, pyramid="2x2")
    assert distance(layer(torch.tensor(maps)).numpy(), np.load("vectors.npy")) < 5e-4


def test_wrong_shapes_and_files_are_named(model):
    layer = FisherVector.load(model)
    dims = layer.in_features
    with pytest.raises(FvError, match=rf"takes \(B, N, {dims}\)"):
        layer(torch.zeros(5, dims))
    with pytest.raises(FvError, match=r"mask is \(5,\)"):
        layer(torch.zeros(2, 5, dims), mask=torch.ones(5))
    with pytest.raises(FvError, match="model"):
        FisherVector.load(SAMPLE)


def test_the_docs_examples_run():
    """They are marked `py`, because the quick suite runs those marked `python` without PyTorch."""
    run("fit-gmm", SAMPLE, "-k 2 --pca 4 --sample 500 -o model.h5")
    examples = re.findall(
        r"^```py\n(.*?)^```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL | re.MULTILINE
    )
    names = {}
    exec("".join(examples), names)
    assert names["vectors"].shape == (8, 2 * (1 + 2 * 4))
    assert all(step.any() for step in names["layer"].parameters())

"""What the backend contract does not cover of the cuda backend."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recipes import CASES, case, encoder_for, expected
from support import SAMPLE, distance, encode, fails, load, run, save_packed
from test_precision import error_of, random_case

from fvcli.backends import choose_backend
from fvcli.batch import Batch, Rows
from fvcli.errors import FvError


def test_without_the_extra_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(FvError, match="`gpu` extra"):
        choose_backend("cuda")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda)])
def cuda(gpu):
    return choose_backend("cuda")


@pytest.fixture
def torch(cuda):
    return pytest.importorskip("torch")


def test_with_no_gpu_it_says_so(torch, model, monkeypatch):
    monkeypatch.setenv("FVCLI_TORCH_DEVICE", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    fails("encode", SAMPLE, "-m", model, "--backend cuda", saying="found no GPU")


@pytest.mark.parametrize("name", CASES)
def test_every_recipe_in_ragged_batches(cuda, name):
    model, options, items = case(name, lengths=[40, 0, 1, 700, 13, 0])
    encoder = encoder_for(model, options, cuda.in_double())
    assert_allclose(
        encoder.encode_batch(Batch.of(items)), expected(model, options, items), rtol=1e-7, atol=1e-8
    )


@pytest.mark.parametrize("name", CASES)
def test_every_recipe_for_an_item_longer_than_a_batch(cuda, name, monkeypatch):
    monkeypatch.setattr("fvcli.backends.cuda.encoder.INPUT_BYTES", 2000)
    model, options, items = case(name, lengths=[5, 300])
    encoder = encoder_for(model, options, cuda.in_double())
    assert_allclose(
        encoder.encode_batch(Batch.of(items)), expected(model, options, items), rtol=1e-7, atol=1e-8
    )


def test_the_seed_that_float32_missed_on_an_h100(cuda):
    assert error_of(cuda, *random_case(410)) < 1e-6


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f2", ">f4"])
def test_any_stored_type(cuda, mixture, sift, dtype):
    items = [sift[:50].astype(dtype), sift[50:70].astype(dtype), sift[70:99].astype("f8")]
    assert (
        distance(encode(mixture, items, cuda), encode(mixture, items, choose_backend("numpy", "double")))
        < 1e-6
    )


def test_rows_that_are_on_the_card_stay_there(cuda, torch):
    model, options, items = case("pyramid", lengths=[30, 9])
    batch = Batch.of(items)
    values = torch.from_numpy(batch.rows.values).to(cuda.device, torch.bfloat16)  # which NumPy cannot hold
    encoder = encoder_for(model, options, cuda)
    found = encoder.encode_batch(batch._replace(rows=batch.rows._replace(values=values)))
    rounded = batch.rows._replace(values=values.float().cpu().numpy())
    assert_array_equal(found, encoder.encode_batch(batch._replace(rows=rounded)))


def test_a_bad_row_costs_only_its_own_item(cuda, model, sift):
    items = [sift[start : start + 30].astype("f4") for start in range(0, 150, 30)]
    run("encode", save_packed("good.h5", items), "-m", model, "--backend cuda -o good.npy")
    items[2][29, 5] = np.inf
    given = ("encode", save_packed("bad.h5", items), "-m", model, "--backend cuda -o left.h5")
    fails(*given, saying="row 29 is infinite in column 5")
    run(*given, "--on-error skip")
    assert_array_equal(load("left.h5")["vectors"], np.delete(np.load("good.npy"), 2, axis=0))


def test_every_shard_computes_the_batches_of_the_whole(cuda, model, sift, monkeypatch):
    """A card's sums may depend on a batch's shape, so that is what keeps the bytes the same."""
    from fvcli.backends.cuda.encoder import CardEncoder

    monkeypatch.setattr("fvcli.backends.cuda.encoder.INPUT_BYTES", 500 * sift[0].nbytes)
    batches = []
    original = CardEncoder._run

    def noting(self, batch, finish):
        batches.append((batch.offsets.tobytes(), batch.rows.values.tobytes()))
        return original(self, batch, finish)

    monkeypatch.setattr(CardEncoder, "_run", noting)
    lengths = [90, 0, 200, 33, 150, 1200, 7, 300, 60, 60, 120, 250]
    source = save_packed("items.h5", np.split(sift, np.cumsum(lengths))[:-1])
    given = ("encode", source, "-m", model, "--backend cuda --precision double")
    run(*given, "-o whole.h5")
    whole = set(batches)
    for shard in range(5):
        run(*given, f"--shard {shard}/5 -o part{shard}.h5")
    assert set(batches) == whole
    assert len(batches) > 2 * len(whole)  # some were shared
    run("merge", *(f"part{shard}.h5" for shard in range(5)), "-o merged.h5")
    assert_array_equal(load("merged.h5")["vectors"], load("whole.h5")["vectors"])


@pytest.mark.parametrize("name", CASES)
def test_launches_do_not_grow_with_the_items_and_none_waits(cuda, torch, name):
    """On PyTorch's meta device tensors have no values, so any wait for one fails."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from fvcli.backends.cuda.device import as_tensor
    from fvcli.backends.cuda.feed import Feed

    launches = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            launches[-1] += not function.is_view
            return function(*args, **kwargs or {})

    class MetaFeed(Feed):
        def run(self, work, arrays):
            inputs = [None if array is None else as_tensor(array).to("meta") for array in arrays]
            launches.append(0)
            with Counting():
                results = work(*inputs)
            return [torch.ones_like(result, device="cpu").numpy() for result in results]

    for lengths in ([50, 7], [50, 7, 0, 600, *range(1, 60)]):
        model, options, items = case(name, lengths)
        encoder = encoder_for(model, options, cuda)
        tensors = encoder.batches.tensors.to("meta")
        batches = replace(encoder.batches, family=tensors.family(), feed=MetaFeed(cuda.device))
        replace(encoder, batches=batches).encode_batch(Batch.of(items))
    few, many = launches  # each batch was one run of the feed, which waits once
    assert many == few > 0


def test_the_feed_orders_its_streams_and_waits_once(torch, monkeypatch):
    """With stand-ins for the streams, since the order is what a card would obey."""
    from fvcli.backends.cuda.feed import Feed

    events = []

    class Stream:
        def __init__(self, name):
            self.name = name

        def wait_stream(self, other):
            events.append(f"{self.name} after {other.name}")

        def synchronize(self):
            events.append(f"wait for {self.name}")

    @contextmanager
    def on(stream):
        yield
        events.append(f"copy on {stream.name}")

    def work(values, nothing):
        events.append("work")
        return [values * 2.0, values[:, 0] > 0]

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream("own"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream("shared"))
    monkeypatch.setattr(torch.cuda, "stream", on)
    feed = Feed("cpu")
    values = feed.buffer((3, 2), np.dtype("f2"))
    values[:] = [[0, 1], [2, 3], [4, 5]]
    doubled, positive = feed._overlapped(work, [torch.from_numpy(values), None])
    assert_array_equal(doubled, 2 * values)
    assert positive.tolist() == [False, True, True]
    copy = "copy on own"
    assert events == [copy, "shared after own", "work", "own after shared", copy, copy, "wait for own"]
    with ThreadPoolExecutor(1) as pool:
        assert not np.shares_memory(values, pool.submit(feed.buffer, (3, 2), values.dtype).result())
    assert np.shares_memory(values, feed.buffer((2, 2), values.dtype))


def test_every_thread_works_on_the_card_that_the_caller_chose(torch, monkeypatch):
    from fvcli.backends.cuda.device import using

    chosen = threading.local()
    chosen.card = 1
    entered = []

    @contextmanager
    def device(name):
        entered.append(name)
        yield

    monkeypatch.setenv("FVCLI_TORCH_DEVICE", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(chosen, "card", 0))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch, "autocast", lambda *_, enabled: torch.no_grad())
    backend = choose_backend("cuda")

    def task():
        with using(backend.device):
            return backend.device

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(task).result() == "cuda:1"
    assert entered == ["cuda:1"]


def room_for(rows, torch, monkeypatch):
    """Let the card run out of memory on more rows than that."""
    from fvcli.backends.cuda.families import Diagonal

    original = Diagonal.terms

    def terms(self, x):
        if x.shape[0] * x.shape[1] > rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(self, x)

    monkeypatch.setattr(Diagonal, "terms", terms)


def test_a_full_card_gets_smaller_batches(cuda, torch, mixture, sift, monkeypatch):
    items = [sift[:100], sift[100:2500], sift[:0], sift[2500:2900]]
    roomy = encode(mixture, items, cuda)
    room_for(600, torch, monkeypatch)
    assert_allclose(encode(mixture, items, cuda), roomy, atol=1e-7)


@pytest.mark.parametrize("command", ["encode --on-error skip", "assign"])
def test_a_card_with_no_room_is_a_clear_error(torch, model, monkeypatch, command):
    room_for(0, torch, monkeypatch)
    fails(command, SAMPLE, "-m", model, "--backend cuda -o out.h5", saying=["GPU", "ran out of memory"])


def test_the_callers_settings_are_left_as_they_were(cuda, torch, mixture, sift):
    from fvcli.backends.cuda.device import using

    def settings():
        matmul = torch.backends.cuda.matmul
        return torch.get_float32_matmul_precision(), matmul.fp32_precision, torch.backends.cudnn.allow_tf32

    usual = torch.get_float32_matmul_precision()
    environment = dict(os.environ)
    torch.set_float32_matmul_precision("medium")
    try:
        before = settings()
        with using(cuda.device):
            encode(mixture, [sift[:10]], choose_backend("cuda"))  # its threads enter and leave meanwhile
            assert torch.get_float32_matmul_precision() == "highest"
        assert settings() == before == ("medium", "tf32", True)
    finally:
        torch.set_float32_matmul_precision(usual)
    assert dict(os.environ) == environment


def test_moments_of_rows_on_the_card(cuda, torch, mixture, sift):
    rows = Rows(sift[:3000], np.linspace(0, 2, 3000))
    found = cuda.scorer(mixture).piece_moments(Rows(*(torch.tensor(own).to(cuda.device) for own in rows[:2])))
    assert_allclose(found.scatter, mixture.moments(rows).scatter, rtol=1e-8, atol=1e-12)

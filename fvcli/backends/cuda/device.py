"""The card: which one it is, how arrays reach it, and the settings that hold while fvcli works on it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from fvcli.errors import FvError
from fvcli.io.source import MachineError

# The types that go to the card as they are. PyTorch lacks operations on NumPy's other unsigned integers.
TENSOR_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


class CardFull(MachineError):
    """The card ran out of memory. Whoever can work in smaller batches catches this."""


def choose_device() -> str:
    """The calling thread's card, by its index: a bare "cuda" would mean card 0 in every other thread."""
    device = torch.device(os.environ.get("FVCLI_TORCH_DEVICE") or "cuda")
    if device.type != "cuda":
        return str(device)
    if not torch.cuda.is_available():
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES, or leave it out."
        raise FvError("--backend cuda found no GPU", remedy)
    return f"cuda:{torch.cuda.current_device() if device.index is None else device.index}"


def is_card(device: str) -> bool:
    """False for PyTorch's CPU device, on which the tests run the same code."""
    return device.startswith("cuda")


def as_tensor(array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """`array` in its own type and its own memory, where PyTorch allows."""
    if isinstance(array, torch.Tensor):
        return array
    dtype = array.dtype if array.dtype in TENSOR_TYPES else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W", "A"]))


def to_device(array: np.ndarray | torch.Tensor, device: str) -> torch.Tensor:
    """It waits for the copy."""
    return as_tensor(array).to(device)


@contextmanager
def using(device: str) -> Iterator[None]:
    """Put all work on the card inside this, in the thread that does it.

    Kernels then start on that card, float32 means float32, and running out of memory raises CardFull.
    """
    try:
        with (
            torch.cuda.device(device) if is_card(device) else nullcontext(),
            full_precision,
            torch.autocast("cuda" if is_card(device) else "cpu", enabled=False),
            torch.no_grad(),
        ):
            yield
    except RuntimeError as error:
        # Only PyTorch's own allocator raises a type of its own. The driver and cuBLAS say it in words.
        said = any(words in str(error) for words in ("out of memory", "_ALLOC_FAILED"))
        if not (said or isinstance(error, torch.OutOfMemoryError)):
            raise
        remedy = "Stop other programs that use it, choose another card, or leave --backend cuda out."
        raise CardFull(f"the GPU ({device}) ran out of memory", remedy) from error


class _FullPrecision:
    """Keeps float32 products from TF32 and bfloat16, whose 10 and 7 bits are far too few.

    The settings belong to the whole process. So the first thread to enter changes them, and the last to
    leave puts back what the calling program had.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._change_settings()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()

    def _change_settings(self) -> None:
        backends: Any = torch.backends
        for operation in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv):
            self._restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"
        # PyTorch also keeps this older setting, and refuses to multiply while the two disagree.
        self._restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")


full_precision = _FullPrecision()

"""Feeding the card from many threads, so that reading, copying and computing overlap.

Each thread reads a file straight into its own pinned buffer, and copies in both directions on its own
stream. The arithmetic of all threads goes to one stream, a batch at a time: one batch fills the card, and
its temporaries then need room only once. A thread waits once for each batch, for its own result.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.cuda.device import as_tensor, is_card, using

_queueing = threading.Lock()


class Feed(threading.local):
    """Each thread sees a Feed of its own, which goes when the thread does."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._buffers: dict[str, Tensor] = {}
        self._stream: torch.cuda.Stream | None = None

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Room to read into, from which `run` copies at full speed. The next call gives the same memory."""
        with using(self.device):
            return self._pinned("input", math.prod(shape) * dtype.itemsize).numpy().view(dtype).reshape(shape)

    def run(
        self, work: Callable[..., Sequence[Tensor]], arrays: Sequence[np.ndarray | Tensor | None]
    ) -> list[np.ndarray]:
        """The results of `work(*arrays)` on the card. The thread's next run overwrites them.

        A tensor that is on the card already is used where it lies, after what the current stream has queued.
        """
        with using(self.device):
            tensors = [None if array is None else as_tensor(array) for array in arrays]
            if is_card(self.device):
                return self._overlapped(work, tensors)
            with _queueing:
                return [result.numpy() for result in work(*tensors)]

    def _overlapped(
        self, work: Callable[..., Sequence[Tensor]], tensors: list[Tensor | None]
    ) -> list[np.ndarray]:
        computing = torch.cuda.current_stream(self.device)
        self._stream = copying = self._stream or torch.cuda.Stream(self.device)
        try:
            with torch.cuda.stream(copying):
                inputs = [None if t is None else t.to(self.device, non_blocking=True) for t in tensors]
            with _queueing:
                computing.wait_stream(copying)
                try:
                    results = work(*inputs)
                finally:
                    copying.wait_stream(computing)
            outputs = []
            for place, result in enumerate(results):
                output = self._pinned(f"output {place}", result.nbytes).view(result.dtype).view(result.shape)
                with torch.cuda.stream(copying):
                    outputs.append(output.copy_(result, non_blocking=True))
        finally:
            # Two streams use `inputs` and `results`, so they must not be freed before this, even on failure.
            copying.synchronize()
        return [output.numpy() for output in outputs]

    def _pinned(self, use: str, size: int) -> Tensor:
        """`size` bytes. Pinning is slow, so they are kept, and grow in powers of two as PyTorch's do."""
        if use not in self._buffers or len(self._buffers[use]) < size:
            room = 1 << max(size - 1, 4095).bit_length()
            self._buffers[use] = torch.empty(
                room, dtype=torch.uint8, device="cpu", pin_memory=is_card(self.device)
            )
        return self._buffers[use][:size]

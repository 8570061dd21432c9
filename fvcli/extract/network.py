"""A network's local features: its patch tokens, or the map of a convolutional stage."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fvcli.backends import Backend
from fvcli.backends.cuda.device import CardFull, is_card, using
from fvcli.errors import FvError, UsageError
from fvcli.extract import images, pretrained
from fvcli.extract.extractor import Described
from fvcli.extract.grid import Grid, patch_side
from fvcli.extract.images import Prepared, Size
from fvcli.extract.layers import Layer
from fvcli.extract.options import ExtractOptions
from fvcli.extract.processor import Processor
from fvcli.extract.workers import Preparer

CPU_BATCH_PIXELS = 4 * 224**2
CARD_BATCH_PIXELS = 128 * 224**2
CARD_BATCH_BYTES = 128 << 20  # of descriptors, which an early layer has many of
MAX_SIDE = 2048


class Network:
    dtype = np.dtype(np.float32)  # the middle layers of large transformers can overflow float16
    sees_brightness = True

    def __init__(self, options: ExtractOptions, backend: Backend) -> None:
        name = self._name = str(options.network)
        self.on_card = backend.name == "cuda"
        self._device = backend.device
        self._is_mixed = self.on_card and not backend.double
        # One batch at a time fills a card, and two would need twice its memory.
        self._turn: AbstractContextManager[object] = threading.Lock() if self.on_card else nullcontext()

        with pretrained.explained(
            name, "Give --network a model's name on the Hugging Face hub, or its folder."
        ):
            model = pretrained.load_vision_model(name)
            self._processor = Processor(name, model.config)
            weights = pretrained.fingerprint(model, self._processor.identity())
            if options.weights not in (None, weights):
                cause = f"its fingerprint is {weights}, and the file was made with {options.weights}"
                raise FvError(cause, "Give that network's folder with --network.")
            self._size = width, height = _checked_size(options.sides, self._processor.side, patch_side(model))
        size = ExtractOptions(size=f"{height}x{width}").size
        with (
            pretrained.explained(name, f"It did not run at {size} pixels. Try another --size."),
            self.running(),
            using(self._device),
        ):
            timm: Any = getattr(model, "timm_model", None)
            if hasattr(timm, "set_input_size") and self._size != (self._processor.side,) * 2:
                timm.set_input_size(img_size=(height, width))
            gradient = np.array(Image.radial_gradient("L").resize(self._size))
            trial = self._processor(self._stack([gradient[None]]))
            self._layer = Layer(model.to(self._device), options.layer, self._size, trial)
            self._grid = Grid(model, self._size, self._layer.trial_output)
        self.dims = self._grid.dims

        descriptor_bytes = self.dtype.itemsize * self.dims * self.rows(self._size)
        if self.on_card:
            self.block_images = min(
                CARD_BATCH_PIXELS // (width * height), CARD_BATCH_BYTES // descriptor_bytes
            )
        else:
            self.block_images = CPU_BATCH_PIXELS // (width * height)
        self.block_images = self._at_once = max(self.block_images, 1)
        self.held_bytes = sum(tensor.nbytes for tensor in model.parameters())
        # The pixels, alone and as a batch, and the descriptors of this block and of two that wait their turn.
        self._image_bytes = 2 * trial["pixel_values"].nbytes + 3 * descriptor_bytes
        if not is_card(self._device):
            self._image_bytes += 2 * trial["pixel_values"].nbytes + self._layer.working_bytes

        self.origin = {"network": model.config.model_type, "weights": weights, "layer": self._layer.name}
        self.options: dict[str, Any] = {"network": name, "size": size}
        if os.path.isdir(name):
            folder = Path(os.path.abspath(name))
            self.options["network"] = folder.name
            # Models are passed on, and need not tell the name of their maker's account.
            home = Path.home()
            self.options["folder"] = str(
                "~" / folder.relative_to(home) if folder.is_relative_to(home) else folder
            )

    def task_bytes(self, size: Size, images: int) -> int:
        return images * self._image_bytes

    def rows(self, size: Size) -> int:
        return len(self._grid.centres)

    def preparer(self, bits: int | None) -> Preparer:
        processor = self._processor
        return partial(
            images.resized,
            size=self._size,
            resampling=processor.resampling,
            grey=processor.is_grey,
            bits=bits,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Each task runs its batch on one thread, so that no sum depends on the number of threads."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def finish(self, images: list[Prepared]) -> Described:
        values = self._in_batches([image.arrays[0] for image in images])
        sizes = np.array([image.size for image in images])
        keypoints = (self._grid.centres * sizes[:, None]).reshape(-1, 2).astype(np.float32)
        counts = [len(self._grid.centres)] * len(images)
        return Described(values if self.on_card else values.numpy(), keypoints, sizes, counts)

    def _in_batches(self, pixels: list[np.ndarray]) -> Any:
        """(rows, dims). When the card runs out of memory, batches are halved for the rest of the job."""
        while True:
            step = min(self._at_once, len(pixels))
            try:
                with using(self._device):
                    batches = (pixels[start : start + step] for start in range(0, len(pixels), step))
                    parts = [self._finite_descriptors(self._stack(batch)) for batch in batches]
                    return (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(-1, self.dims)
            except CardFull:
                if step == 1:
                    raise
                self._at_once = step // 2

    def _stack(self, pixels: list[np.ndarray]) -> Any:
        """(images, 3, height, width) on the device. Bytes travel as bytes, and grey fills all three."""
        width, height = self._size
        dtype = torch.uint8 if all(image.dtype == np.uint8 for image in pixels) else torch.float32
        batch = torch.empty((len(pixels), 3, height, width), dtype=dtype, pin_memory=is_card(self._device))
        for place, image in zip(batch.numpy(), pixels, strict=True):
            place[:] = image
        return batch.to(self._device, non_blocking=True)

    def _finite_descriptors(self, pixels: Any) -> Any:
        """(images, rows, dims). The images that overflow float16 are run again in float32."""
        values = self._descriptors(pixels, mixed=self._is_mixed)
        failed = ~values.isfinite().flatten(1).all(dim=1)
        if failed.any():
            again = self._descriptors(pixels[failed], mixed=False) if self._is_mixed else values[failed]
            if not again.isfinite().all():
                raise FvError(f"{self._name}: the network gives NaN or infinity", "Check its weights.")
            values[failed] = again
        return values

    def _descriptors(self, pixels: Any, mixed: bool) -> Any:
        with self._turn:
            inputs = self._processor(pixels)
            with torch.autocast(pixels.device.type, torch.float16, enabled=mixed):
                output = self._layer(inputs)
            # Always a copy, since a view would keep the class tokens and cannot be written to.
            grid = self._grid.of(output).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            return grid.flatten(1, 2)


def _checked_size(asked: Size | None, own_side: int, patch: int | None) -> Size:
    """A side that is not whole patches would lose its last pixels."""
    patch = patch or 1
    size = asked or (own_side // patch * patch,) * 2
    for side in size:
        if side > MAX_SIDE:
            raise UsageError(f"--size {side} is over the limit of {MAX_SIDE}", "Cut large images into tiles.")
        if side % patch:
            below = side // patch * patch
            nearest = " or ".join(str(length) for length in (below, below + patch) if length)
            raise UsageError(f"--size {side} would crop its patches of {patch} pixels", f"Give {nearest}.")
    return size

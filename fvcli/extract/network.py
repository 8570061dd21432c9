"""A network's local features: its patch tokens, or the map of a convolutional stage."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from fvcli.errors import FvError, UsageError
from fvcli.extract import pretrained
from fvcli.extract.extractor import Features, Size
from fvcli.extract.layers import Layer

BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 32 * 224**2}
MOST_SIDE = 2048


class Network:
    dtype = np.dtype(np.float32)  # the middle layers of large transformers can overflow float16

    def __init__(
        self, name: str, *, layer: int | None = None, size: int | None = None, device: str = "cpu"
    ) -> None:
        """`name` is on the hub, or a folder. Every image is resized, whole, to `size` by `size`."""
        # Each task runs its batch on one thread, so that no sum depends on the number of threads.
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False  # it keeps three digits, where the CPU keeps seven
        with pretrained.explained(name, "Give a model's name on the Hugging Face hub, or its folder."):
            model = pretrained.load_vision_model(name)
            self._config = model.config
            self._preprocessing = pretrained.read_preprocessing(name, model.config)
            weights = pretrained.fingerprint(model, self._preprocessing)
            self._patch = _patch_side(model)
            self._side = self._checked_side(size)
        self._device = device
        self._channels = getattr(model.config, "num_channels", 3)
        with pretrained.explained(name, f"It did not run at {self._side} pixels. Try another --size."):
            trial = self._as_batch([self.prepare(Image.radial_gradient("L"))])
            self._layer = Layer(model.to(device), layer, trial)
            grid = self._as_grid(self._layer.trial_output)
        _, height, width, self.dims = grid.shape
        x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
        self._centres = np.column_stack([x.ravel(), y.ravel()])

        self.block_images = max(BATCH_PIXELS[device.partition(":")[0]] // self._side**2, 1)
        self.held_bytes = sum(tensor.nbytes for tensor in model.parameters())
        # The pixels, alone and as a batch, and the results of this block and of two that wait their turn.
        self._image_bytes = 2 * trial.nbytes + 3 * grid.nbytes
        if device == "cpu":
            self._image_bytes += self._layer.working_bytes

        self.origin = {"network": model.config.model_type, "weights": weights, "layer": self._layer.name}
        without_path = os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name
        self.options = {"network": without_path, "size": self._side}

    def task_bytes(self, size: Size) -> int:
        return self.block_images * self._image_bytes

    def rows(self, size: Size) -> int:
        return len(self._centres)

    def prepare(self, image: Image.Image) -> np.ndarray:
        """(channels, side, side), scaled as the network was trained."""
        preprocessing = self._preprocessing
        if self._channels == 1 and image.mode == "RGB":
            image = image.convert("L")
        resized = image.resize((self._side, self._side), preprocessing.resampling)
        # Deep grey is resized as floats, which can overshoot. Its one channel stands for all three.
        values = np.atleast_3d(np.clip(np.asarray(resized, np.float32), 0, 255))
        scaled = (values * preprocessing.gain + preprocessing.bias).transpose(2, 0, 1)[: self._channels]
        return scaled[::-1] if preprocessing.blue_first else scaled

    def describe(self, images: list[np.ndarray]) -> list[Features]:
        try:
            grids = self._as_grid(self._layer(self._as_batch(images)))
        except torch.OutOfMemoryError as error:
            raise FvError("the GPU is out of memory", "Lower --threads or --size.") from error
        descriptors = grids.reshape(len(images), -1, self.dims).contiguous().cpu().numpy()
        return [Features(rows, self._centres) for rows in descriptors]

    def _checked_side(self, asked: int | None) -> int:
        """A side that is not whole patches would lose its last pixels."""
        patch = self._patch or 1
        side = asked or self._preprocessing.side // patch * patch
        if side > MOST_SIDE:
            raise UsageError(
                f"--size {side} is over the limit of {MOST_SIDE}", "Cut large images into tiles."
            )
        if side % patch:
            below = side // patch * patch
            nearest = " or ".join(str(length) for length in (below, below + patch) if length)
            raise UsageError(f"--size {side} would crop its patches of {patch} pixels", f"Give {nearest}.")
        return side

    def _as_batch(self, images: list[np.ndarray]) -> Any:
        return torch.from_numpy(np.ascontiguousarray(np.stack(images))).to(self._device)

    def _as_grid(self, output: Any) -> Any:
        """(images, height, width, dims), from a map or from a sequence of tokens."""
        if output.ndim == 4:
            # The image is square, so the two axes of the map are too.
            channels_first = output.shape[2] == output.shape[3]
            return output.permute(0, 2, 3, 1) if channels_first else output
        images, tokens, dims = output.shape
        tokens -= getattr(self._config, "num_detection_tokens", 0)  # YOLOS puts these last
        across = self._side // self._patch if self._patch else math.inf
        if across**2 > tokens:  # a hierarchical model has merged its patches, and has a class token at most
            across = math.isqrt(tokens)
            if tokens - across**2 > 1:
                raise FvError(f"its {tokens} tokens do not form a grid", "Choose another model or --layer.")
        # Class, distillation and register tokens come first.
        return output[:, tokens - across**2 : tokens].reshape(images, across, across, dims)


def _patch_side(model: Any) -> int | None:
    """In pixels, if the model begins by cutting the image into patches."""
    timm_patches = getattr(getattr(model, "timm_model", None), "patch_embed", None)
    settings = timm_patches or model.config
    # Patches that overlap lie a stride apart.
    patch = getattr(settings, "patch_stride", None) or getattr(settings, "patch_size", None)
    return None if patch is None else int(np.ravel(patch)[0])

"""Where in the image each row of a layer's output lies, whether that is a map or a sequence of tokens."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.extract.images import Size

MAX_LEADING_TOKENS = 32  # class, distillation and register tokens, which come before the patches
MAX_HALVINGS = 6  # of the grid, in a hierarchical model


class Grid:
    def __init__(self, model: Any, size: Size, output: Any) -> None:
        """From the `output` for an image of this `size`."""
        self._channels_first = output.ndim == 4 and _has_channels_first(output.shape, size)
        self._tokens = slice(None)
        if output.ndim == 4:
            self._shape = tuple(output.shape[2:] if self._channels_first else output.shape[1:3])
        else:
            # YOLOS puts its detection tokens last. A network that ends by pooling has none at all.
            tokens = (
                output.shape[1] - getattr(model.config, "num_detection_tokens", 0) if output.ndim == 3 else 0
            )
            self._shape = _shape_of_tokens(tokens, size, model)
            self._tokens = slice(tokens - math.prod(self._shape), tokens)
        _, height, width, self.dims = self.of(output).shape
        x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
        self.centres = np.column_stack([x.ravel(), y.ravel()])  # as shares of the image's width and height

    def of(self, output: Any) -> Any:
        """(images, height, width, dims)."""
        if output.ndim == 4:
            return output.permute(0, 2, 3, 1) if self._channels_first else output
        return output[:, self._tokens].unflatten(1, self._shape)


def patch_side(model: Any) -> int | None:
    """In pixels, if the model begins by cutting the image into patches."""
    timm_patches = getattr(getattr(model, "timm_model", None), "patch_embed", None)
    settings = timm_patches or model.config
    # Patches that overlap lie a stride apart.
    patch = getattr(settings, "patch_stride", None) or getattr(settings, "patch_size", None)
    return None if patch is None else int(np.ravel(patch)[0])


def _has_channels_first(shape: tuple[int, ...], size: Size) -> bool:
    """The map's two axes are those with the proportions of the image."""
    width, height = size

    def distortion(down: int, across: int) -> float:
        return abs(math.log(down * width / (across * height)))

    return distortion(*shape[2:]) <= distortion(*shape[1:3])


def _shape_of_tokens(tokens: int, size: Size, model: Any) -> tuple[int, ...]:
    """The height and width of the patches' grid, or of that grid halved some times."""
    patch = patch_side(model)
    # GroupViT's tokens stand for segments, however many they are.
    for halvings in () if hasattr(model.config, "num_output_groups") else range(MAX_HALVINGS + 1):
        # A model that has merged its patches has a class token at most.
        leading = MAX_LEADING_TOKENS if patch and not halvings else 1
        for rounded in (math.ceil, math.floor):
            shape = tuple(rounded(side / ((patch or 1) << halvings)) for side in reversed(size))
            places = math.prod(shape)
            # One token that is left of many cannot be told from a class token.
            if 0 <= tokens - places <= leading and (places > 1 or not halvings):
                return shape
    cause = f"this layer's tokens are no grid of places in the image (it has {tokens})"
    raise FvError(cause, "Choose another --layer or another model.")

"""A network's own image processor, which scales and normalises pixels as they were in its training."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.image_processing_base import ImageProcessingMixin

from fvcli.errors import FvError
from fvcli.extract.pretrained import require_built_in

SCALING = "do_rescale rescale_factor rescale_offset do_normalize image_mean image_std include_top"


class Processor:
    """It neither crops nor pads, since every part of an image must count, and at a known place.

    So an image is resized as it is decoded, whole, with the processor's `resampling`.
    """

    def __init__(self, name: str, config: Any) -> None:
        self._is_timm = config.model_type == "timm_wrapper"
        self._channels = getattr(config, "num_channels", 3)
        if not self._is_timm:
            try:
                require_built_in(ImageProcessingMixin.get_image_processor_dict(name)[0])
            except OSError as error:
                cause = "it has no preprocessor_config.json, which says how its pixels are scaled"
                raise FvError(cause, "Save its image processor beside it.") from error
        self._own = own = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        if self._is_timm:
            self.side = own.data_config["input_size"][-1]
            self.resampling = Image.Resampling[own.data_config["interpolation"].upper()]
            steps = own.val_transforms.transforms
            steps[:] = [step for step in steps if type(step).__name__ == "Normalize"]
        else:
            self.side = _own_side(own, config)
            self.resampling = Image.Resampling(
                Image.Resampling.BILINEAR if own.resample is None else own.resample
            )
            own.do_resize = own.do_center_crop = own.do_pad = own.do_convert_rgb = False

    @property
    def is_grey(self) -> bool:
        return self._channels == 1

    def __call__(self, pixels: Any) -> dict[str, Any]:
        """The network's inputs, on the device of `pixels` (images, 3, height, width), from 0 to 255."""
        own = self._own
        pixels = pixels.float()
        if self._is_timm:  # it takes tensors to run from 0 to 1
            return {"pixel_values": own(pixels / 255)["pixel_values"]}
        settings = {"return_tensors": "pt", "input_data_format": "channels_first"}
        if hasattr(own, "max_num_patches"):  # SigLIP 2 takes its patches ready cut, and these need no padding
            patches = math.prod(pixels.shape[2:]) // own.patch_size**2
            inputs = own(pixels, max_num_patches=patches, **settings)
            return {key: values.to(pixels.device) for key, values in inputs.items()}
        values = own(pixels, **settings)["pixel_values"]
        if values.shape != pixels.shape:
            raise FvError("its processor cuts or pads images", "Choose another model.")
        return {"pixel_values": values[:, : self._channels].to(pixels.device)}

    def identity(self) -> list[np.ndarray]:
        """What a fingerprint takes of it: the gain and the bias that its settings stand for.

        No pixel is computed from these. Stored fingerprints depend on their every bit.
        """
        if self._is_timm:
            timm = self._own.data_config
            settings = {
                "do_rescale": True,
                "do_normalize": True,
                "image_mean": timm["mean"],
                "image_std": timm["std"],
            }
        else:
            settings = {key: getattr(self._own, key) for key in SCALING.split() if hasattr(self._own, key)}
        gain = np.full(3, settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale") else 1.0)
        bias = np.full(3, -1.0 if settings.get("rescale_offset") else 0.0)
        if settings.get("do_normalize"):
            deviation = np.array(settings["image_std"], np.float64) ** (
                2 if settings.get("include_top") else 1
            )
            gain = gain / deviation
            bias = (bias - settings["image_mean"]) / deviation
        return [gain.astype(np.float32), bias.astype(np.float32)]


def _own_side(processor: Any, config: Any) -> int:
    """The side of what the processor would hand to the network."""
    if hasattr(processor, "max_num_patches"):
        return math.isqrt(processor.max_num_patches) * processor.patch_size
    size = (processor.do_center_crop and processor.crop_size) or processor.size
    lengths = [length for length in dict(size or {}).values() if length]
    return int(np.min(lengths or config.image_size))

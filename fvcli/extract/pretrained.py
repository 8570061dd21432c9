"""Loading the vision part of a transformers model, and its way of scaling pixels. No model's code is run."""

from __future__ import annotations

import hashlib
import inspect
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_processing_base import ImageProcessingMixin

from fvcli.errors import FvError, listing, located

log = logging.getLogger("fvcli")
VISION_PARTS = ("vision_model", "vision_tower", "vision_encoder", "encoder")
# Weights that have no part in local features. Checkpoints of one network differ in them.
HEADS = ("pooler.", "head.", "timm_model.head.", "timm_model.fc.")


@dataclass(frozen=True)
class Preprocessing:
    side: int  # the size that the network is meant for
    resampling: Image.Resampling
    gain: np.ndarray  # (3,): the network takes gain * value + bias, for values from 0 to 255
    bias: np.ndarray  # (3,)
    blue_first: bool


@contextmanager
def explained(name: str, remedy: str) -> Iterator[None]:
    """Keep the libraries' chatter off standard error, and turn whatever they raise into a message."""
    if not log.isEnabledFor(logging.DEBUG):
        transformers.logging.set_verbosity(logging.CRITICAL)
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with located(name), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except (FvError, MemoryError):
            raise
        except ImportError as error:  # its first sentence names the library
            raise FvError(str(error).strip().partition(". ")[0], "Install that with pip.") from error
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            cause = first_line[:300] or type(error).__name__
            raise FvError(cause, remedy) from error


def load_vision_model(name: str) -> Any:
    """The part of the model that takes pixels, in float32, without any head or text model."""
    if os.path.isfile(name) or (name.startswith(("/", ".")) and not os.path.exists(name)):
        raise FvError("there is no such folder", "Give the folder that holds config.json.")
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise FvError(
            "it needs its own code, which fvcli never runs", "Choose a model built into transformers."
        )
    if "quantization_config" in settings:  # some of those fetch their kernels from the hub
        raise FvError("its weights are quantized", "Choose the model that it was made from.")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # it could name a kernel to fetch and run; this clears its parts' too
    model, report = _model_class(config).from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    vision = _vision_part(model)
    used = {id(tensor) for tensor in _weights(vision).values()}
    every = model.state_dict(keep_vars=True)
    if missing := sorted(key for key in report["missing_keys"] if id(every.get(key)) in used):
        cause = f"it has no weights for {listing(missing, most=3)}, which would be random"
        raise FvError(cause, "Check that its weights and its config.json belong together.")
    return vision.eval().requires_grad_(False)


def _model_class(config: Any) -> Any:
    """The class that saved the checkpoint, which may be a part of what its model type stands for."""
    saved_by = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(saved_by, type) and issubclass(saved_by, transformers.PreTrainedModel):
        return saved_by
    return transformers.MODEL_MAPPING[type(config)]


def _vision_part(model: Any) -> Any:
    """The innermost whole model that takes pixels."""
    parts = [model.base_model, *(getattr(model, attribute, None) for attribute in VISION_PARTS)]
    for part in parts:
        if part is not model and isinstance(part, transformers.PreTrainedModel) and _takes_pixels(part):
            return _vision_part(part)
    if not _takes_pixels(model):
        raise FvError(f"a {model.config.model_type} model does not take images", "Choose a vision model.")
    return model


def _takes_pixels(model: Any) -> bool:
    return "pixel_values" in inspect.signature(model.forward).parameters


def _weights(model: Any) -> dict[str, Any]:
    """Those that shape local features."""
    return {
        key: tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if tensor.is_floating_point() and not key.startswith(HEADS) and not key.endswith("mask_token")
    }


def fingerprint(model: Any, preprocessing: Preprocessing) -> str:
    """Of the values alone: it survives a move, another file format, and a release that renames layers."""
    arrays = [tensor.detach().contiguous().numpy() for tensor in _weights(model).values()]
    arrays += [preprocessing.gain, preprocessing.bias]
    digests = sorted(hashlib.sha256(array.data).digest() for array in arrays)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def read_preprocessing(name: str, config: Any) -> Preprocessing:
    """From the settings, because the classes that apply them may need torchvision."""
    if timm := getattr(config, "pretrained_cfg", None):
        settings = {
            "size": timm["input_size"][-1],
            "image_mean": timm["mean"],
            "image_std": timm["std"],
            "resample": Image.Resampling[timm["interpolation"].upper()],
        }
    else:
        try:
            settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
        except OSError as error:
            cause = "it has no preprocessor_config.json, which says how its pixels are scaled"
            raise FvError(cause, "Save its image processor beside it.") from error
    gain = np.full(3, settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0)
    bias = np.full(3, -1.0 if settings.get("rescale_offset") else 0.0)
    if settings.get("do_normalize", "image_mean" in settings):
        deviation = np.array(settings["image_std"], np.float64)
        if settings.get("include_top"):  # EfficientNet was trained with the division done twice
            deviation = deviation**2
        gain = gain / deviation
        bias = (bias - settings["image_mean"]) / deviation
    return Preprocessing(
        side=_own_side(settings, config),
        resampling=Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC)),
        gain=gain.astype(np.float32),
        bias=bias.astype(np.float32),
        blue_first=bool(settings.get("do_flip_channel_order")),
    )


def _own_side(settings: dict[str, Any], config: Any) -> int:
    """The side of what the model's own preprocessing would hand to it."""
    if "max_num_patches" in settings:
        return math.isqrt(settings["max_num_patches"]) * settings["patch_size"]
    size = settings.get("crop_size") if settings.get("do_center_crop") else None
    size = size or settings.get("size") or config.image_size
    if isinstance(size, dict):
        size = [length for length in size.values() if length]
    return int(np.min(size))

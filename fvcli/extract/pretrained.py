"""Loading the vision part of a transformers model, whole. No model's code is run."""

from __future__ import annotations

import hashlib
import inspect
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from fvcli.errors import FvError, listing, located

log = logging.getLogger("fvcli")
VISION_PARTS = ("vision_model", "vision_tower", "vision_encoder", "encoder")
# Weights that have no part in local features. Checkpoints of one network differ in them.
HEADS = ("pooler.", "head.", "timm_model.head.", "timm_model.fc.")
# What a checkpoint may hold that is no weight, or that only training uses.
NOT_WEIGHTS = ("mask_token", "position_ids", "relative_position_index", "attn_mask", "num_batches_tracked")


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Keep their chatter off standard error, and leave them as the calling program had them."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in () if log.isEnabledFor(logging.DEBUG) else ("transformers", "huggingface_hub", "timm"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        yield


@contextmanager
def explained(name: str, remedy: str) -> Iterator[None]:
    """Turn whatever the libraries raise into a message."""
    with located(name), _quiet_libraries():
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
    require_built_in(settings)
    if "quantization_config" in settings:  # some of those fetch their kernels from the hub
        raise FvError("its weights are quantized", "Choose the model that it was made from.")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # it could name a kernel to fetch and run; this clears its parts' too
    # timm records the size of a head, and transformers fails if it is told that as well as its own.
    (getattr(config, "model_args", None) or {}).pop("num_classes", None)
    model, report = _model_class(config).from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    vision = _vision_part(model)
    _require_used_whole(model, vision, report)
    return vision.eval().requires_grad_(False)


def require_built_in(settings: dict[str, Any]) -> None:
    """A built-in class of the same type might load the weights, and still compute something else."""
    if settings.get("auto_map"):
        cause = "it needs its own code, which fvcli never runs"
        raise FvError(cause, "Choose a model built into transformers.")


def _require_used_whole(model: Any, vision: Any, report: dict[str, Any]) -> None:
    """By the loader's `report`, the vision part has all its weights, and none was left over."""
    remedy = "Check that its weights and its config.json belong together."
    used = {id(tensor) for tensor in _weights(vision).values()}
    every = model.state_dict(keep_vars=True)
    if missing := sorted(key for key in report["missing_keys"] if id(every.get(key)) in used):
        raise FvError(f"it has no weights for {listing(missing, most=3)}, which would be random", remedy)
    if unused := sorted(key for key in report["unexpected_keys"] if _is_for_vision(key, model, vision)):
        raise FvError(f"its config.json has no place for its weights {listing(unused, most=3)}", remedy)


def _is_for_vision(key: str, model: Any, vision: Any) -> bool:
    """Whether a checkpoint's weight was meant for the vision part, and not for a head or another part."""
    if key.endswith(NOT_WEIGHTS):
        return False
    if timm := getattr(vision, "timm_model", None):  # such a checkpoint is one network and its classifier
        classifiers = np.ravel(timm.pretrained_cfg.get("classifier") or "head").tolist()
        return not key.removeprefix("timm_model.").startswith(("head", *classifiers))
    place = next(name for name, module in model.named_modules() if module is vision)
    inner = key.removeprefix(f"{place or model.base_model_prefix}.")
    if inner.startswith(HEADS):
        return False
    # The loader's keys may lack the prefix. Such a key is known by the part that it begins with.
    parts = {name.partition(".")[0] for name in vision.state_dict()}
    others = {name for name, _ in model.named_children()} if place else set()
    return inner != key or inner.partition(".")[0] in parts - others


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


def fingerprint(model: Any, scaling: list[np.ndarray]) -> str:
    """Of the values alone: it survives a move, another file format, and a release that renames layers."""
    arrays = [tensor.detach().contiguous().numpy() for tensor in _weights(model).values()]
    digests = sorted(hashlib.sha256(array.data).digest() for array in arrays + scaling)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

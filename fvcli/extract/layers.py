"""Finding block or stage L of any transformers vision model, and running the model that far.

Models agree on little but their `hidden_states`. Some begin that list with the embedding and some with the
first block, so one trial run is watched to learn which, and which module gives the wanted state.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fvcli.errors import FvError, UsageError
from fvcli.extract.images import Size

LIVE_TENSORS = 6  # as large as the largest, at one time: a block's input, its output and what lies between


class _Reached(Exception):
    """Ends the forward pass. Its one argument is the output of the wanted block."""


class Layer:
    """Call it with what the processor gives, for the output of one layer."""

    def __init__(self, model: Any, number: int | None, size: Size, trial: dict[str, Any]) -> None:
        """Without a `number`, the model's final output. `trial` is one image, as later ones will be."""
        self._model = model
        self._size = size
        self._accepted = inspect.signature(model.forward).parameters
        if hasattr(model.config, "mask_ratio"):
            model.config.mask_ratio = 0.0  # a masked autoencoder would drop most of its patches
        with _Watch(model) as watch:
            final, states = self._forward(trial, with_states=True)
        skipped = int(_lists_its_embedding(model) or watch.entered_first_block(states[0]))
        count = len(states) - skipped
        if number and number > count:
            raise UsageError(f"it has {count} layers, so there is no layer {number}", f"Give 1 to {count}.")

        # A network without a final normalisation ends with its last layer. One thing gets one name.
        self.name = number or (count if torch.equal(final, states[-1]) else "final")
        self.trial_output = states[number - 1 + skipped] if number else final
        self.working_bytes = LIVE_TENSORS * watch.largest_bytes
        self._place = None  # among the hidden states, if the whole model has to run and keep them
        if number and (block := watch.block_that_gave(self.trial_output)):
            block.register_forward_hook(_stop)
        elif number:
            self._place = number - 1 + skipped
            self.working_bytes += sum(state.nbytes for state in states)
        if not torch.allclose(self(trial), self.trial_output, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise FvError("its output changes from run to run", "Choose another model or --layer.")

    def __call__(self, given: dict[str, Any]) -> Any:
        try:
            final, states = self._forward(given, with_states=self._place is not None)
        except _Reached as reached:
            return reached.args[0]
        return final if self._place is None else states[self._place]

    def _forward(self, given: dict[str, Any], *, with_states: bool) -> tuple[Any, Any]:
        """The final output, and the hidden states if they are asked for."""
        with torch.inference_mode():
            output = self._model(**self._inputs(given), output_hidden_states=with_states, return_dict=True)
        if "encoder_last_hidden_state" in output:  # a detector's last states are its queries, not places
            return output.encoder_last_hidden_state, output.encoder_hidden_states
        # Hiera's plain states are in the order of its windows.
        in_windows = self._model.config.model_type == "hiera"
        return output.last_hidden_state, output.reshaped_hidden_states if in_windows else output.hidden_states

    def _inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        config = self._model.config
        inputs = dict(given)
        width, height = self._size
        is_own_size = width == height == getattr(config, "image_size", None)
        if "interpolate_pos_encoding" in self._accepted and not is_own_size:
            inputs["interpolate_pos_encoding"] = True
        if config.model_type == "vit_mae":  # it shuffles its patches by sorting this
            pixels = inputs["pixel_values"]
            order = torch.arange(width * height // config.patch_size**2, device=pixels.device)
            inputs["noise"] = order.expand(len(pixels), -1)
        return inputs


def _lists_its_embedding(model: Any) -> bool:
    """For the models whose first hidden state reaches no block as it is, so that watching cannot tell."""
    if timm := getattr(model, "timm_model", None):
        return timm.feature_info[0]["module"].startswith(("stem", "act", "conv"))
    return model.config.model_type == "hiera" or getattr(model.config, "is_encoder_decoder", False)


def _first(values: Any) -> Any:
    """A module gives its tensor alone, or ahead of other things."""
    return values[0] if isinstance(values, tuple) and values else values


def _stop(module: Any, inputs: Any, output: Any) -> None:
    raise _Reached(_first(output))


class _Watch:
    """Notes what goes in and out of a model's blocks, which are the members of its lists of modules."""

    def __init__(self, model: Any) -> None:
        self.largest_bytes = 0
        self._model = model
        lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        self._blocks = {block for blocks in lists for block in blocks}
        self._leaders = {blocks[0] for blocks in lists if len(blocks)}
        self._entering: list[Any] = []  # the input of each list's first block
        self._leaving: list[tuple[Any, Any]] = []  # each block that ran, and its output

    def __enter__(self) -> _Watch:
        self._hooks = [block.register_forward_pre_hook(self._before) for block in self._leaders]
        self._hooks += [module.register_forward_hook(self._after) for module in self._model.modules()]
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, block: Any, inputs: Any) -> None:
        self._entering.append(_first(inputs))

    def _after(self, module: Any, inputs: Any, output: Any) -> None:
        if isinstance(tensor := _first(output), torch.Tensor):
            self.largest_bytes = max(self.largest_bytes, tensor.nbytes)
            if module in self._blocks:
                self._leaving.append((module, tensor))

    def entered_first_block(self, state: Any) -> bool:
        return bool(self._entering) and self._entering[0].data_ptr() == state.data_ptr()

    def block_that_gave(self, state: Any) -> Any:
        return next((block for block, output in self._leaving if output is state), None)

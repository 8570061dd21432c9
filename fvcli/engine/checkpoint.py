"""A checkpoint that holds a model."""

from __future__ import annotations

import logging
import os

from fvcli.containers.files import Files
from fvcli.core.model import Model
from fvcli.kinds.model import load_model, save_model
from fvcli.output import checkpoint
from fvcli.output.publish import Output


class Checkpoint(checkpoint.Checkpoint):
    def model(self) -> Model | None:
        if not os.path.exists(self._path("h5")):
            return None
        model = load_model(Files(), self._path("h5"))
        logging.getLogger("fvcli").info("resuming after iteration %d", len(model.history))
        return model

    def save_model(self, model: Model) -> None:
        save_model(Output(self._path("h5")), model)
        self.save({})

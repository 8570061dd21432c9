"""Who computes one block: NumPy, the C kernel or a GPU. Start at base.py and scorer.py."""

from __future__ import annotations

from importlib.util import find_spec

from fvcli.backends.base import Backend
from fvcli.errors import FvError
from fvcli.options import BACKENDS, PRECISIONS, require_choice

__all__ = ["Backend", "choose_backend"]


def choose_backend(name: str = "auto", precision: str = "auto") -> Backend:
    require_choice("backend", name, BACKENDS)
    require_choice("precision", precision, PRECISIONS)
    double = precision == "double"
    if name == "cuda":
        if not find_spec("torch"):
            raise FvError("--backend cuda needs PyTorch", "Install fvcli with its `gpu` extra.")
        from fvcli.backends.cuda import CudaBackend

        return CudaBackend.found(double)
    built = find_spec("fvcli.backends._kernel") is not None
    if name == "native" and not built:
        raise FvError("the native kernel was not built", "Install fvcli again with a C compiler present.")
    if name == "numpy" or not built:
        return Backend(double)
    from fvcli.backends.native import NativeBackend

    return NativeBackend(double)

"""opfuse as an execution provider of ONNX Runtime 1.23 and later.

session = onnxruntime.InferenceSession("model.onnx", opfuse.onnxruntime.session_options())
"""

import re
import threading
from pathlib import Path

import onnxruntime

from opfuse._options import settings

__all__ = ["PROVIDER", "session_options"]

PROVIDER = "OpfuseExecutionProvider"
_LIBRARY = str(Path(__file__).parent / "lib" / "libopfuse_onnxruntime.so")
_registering = threading.Lock()


def _offers(name: str) -> list[onnxruntime.OrtEpDevice]:
    with _registering:
        if all(offer.ep_name != name for offer in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(name, _LIBRARY)
    return [offer for offer in onnxruntime.get_ep_devices() if offer.ep_name == name]


def _name_for(device: str) -> str:
    """The name decides where tensors pass. Version 1.23 cannot copy those of a plugin's GPU."""
    gpu = re.fullmatch(r"auto|cuda(?::([0-9]{1,3}))?", device)
    if gpu is None or onnxruntime.__version__.startswith("1.23."):
        return PROVIDER
    return f"OpfuseCuda{int(gpu[1] or 0)}"


_offers(PROVIDER)


def session_options(
    base: onnxruntime.SessionOptions | None = None, **options: object
) -> onnxruntime.SessionOptions:
    """Adds the provider, with opfuse's options, to `base` or to new session options."""
    session = base or onnxruntime.SessionOptions()
    joined: dict[str, str] = {}
    for name, value in settings(options):
        # ONNX Runtime keeps one value for each name.
        joins = name in ("dim", "shape") and name in joined
        joined[name] = f"{joined[name]} {value}" if joins else value
    session.add_provider_for_devices(_offers(_name_for(joined.get("device", "auto"))), joined)
    return session

"""opfuse as an execution provider of ONNX Runtime 1.23 and later.

session = onnxruntime.InferenceSession("model.onnx", opfuse.onnxruntime.session_options())
"""

from pathlib import Path

import onnxruntime

from opfuse._options import settings

__all__ = ["PROVIDER", "session_options"]

PROVIDER = "OpfuseExecutionProvider"

onnxruntime.register_execution_provider_library(
    PROVIDER, str(Path(__file__).parent / "lib" / "libopfuse_onnxruntime.so")
)


def session_options(
    base: onnxruntime.SessionOptions | None = None, **options: object
) -> onnxruntime.SessionOptions:
    """Adds the provider, with opfuse's options, to `base` or to new session options."""
    session = base or onnxruntime.SessionOptions()
    offers = [offer for offer in onnxruntime.get_ep_devices() if offer.ep_name == PROVIDER]
    joined: dict[str, str] = {}
    for name, value in settings(options):
        # ONNX Runtime keeps one value for each name.
        joins = name in ("dim", "shape") and name in joined
        joined[name] = f"{joined[name]} {value}" if joins else value
    session.add_provider_for_devices(offers, joined)
    return session

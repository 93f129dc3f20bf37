"""Serves a plan file from several replicas, each of which joins waiting requests into one batch.

    opfuse compile model.onnx --dim batch=1:8:16 -o model.plan
    serve run ray_serve:build plan=$PWD/model.plan replicas=2 gpus=0.5
    curl localhost:8000 -d '[0.5, 1, 2]'

The model has one input, whose first axis is the batch. A request holds one sample.
"""

import asyncio
from typing import Any

import numpy as np
import numpy.typing as npt
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import opfuse

MOST_SAMPLES = 16


@serve.deployment(max_ongoing_requests=2 * MOST_SAMPLES)
class Predictor:
    def __init__(self, plan: str) -> None:
        model = opfuse.Model(plan)
        (self.port,) = model.inputs
        self.engine = opfuse.compile(model)

    @serve.batch(max_batch_size=MOST_SAMPLES, batch_wait_timeout_s=0.005)
    async def predict(self, samples: list[npt.NDArray[Any]]) -> list[dict[str, Any]]:
        outputs = await asyncio.to_thread(self.engine.run, np.stack(samples))
        return [
            {name: rows[i].tolist() for name, rows in outputs.items()} for i in range(len(samples))
        ]

    async def __call__(self, request: Request) -> JSONResponse:
        # A bad sample is refused here, where it cannot fail the rest of its batch.
        try:
            sample = np.array(await request.json(), self.port.dtype)
            if self.port.shape is None or sample.shape != self.port.shape[1:]:
                raise ValueError(f"a batch of {sample.shape} does not fit {self.port}")
        except (OverflowError, TypeError, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)
        return JSONResponse(await self.predict(sample))


def build(args: dict[str, str]) -> Any:
    """Every machine of the cluster needs the plan file at the same path."""
    return Predictor.options(  # type: ignore[attr-defined]
        num_replicas=int(args.get("replicas", 2)),
        ray_actor_options={"num_gpus": float(args.get("gpus", 1))},
    ).bind(args["plan"])

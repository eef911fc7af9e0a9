"""Serves a saved model with Ray Serve: one replica for each GPU, and requests joined into batches.

The model takes one tensor whose first axis is the batch, and returns one. A request's body is one
sample, without that axis, as `numpy.save` writes it. So is the response's.
"""

import argparse
import asyncio
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
import ray
import torch
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

import poros_py as poros


@serve.deployment
class Replica:
    def __init__(self, path: str, batch: int, wait: float) -> None:
        self.model = poros.load(path)  # Ray shows a replica its own GPU alone.
        self.gpu = ",".join(map(str, ray.get_gpu_ids())) or "none"
        self.answer.set_max_batch_size(batch)
        self.answer.set_batch_wait_timeout_s(wait)

    async def __call__(self, request: Request) -> Response:
        try:
            sample = torch.from_numpy(np.lib.format.read_array(io.BytesIO(await request.body())))
        except (ValueError, TypeError, MemoryError) as error:
            return PlainTextResponse(f"the body is no .npy file of numbers: {error}", 400)
        return await self.answer(sample)

    @serve.batch
    async def answer(self, samples: list[torch.Tensor]) -> list[Response]:
        alike = defaultdict(list)
        for index, sample in enumerate(samples):
            alike[sample.shape, sample.dtype].append(index)
        responses = {}
        for indices in alike.values():
            # In a thread, so that the next batch gathers meanwhile.
            found = await asyncio.to_thread(self.run, [samples[index] for index in indices])
            responses.update(zip(indices, found, strict=True))
        return [responses[index] for index in range(len(samples))]

    def run(self, samples: list[torch.Tensor]) -> list[Response]:
        try:
            results = self.model(torch.stack(samples))  # Which copies to the GPU and back.
        except poros.PorosError as error:
            if len(samples) == 1:
                return [PlainTextResponse(str(error), 400)]
            # One bad sample must not fail the rest, nor a batch above the model's range fail all.
            half = len(samples) // 2
            return self.run(samples[:half]) + self.run(samples[half:])
        headers = {"X-Batch-Size": str(len(samples)), "X-GPU": self.gpu}
        return [Response(npy(result), headers=headers) for result in results]


def npy(tensor: torch.Tensor) -> bytes:
    np.save(file := io.BytesIO(), (tensor.float() if tensor.dtype == torch.bfloat16 else tensor))
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a .poros file that every node can read")
    parser.add_argument("--batch", type=int, default=8, help="the most samples in one call")
    parser.add_argument("--wait", type=float, default=0.005, help="seconds for a batch to fill")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    if not given.model.is_file():
        parser.error(f"there is no file {given.model}")

    ray.init(address="auto")  # The running cluster, or the one that RAY_ADDRESS names.
    gpus = int(ray.cluster_resources().get("GPU", 0))
    deployment = Replica.options(
        num_replicas=max(gpus, 1),
        ray_actor_options={"num_gpus": min(gpus, 1)},
        max_ongoing_requests=2 * given.batch,
    )
    serve.start(http_options={"host": "127.0.0.1", "port": given.port})
    serve.run(deployment.bind(str(given.model.resolve()), given.batch, given.wait))
    print(f"Serving on port {given.port}, with {gpus} GPUs; it runs until the cluster stops")


if __name__ == "__main__":
    main()

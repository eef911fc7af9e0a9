"""A model's latency and its error."""

import collections
import statistics
import time

import torch

ROUNDS, ROUND_SECONDS, KEPT_OUTPUTS = 5, 0.03, 4


def milliseconds(call, inputs):
    """The whole Python call, back to back, on rotating inputs, with the last outputs kept."""
    kept = collections.deque(maxlen=KEPT_OUTPUTS)

    def one_round(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(calls):
            kept.append(call(*inputs[index % len(inputs)]))
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    one_round(5)
    calls = max(round(ROUND_SECONDS / one_round(4)), 4)
    calls += -calls % len(inputs)  # Their shapes may differ.
    return statistics.median(one_round(calls) for _ in range(ROUNDS)) * 1e3


def relative_l2(call, inputs, expected):
    """Read after every call has been made, so that an overwritten output shows."""
    results = [call(*each) for each in inputs]
    return max(
        float((y.float() - e).norm() / e.norm()) for y, e in zip(results, expected, strict=False)
    )

"""The time and error of fp16 models with and without float32 accumulation.

Run as `python -m benchmarks.accumulation`, on a GPU.
"""

import functools

import torch
from transformers import BertConfig, BertModel, LlamaConfig, LlamaModel

import poros_py as poros
from benchmarks.other_models import Picked
from poros_py.tuning import seconds_per_call

LAYERS = 2


def bert():
    return BertModel(BertConfig(num_hidden_layers=LAYERS)), (32, 128)


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": LAYERS}
    config = LlamaConfig(vocab_size=1000, num_attention_heads=32, num_key_value_heads=8, **sizes)
    return LlamaModel(config), (1, 1024)


def main():
    for make in (bert, llama):
        torch.manual_seed(0)
        with torch.device("cuda"):
            model, shape = make()
            ids = torch.randint(1000, shape)
        model = Picked(model.eval(), "last_hidden_state", use_cache=False)
        for accumulates in (False, True):
            fast = poros.compile(model, (ids,), precision="fp16", accumulate_fp32=accumulates)
            seconds = seconds_per_call(functools.partial(fast, ids), ids.device)
            print(
                f"{make.__name__} accumulate_fp32={accumulates}: {seconds * 1e3:.3f} ms, "
                f"relative L2 {fast.report.agreement[0].relative_l2:.1e}",
                fast.report.precision_reason,
                flush=True,
            )


if __name__ == "__main__":
    main()

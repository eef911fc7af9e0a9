"""Tokens a second through `generate`: a Llama of 1.1B random parameters, fp16, batch 1."""

import statistics
import time

import torch

import poros_py as poros
from benchmarks.jobs import clock

PROMPT, NEW_TOKENS, REPEATS = 32, 200, 3
CAPACITY = 256


def make_llama(layers, width, words, device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        return model.eval(), torch.randint(1, words, (1, PROMPT))


def generate(model, ids, tokens=NEW_TOKENS, **options):
    return model.generate(ids, max_new_tokens=tokens, do_sample=False, **options)


def eager(model, ids):
    return model, {}


def optimized(model, ids):
    ranges = {"batch": (1, 1), "cache": (CAPACITY, 2048)}
    return poros.optimize(model, lambda m: generate(m, ids, 8), ranges=ranges), {}


def static_cache(model, ids):
    """With a static cache, `generate` compiles its decoding step with `reduce-overhead`."""
    return model, {"cache_implementation": "static"}


CONTENDERS = {
    "poros.optimize": optimized,
    "torch.compile with a static cache": static_cache,
    "Eager": eager,
}


def contend(kind, layers=16, width=2048, words=32_000, device="cuda"):
    """The defaults are the layers of Llama 3.2 1B, with the vocabulary of Llama 2."""
    model, ids = make_llama(layers, width, words, device)
    start = clock()
    fast, options = CONTENDERS[kind](model, ids)
    tokens = generate(fast, ids, **options)
    result = {"seconds": clock() - start}
    generate(fast, ids, **options)
    # Random weights make near ties, so each token is judged after the contender's own earlier ones.
    picked = model(tokens[:, :-1]).logits[0, PROMPT - 1 :].argmax(1)
    result["agreement"] = float((picked == tokens[0, PROMPT:]).float().mean())
    yield
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        generate(fast, ids, **options).cpu()
        times.append(time.perf_counter() - start)
    if hasattr(fast, "poros"):
        report = fast.poros.report
        result |= {"engine_calls": report.engine_calls, "pytorch_calls": report.pytorch_calls}
    return result | {"tokens_per_second": NEW_TOKENS / statistics.median(times)}


def measure(only):
    return (yield {kind: (contend, (kind,)) for kind in CONTENDERS if only in kind})

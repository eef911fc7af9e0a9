"""Tokens a second through `generate`: a Llama of 1.1B random parameters, fp16, batch 1.

python -m benchmarks.generation [eager] [poros] [inductor] [--layers N] [--static]

Prints a line of JSON for each contender. Without a GPU it runs a toy, to show that it works.
"""

import argparse
import json
import statistics
import time

import torch
import transformers

import poros_py as poros

PROMPT, NEW_TOKENS, REPEATS = 32, 200, 3
CAPACITY = 256
ON_GPU = torch.cuda.is_available()


def make_llama(layers):
    """The layers of Llama 3.2 1B, with the vocabulary of Llama 2."""
    width, words = (2048, 32_000) if ON_GPU else (128, 100)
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
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        return model.eval(), torch.randint(1, words, (1, PROMPT))


def generate(model, ids, tokens=NEW_TOKENS, **options):
    return model.generate(ids, max_new_tokens=tokens, do_sample=False, **options)


def eager(model, ids, static):
    return lambda: generate(model, ids)


def optimized(model, ids, static):
    ranges = {"batch": (1, 1), "cache": (CAPACITY, CAPACITY if static else 2048)}
    fast = poros.optimize(model, lambda m: generate(m, ids, 8), ranges=ranges)

    def run():
        return generate(fast, ids)

    run.model = fast
    return run


def inductor(model, ids, static):
    """With a static cache, `generate` compiles its decoding step with `reduce-overhead`."""
    return lambda: generate(model, ids, cache_implementation="static")


CONTENDERS = {"eager": eager, "poros": optimized, "inductor": inductor}


def seconds(run):
    start = time.perf_counter()
    run().cpu()
    return time.perf_counter() - start


def measure(name, model, ids, static):
    start = time.perf_counter()
    run = CONTENDERS[name](model, ids, static)
    tokens = run()
    result = {"contender": name, "setup_seconds": round(time.perf_counter() - start, 1)}
    run()
    median = statistics.median(seconds(run) for _ in range(REPEATS))
    result["tokens_per_second"] = round(NEW_TOKENS / median, 1)
    # Random weights make near ties, so each token is judged after the contender's own earlier ones.
    logits = model(tokens[:, :-1]).logits[0, PROMPT - 1 :].float()
    behind = logits.amax(1) - logits.gather(1, tokens[0, PROMPT:, None])[:, 0]
    result["eager_agrees"] = round(float((behind == 0).float().mean()), 3)
    result["worst_logit_gap"] = round(float(behind.max() / logits.std()), 4)
    if hasattr(run, "model"):
        print(report := run.model.poros.report)
        result |= {"engine_calls": report.engine_calls, "pytorch_calls": report.pytorch_calls}
    return result


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", metavar="|".join(CONTENDERS))
    parser.add_argument("--layers", type=int, default=16 if ON_GPU else 1)
    parser.add_argument("--static", action="store_true", help="one capacity for poros's cache")
    arguments = parser.parse_args()
    if unknown := set(arguments.contenders) - CONTENDERS.keys():
        parser.error(f"there is no contender {unknown.pop()}")
    model, ids = make_llama(arguments.layers)
    device = torch.cuda.get_device_name() if ON_GPU else "the CPU, simulated"
    print(json.dumps({"device": device, "parameters": model.num_parameters()}), flush=True)
    for name in arguments.contenders or CONTENDERS:
        print(json.dumps(measure(name, model, ids, arguments.static)), flush=True)


if __name__ == "__main__":
    main()

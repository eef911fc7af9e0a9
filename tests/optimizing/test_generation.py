"""`generate` through `poros.optimize`, on small models with random weights."""

import copy
import io

import pytest
import torch
import transformers
from torch.testing import assert_close

import poros_py as poros
from poros_py.optimizing import checking
from poros_py.optimizing.calls import Call, Kind

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.5,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def language_model(name, **sizes):
    config = transformers.AutoConfig.for_model(name, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompts(batch, length, device="cpu"):
    """The first is padded on the left."""
    ids = torch.randint(1, 64, (batch, length), device=device)
    ids[0, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def steps(fast):
    return sum(each.calls for each in fast.poros.report.parts if each.is_decoding_step)


@pytest.fixture(scope="module")
def llama(device):
    torch.manual_seed(0)
    model, seen = language_model("llama").to(device), prompts(2, 5, device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checking, "TIMED_ON", ())
        ranges = {"cache": (8, 32), "length": (2, 16)}
        return model, poros.optimize(
            model, lambda m: m.generate(**seen, max_new_tokens=3), ranges=ranges
        )


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_the_same_tokens(llama, device, options):
    fast, inputs = llama[1], prompts(2, 7, device)
    before = steps(fast), fast.poros.report.pytorch_calls
    tokens = [
        (torch.manual_seed(1), m.generate(**inputs, max_new_tokens=12, **options)) for m in llama
    ]
    assert tokens[0][1].equal(tokens[1][1])
    assert (steps(fast), fast.poros.report.pytorch_calls) == (before[0] + 11, before[1])


def test_each_position_has_the_same_shapes_and_memory(llama, device):
    fast, seen = llama[1], []
    (engine,) = fast.forward.parts[0].compiled._engines
    engine.observer = lambda _, inputs, __: seen.append(
        tuple((x.shape, x.data_ptr() * (x.ndim == 5)) for x in inputs)
    )
    fast.generate(**prompts(1, 16, device), max_new_tokens=12)
    engine.observer = None
    assert len(seen) == 11 and len(set(seen)) == 1


def test_past_the_largest_cache_pytorch_goes_on(llama, device):
    inputs = prompts(1, 16, device)
    assert_close(*(m.generate(**inputs, max_new_tokens=20) for m in llama))
    assert any("outgrown the range of 32" in x.reason for x in llama[1].poros.report.misses)


def test_a_returned_cache_is_the_callers(llama, device):
    first, other = prompts(1, 5, device), prompts(1, 5, device)

    def converse(model):
        found = model.generate(**first, max_new_tokens=4, return_dict_in_generate=True)
        keyword = next(k for k, v in found.items() if isinstance(v, transformers.Cache))
        cache, kept = found[keyword], found[keyword].layers[0].keys
        model.generate(**other, max_new_tokens=4)
        cache.crop(-2)
        ids = found.sequences[:, :-2].clone()
        ids[0, -1] = 7
        more = model.generate(
            ids, attention_mask=(ids > 0).long(), max_new_tokens=3, **{keyword: cache}
        )
        return more, kept[..., 2:, :], cache.layers[0].values[..., 2:, :]

    assert_close(*map(converse, llama), atol=1e-3, rtol=1e-3)


def test_other_outputs_come_from_pytorch_and_engines_serve_afterwards(llama, device):
    model, fast = copy.deepcopy(llama)
    inputs = prompts(1, 5, device)
    options = {"max_new_tokens": 2, "output_hidden_states": True, "return_dict_in_generate": True}
    assert_close(*(m.generate(**inputs, **options).hidden_states for m in (model, fast)))
    fast.generation_config.max_new_tokens, before = 4, steps(fast)
    assert_close(fast.generate(**inputs), model.generate(**inputs, max_new_tokens=4))
    assert steps(fast) == before + 3


def test_a_file_loads_into_the_model_from_its_folder(llama, device, tmp_path):
    model, fast = llama
    model.save_pretrained(tmp_path)
    fast.poros.save(file := io.BytesIO())
    again = type(model).from_pretrained(tmp_path).to(device)
    loaded, inputs = poros.load(io.BytesIO(file.getvalue()), into=again), prompts(3, 9, device)
    with torch.inference_mode():
        assert_close(*(m.generate(**inputs, max_new_tokens=5) for m in (model, loaded)))
    assert (steps(loaded), loaded.poros.report.pytorch_calls) == (4, 0)


def test_a_step_can_be_timed_again_and_again(llama, device, monkeypatch):
    model, fast = llama
    inputs, calls = prompts(2, 5, device), []
    watching = model.register_forward_pre_hook(
        lambda m, *call: calls.append(Kind(m, Call(*call), is_step=True)), with_kwargs=True
    )
    with watching:
        model.generate(**inputs, max_new_tokens=2)
    monkeypatch.setattr(checking, "TIMED_ON", ("cpu", "cuda"))
    monkeypatch.setattr(checking, "seconds_per_call", lambda call, _: len([call(), call()]))
    before, part = steps(fast), fast.forward.parts[0]
    checking.time_part(fast.forward, part, calls[1])
    assert steps(fast) == before + 2 and part.findings.pytorch_milliseconds == 2000


ARCHITECTURES = {
    "gemma2": {"sliding_window": 16, "num_hidden_layers": 2},
    "mistral": {"sliding_window": 4},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "max_position_embeddings": 32},
    "bloom": {},
    # Its local attention is wrong with a static cache, but only once that is over the window.
    "gpt_neo": {"attention_types": [[["local"], 1]], "num_layers": 1, "window_size": 130},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures(name):
    model, seen, other = language_model(name, **ARCHITECTURES[name]), prompts(2, 5), prompts(3, 7)
    fast = poros.optimize(model, lambda m: m.generate(**seen, max_new_tokens=4))
    assert_close(*(m.generate(**other, max_new_tokens=14) for m in (model, fast)))
    assert bool(steps(fast)) == (name not in ("gpt_neo", "mistral"))
    assert fast.poros.report.engine_calls >= 9 and not fast.poros.report.in_pytorch

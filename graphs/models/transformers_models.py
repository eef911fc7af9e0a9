"""Every base architecture of `transformers`: those that `AutoModel` makes."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
import transformers.modeling_layers
import transformers.modeling_utils  # Once, before the forks: it takes seconds.
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from graphs.models.case import Case
from graphs.models.transformers_arguments import ARGUMENTS
from graphs.models.transformers_configs import CUTS, Cut, small_config
from graphs.models.transformers_inputs import input_makers

MAX_PARAMETERS = 60_000_000

transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def names() -> list[str]:
    return list(MODEL_MAPPING_NAMES)


def cases(name: str) -> Iterator[Callable[[], Case]]:
    """Candidates: each cut with all of the model's kinds of input, and then with text alone."""
    listed = MODEL_MAPPING_NAMES[name]
    models: dict[Cut, Any] = {}

    def whole(cut: Cut) -> Case:
        kind = getattr(transformers, listed if isinstance(listed, str) else listed[0])
        config = small_config(name, cut)
        with torch.device("meta"):
            count = kind(copy.deepcopy(config)).num_parameters()
        if count > MAX_PARAMETERS:
            raise ValueError(f"it still has {count / 1e6:.0f}M parameters when it is cut")
        models[cut] = kind(config).float().eval()
        if name in ARGUMENTS:
            return Case(models[cut], functools.partial(ARGUMENTS[name], config))
        return Case(models[cut], *input_makers(models[cut], is_whole=True))

    yield from (functools.partial(whole, cut) for cut in CUTS)
    for model in models.values():
        if "input_ids" in inspect.signature(model.forward).parameters:
            yield lambda model=model: Case(model, *input_makers(model, is_whole=False))

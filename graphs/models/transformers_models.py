"""Every base architecture of `transformers`: those that `AutoModel` makes."""

import copy
import functools

import torch
import transformers
import transformers.modeling_layers
import transformers.modeling_utils  # Once, before the forks: it takes seconds.
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from graphs.models.case import Case
from graphs.models.transformers_configs import CUTS, small_config
from graphs.models.transformers_inputs import input_makers

MAX_PARAMETERS = 60_000_000

transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def names() -> list[str]:
    return list(MODEL_MAPPING_NAMES)


def cases(name: str):
    """Candidates: each cut with all of the model's kinds of input, and then with text alone."""

    @functools.cache
    def model_for(cut):
        config = small_config(name, cut)
        with torch.device("meta"):
            count = transformers.AutoModel.from_config(copy.deepcopy(config)).num_parameters()
        if count > MAX_PARAMETERS:
            raise ValueError(f"it still has {count / 1e6:.0f}M parameters when it is cut")
        return transformers.AutoModel.from_config(config, dtype=torch.float32).eval()

    def case(cut, is_whole):
        model = model_for(cut)
        return Case(model, *input_makers(model, is_whole))

    for is_whole in (True, False):
        yield from (functools.partial(case, cut, is_whole) for cut in CUTS)

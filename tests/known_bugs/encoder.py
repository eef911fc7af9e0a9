"""Two layers of BERT, on which TensorRT-RTX 1.6 shows ROW_ORDER_MISPLACED."""

import transformers

from poros_py import Input

STATES = Input(min=(1, 1, 768), opt=(2, 24, 768), max=(2, 128, 768))


def make():
    config = transformers.BertConfig(num_hidden_layers=2, vocab_size=100)
    return transformers.BertModel(config).encoder.eval()

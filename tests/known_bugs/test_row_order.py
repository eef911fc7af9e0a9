"""The workaround for ROW_ORDER_MISPLACED."""

import pytest
import torch

from poros_py.testing import check
from tests.known_bugs import encoder


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_split_matmul_gets_its_rows_in_order(is_dynamic):
    states = encoder.STATES if is_dynamic else torch.randn(2, 24, 768)
    report = check(encoder.make(), (states,), precision="fp16", relative_l2=1e-2).report
    assert "split_k" in report.rewrites

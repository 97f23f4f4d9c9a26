"""Tiny versions of other people's models that have hooks, attributes, checks or detection heads."""

import pytest

pytest.importorskip("transformers")

from tests.stock import STOCK
from tests.stock_parity import EXACT, parity

WHOLLY = ["SegFormer", "UperNet", "DPT", "BEiT", "ViTPose", "BERT", "DynUNet", "SwinUNETR"]
IN_PART = ["Mask2Former", "DETR", "Mask R-CNN", "Keypoint R-CNN", "RetinaNet"]


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLLY + IN_PART)
def test_is_staged_and_exact(name):
    (stock,) = (stock for full_name, stock in STOCK.items() if name in full_name)
    error, plan = parity(stock, tiny=True, micro_batch=2)
    assert error < EXACT
    assert (plan.batch_size, plan.micro_batch) == (3, 2)
    assert any(" takes " in note for note in plan.notes) == (name in IN_PART)
    assert "R-CNN" not in name or "torchvision" in plan.notes[0]

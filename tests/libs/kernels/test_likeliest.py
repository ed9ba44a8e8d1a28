import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from libs.kernels import Kernels
from libs.kernels.likeliest import op

SETTINGS = [(0, 1), (1, 1), (40, 1), (0, 1e-9), (0, 0.5), (0, 0.99), (50, 0.7), (2500, 0.9), (3000, 1)]
PATHS = {"reference": op.reference, "pytorch": op.pytorch, "triton": op.triton}
PATHS["bisection"] = lambda probs, *settings: probs * (probs >= op._bisect(probs, *settings))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", PATHS)
def test_each_row_keeps_what_transformers_warpers_keep_and_their_ties(device, path):
    logits = torch.randn(len(SETTINGS), 3000, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    top_k, top_p = (torch.tensor(values, device=device) for values in zip(*SETTINGS, strict=True))
    kept = PATHS[path](logits.softmax(1).to(device), top_k, top_p).cpu()
    for row, ours, (k, p) in zip(logits, kept, SETTINGS, strict=True):
        warped = TopPLogitsWarper(p)(None, TopKLogitsWarper(k or 3000)(None, row[None]))[0]
        assert torch.equal(ours, row.softmax(0) * (row >= warped[warped.isfinite()].min())), (k, p)


def test_the_kernel_passes_its_self_check():
    assert Kernels("triton").pick(op.OP) is op.triton

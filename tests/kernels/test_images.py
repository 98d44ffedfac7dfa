import pytest
import torch

from gpureplay_kernels.images import split_terms

IMAGENET = [(1 / 255 / std, -mean / std) for mean, std in ((0.485, 0.229), (0.456, 0.224), (0.406, 0.225))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1 / 255, 0), (1 / 255, -0.5), (2 / 255, -1), *IMAGENET])
def test_the_usual_ways_to_normalize_bytes_need_no_float64(scale, offset, dtype):
    a, b, c, d = split_terms(scale, offset, dtype)
    x = torch.arange(256, dtype=torch.float32)
    assert torch.equal(((x * a + b) + (x * c + d)).to(dtype), (x.double() * scale + offset).float().to(dtype))

"""A Triton softmax, and one that torch.compile writes."""

import hashlib

import maps
import torch
import triton
import triton.language as tl


@triton.jit
def softmax(source, target, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(source + places, mask=columns < width, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(target + places, powers / tl.sum(powers, 0), mask=columns < width)


torch.manual_seed(0)
x = torch.randn(1823, 781, device="cuda")
y = torch.empty_like(x)
softmax[(len(x),)](x, y, x.shape[1], BLOCK=1024)
torch.testing.assert_close(y, x.softmax(1))
print("the softmax is", hashlib.sha256(y.cpu().numpy()).hexdigest()[:16])
torch.testing.assert_close(torch.compile(lambda x: (2 * x).softmax(1), options={"compile_threads": 1})(x), (2 * x).softmax(1))
print("torch.compile agrees")
maps.check()

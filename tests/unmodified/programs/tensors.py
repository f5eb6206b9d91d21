"""PyTorch with two devices and none of its kernels, so that it also runs on simulated GPUs."""

import maps
import torch

assert torch.cuda.device_count() == 2 and not torch.cuda.is_initialized()
values = torch.arange(16 << 20, dtype=torch.int32)
x = values[:4].to("cuda:0")
assert x.to("cuda:1").tolist() == [0, 1, 2, 3]

x = values.to("cuda:0")
for _ in range(8):
    x = x.to("cuda:1").to("cuda:0")
stream, back = torch.cuda.Stream("cuda:1"), torch.empty_like(values, pin_memory=True)
with torch.cuda.stream(stream):
    back.copy_(x.to("cuda:1"), non_blocking=True)
stream.record_event().synchronize()
assert back.is_pinned() and torch.equal(back, values)

try:
    torch.empty(1 << 40, device="cuda:1")
except torch.OutOfMemoryError:
    print("17 copies of 64 MiB between the devices are right")
maps.check()

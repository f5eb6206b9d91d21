"""A spread of PyTorch's operators. It prints a digest of each result."""

import hashlib

import maps
import torch
from torch import nn
from torch.nn import functional


def show(name, result):
    data = result.detach().cpu().resolve_conj().contiguous().flatten().view(torch.uint8).numpy()
    print(name, hashlib.sha256(data).hexdigest()[:12], flush=True)


torch.manual_seed(0)
torch.backends.cudnn.enabled = False
for kind in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128):
    a, b = torch.randn(2, 3, 64, 64, device="cuda", dtype=kind)
    results = (a[0] @ b[0], a @ b, a[0] @ b[0, 0], a[0, 0] @ b[0, 0], functional.linear(a, b[0], b[0, 0]), torch.baddbmm(a, a, b, alpha=3))
    show(f"products of {kind}", torch.cat([result.flatten() for result in results]))

x = torch.randn(256, 256, device="cuda")
one, eighths = torch.ones((), device="cuda"), x.to(torch.float8_e4m3fn)
show("float8", torch._scaled_mm(eighths, eighths.t(), one, one, out_dtype=torch.bfloat16))
show("float8 by rows", torch._scaled_mm(eighths, eighths.t(), x[:, :1].contiguous(), x[:1], out_dtype=torch.bfloat16))
show("int8", torch._int_mm((9 * x).to(torch.int8), (9 * x).to(torch.int8).t()))
show("triangular", torch.linalg.solve_triangular(x.triu() + 30 * torch.eye(256, device="cuda"), x, upper=True))
show("sorting", torch.cat([x.flatten().sort().values, x.topk(3).values.flatten(), x.round().unique(), x[x > 1], x.median()[None]]))
show("special", torch.special.zeta(x.abs() + 2, 1))
show("sampling", torch.multinomial(x.abs(), 4))
show("convolution", nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)).cuda()(x[None, None]))
show("LSTM", nn.LSTM(256, 32).cuda()(x)[0])
show("transformer", nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda().half().eval()(x[None].half()))

loader = torch.utils.data.DataLoader(torch.arange(64.0), batch_size=8, num_workers=2, pin_memory=True)
show("a loader's workers", sum(batch.cuda(non_blocking=True) for batch in loader))

layer, graph, side = nn.Linear(256, 256).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side), torch.no_grad():
    layer(x)
with torch.cuda.graph(graph), torch.no_grad():
    y = functional.dropout(layer(x)).erfinv().nan_to_num()
for turn in range(2):
    x.fill_(turn)
    graph.replay()
    show("a graph", y)

start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record(), torch.cuda._sleep(1 << 24), end.record(), end.synchronize()
assert 2 < start.elapsed_time(end) < 200
maps.check()

"""Trains a small transformer with DDP and with FSDP2, and checks the losses against those of one process.

Only the import of gpulane.torch and the backend's name differ from a program for NCCL. The ranks may share a GPU, or have none.

gpulane launch -n 2 -- python train.py        # or torchrun --nproc-per-node 2 train.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gpulane.torch  # noqa: F401

STEPS, BATCH, LENGTH, WIDTH, VOCABULARY = 30, 24, 16, 64, 32


def train(model: nn.Module, batches: Tensor) -> Tensor:
    """It learns to add one to each token."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5), []
    for tokens in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % VOCABULARY)
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    dist.init_process_group("gpulane")
    rank, size, device = dist.get_rank(), dist.get_world_size(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY)).to(device)
    batches = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH)).to(device)

    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
    sharded, mesh = copy.deepcopy(model), init_device_mesh(device, (size,))
    for module in (sharded[1], sharded[2], sharded):
        fully_shard(module, mesh=mesh)

    reference = train(model, batches)
    for name, parallel in (("DDP", replicated), ("FSDP2", sharded)):
        losses = train(parallel, batches.chunk(size, dim=1)[rank])
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        torch.testing.assert_close(losses, reference, rtol=1e-4, atol=1e-5)
        if rank == 0:
            difference = (losses - reference).abs().max()
            print(f"{name} on {device}: the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}, within {difference:.0e} of one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

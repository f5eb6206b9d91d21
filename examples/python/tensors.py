"""Each process sends a tensor to the next. Without a GPU the tensors are the host's.

gpulane launch -n 2 -- python tensors.py
"""

import torch

import gpulane

team = gpulane.Team.from_env()
device = team.context.gpu.cuda_ordinal if team.context.gpu and torch.cuda.is_available() else "cpu"
numbers, space = torch.tensor([1.0, 2.0, 3.0], device=device), torch.empty(3, device=device)

sent = team.peer((team.rank + 1) % team.size).send(7, numbers)
message = team.worker.recv(7, space).wait()
print(space.tolist(), "arrived by", message.protocol)
sent.wait()

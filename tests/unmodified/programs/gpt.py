"""Trains a GPT of 11 million weights on made-up text. It prints a digest of all its losses, and the time of its steps.

Usage: gpt.py STEPS float32|bfloat16

Each step uploads its batch and reads its loss, as a training loop that logs does.
"""

import hashlib
import os
import sys
import time

import maps
import torch
from torch import nn
from torch.nn import functional

WORDS, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 512, 128, 384, 6, 6, 16
WARM_UP = 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.think = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.attend(x).view(BATCH, CONTEXT, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.think(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.rest = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False))

    def forward(self, words):
        return self.rest(self.words(words) + self.places)


# So that two runs can be compared bit for bit.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
torch.manual_seed(0)
torch.set_num_threads(1)
steps, is_mixed = int(sys.argv[1]), sys.argv[2] == "bfloat16"
text = torch.randint(1, 4, (1 << 16,)).cumsum(0) % WORDS
model = Gpt().cuda()
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
losses, times = [], [time.perf_counter()]
for _ in range(steps):
    batch = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    inputs, targets = batch[:, :-1].contiguous().cuda(), batch[:, 1:].contiguous().cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
        loss = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    losses.append(loss.item())
    times.append(time.perf_counter())
print(f"losses {losses[0]:.4f}..{losses[-1]:.4f}/{hashlib.sha256(repr(losses).encode()).hexdigest()[:16]}")
print(f"seconds {times[-1] - times[0]:.3f}")
print(f"later-step-ms {1e3 * (times[-1] - times[WARM_UP]) / (steps - WARM_UP):.2f}")
maps.check()

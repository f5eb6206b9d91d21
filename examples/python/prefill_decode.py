"""A small transformer prefills in one process and decodes in another, which pulls the prompt's pages of the KV cache.

It checks that the tokens are those of one process. It needs PyTorch, and uses a GPU if there is one.
"""

import multiprocessing
import random
from multiprocessing.connection import Connection

import torch
from torch import Tensor, nn

import gpulane

LAYERS, HEADS, WIDTH, VOCABULARY = 4, 4, 128, 1000
PAGES, PAGE_TOKENS = 64, 16
PROMPT_TOKENS, NEW_TOKENS = (100, 37, 200), 24
PAGES_FREED = 1


class Model(nn.Module):
    """Random weights, the same in every process, and a paged cache for each layer."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(PAGES * PAGE_TOKENS, WIDTH)
        self.attend = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.mix = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)) for _ in range(LAYERS))
        self.predict = nn.Linear(WIDTH, VOCABULARY)
        self.to(self.device).requires_grad_(False)
        self.caches = [torch.zeros(PAGES, PAGE_TOKENS, 2, HEADS, WIDTH // HEADS, device=self.device) for _ in range(LAYERS)]

    def forward(self, tokens: list[int], start: int, pages: list[int]) -> int:
        """The next token, after these have been added at the position `start`."""
        seen = torch.arange(start + len(tokens), device=self.device)
        page, slot = torch.tensor(pages, device=self.device)[seen // PAGE_TOKENS], seen % PAGE_TOKENS
        state: Tensor = self.tokens(torch.tensor(tokens, device=self.device)) + self.positions(seen[start:])
        for attend, mix, cache in zip(self.attend, self.mix, self.caches, strict=True):
            # Sharp attention makes each token depend on single entries of the cache.
            projected = 4 * attend(nn.functional.layer_norm(state, [WIDTH])).view(len(tokens), 3, HEADS, -1)
            cache[page[start:], slot[start:]] = projected[:, 1:]
            keys, values = cache[page, slot].permute(1, 2, 0, 3)
            heads = nn.functional.scaled_dot_product_attention(projected[:, 0].transpose(0, 1), keys, values, seen <= seen[start:, None])
            state = state + heads.transpose(0, 1).flatten(1)
            state = state + mix(nn.functional.layer_norm(state, [WIDTH]))
        return int(self.predict(state[-1]).argmax())

    def decode(self, token: int, start: int, pages: list[int]) -> list[int]:
        tokens = [token]
        for position in range(start, start + NEW_TOKENS):
            tokens.append(self(tokens[-1:], position, pages))
        return tokens

    def register(self) -> tuple[gpulane.Worker, dict[str, gpulane.Region]]:
        worker = gpulane.Context(self.caches[0].device.index).worker()
        return worker, {f"layer {nth}": worker.register(cache) for nth, cache in enumerate(self.caches)}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def prefill(decoder: Connection) -> None:
    model = Model()
    worker, regions = model.register()
    decoder.send(gpulane.Metadata.of(worker, regions))
    while prompt := decoder.recv():
        pages = random.sample(range(PAGES), pages_for(len(prompt)))
        # The token has been read from the GPU, so the cache is written.
        decoder.send((model(prompt, 0, pages), pages))
        worker.recv_bytes(PAGES_FREED).wait(60)


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    pipe, other_end = spawn.Pipe()
    (prefiller := spawn.Process(target=prefill, args=(other_end,), daemon=True)).start()
    other_end.close()

    model, alone = Model(), Model()
    (worker, regions), theirs = model.register(), pipe.recv()
    peer, blocks = worker.connect(theirs.address), gpulane.Blocks(PAGES, model.caches[0][0].nbytes)
    local, remote = gpulane.BlockTable.layers(regions.values(), blocks), gpulane.BlockTable.layers(theirs.keys.values(), blocks)

    for length in PROMPT_TOKENS:
        prompt, pages = random.choices(range(VOCABULARY), k=length), random.sample(range(PAGES), pages_for(length + NEW_TOKENS))
        pipe.send(prompt)
        first, their_pages = pipe.recv()
        without_the_pull = model.decode(first, length, pages)
        peer.get_batch(gpulane.Batch(local, pages[: len(their_pages)], remote, their_pages), notify=(PAGES_FREED, b"")).wait()
        tokens = model.decode(first, length, pages)
        assert tokens == alone.decode(alone(prompt, 0, pages), length, pages) != without_the_pull
        print(f"a prompt of {length} tokens on {model.device}: {len(tokens)} tokens, the same as in one process")
    pipe.send(None)
    prefiller.join()


if __name__ == "__main__":
    main()

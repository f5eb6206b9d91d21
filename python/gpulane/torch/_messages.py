"""PyTorch's sends and receives as tagged messages between the workers of a team."""

from __future__ import annotations

from torch import Tensor

from .._errors import PeerError
from .._native import Endpoint, Received, Team, Worker
from ._callers import untraced
from ._collectives import dense, into, sink
from ._work import Started, Work

# A message's tag has its sender's rank above PyTorch's tag.
TAG_BITS = 32
TAG_MASK = (1 << TAG_BITS) - 1


@untraced
class Receiving(Work):
    def _source_rank(self) -> int:
        received: Received = self._requests[0].wait(self._timeout)
        return received.tag >> TAG_BITS

    source_rank = _source_rank


class Messages:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._sent_to: set[int] = set()

    def send(self, tensor: Tensor, rank: int, tag: int) -> Started:
        peer = self._team.peer(rank)
        sent = peer.send(self._team.rank << TAG_BITS | tag & TAG_MASK, dense(tensor))
        if rank in self._sent_to:
            return Started([sent])
        self._sent_to.add(rank)
        # This rank may leave once the send has ended, and by then the other must know of the connection. The flush fails if
        # the other takes the message and leaves first.
        return Started([sent], unchecked=[peer.flush()])

    def recv(self, tensor: Tensor, rank: int | None, tag: int) -> Started:
        tag, used = (rank or 0) << TAG_BITS | tag & TAG_MASK, sink(tensor)
        request = self._team.worker.recv(tag, used, mask=TAG_MASK) if rank is None else self._source(rank, tag).recv(tag, used)
        # A callback keeps the request, as PyTorch's receives go on when their `Work` is dropped.
        request.add_done_callback(lambda _: None)
        return into(tensor, used, request)

    def _source(self, rank: int, tag: int) -> Endpoint | Worker:
        """An endpoint's receive fails if the rank dies. But one that has sent its message and left can be given no endpoint."""
        worker = self._team.worker
        try:
            return worker if worker.probe(tag) else self._team.peer(rank)
        except PeerError:
            if worker.probe(tag):
                return worker
            raise

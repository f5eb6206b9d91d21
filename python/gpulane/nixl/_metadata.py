"""An agent's metadata, and its format: a magic number, a version of two bytes, and JSON."""

from __future__ import annotations

import json
from typing import NamedTuple

from .._native import Address, RemoteKey
from ._bindings import nixl_mem_t, nixlMismatchError
from ._directory import Entry

MAGIC = b"GPLN"
VERSION = 1
NIXL_MAGIC = b"nixlSerDes"


class AgentMetadata(NamedTuple):
    name: str
    address: Address
    # How often the agent had registered or deregistered memory.
    edition: int
    is_partial: bool
    entries: list[Entry]

    def to_bytes(self) -> bytes:
        regions = [[*entry[:-1], bytes(entry.key).hex()] for entry in self.entries]
        fields = {"name": self.name, "address": bytes(self.address).hex(), "edition": self.edition, "partial": self.is_partial}
        return MAGIC + VERSION.to_bytes(2, "little") + json.dumps({**fields, "regions": regions}, separators=(",", ":")).encode()

    @staticmethod
    def from_bytes(data: bytes) -> AgentMetadata:
        if data.startswith(NIXL_MAGIC):
            raise nixlMismatchError(
                "this metadata is from real NIXL, which gpulane.nixl cannot talk to; run both sides under `python -m gpulane.nixl`"
            )
        if not data.startswith(MAGIC) or len(data) < 6:
            raise nixlMismatchError(f"not the metadata of an agent of gpulane.nixl: it begins with {data[:12]!r}")
        if (version := int.from_bytes(data[4:6], "little")) != VERSION:
            raise nixlMismatchError(f"the metadata has version {version}, but this gpulane knows version {VERSION}; upgrade the older side")
        try:
            fields = json.loads(data[6:])
            entries = [
                Entry(nixl_mem_t(type), int(device), int(address), int(length), int(place), int(edition), RemoteKey(bytes.fromhex(key)))
                for type, device, address, length, place, edition, key in fields["regions"]
            ]
            address = Address(bytes.fromhex(fields["address"]))
            return AgentMetadata(str(fields["name"]), address, int(fields["edition"]), bool(fields["partial"]), entries)
        except (ValueError, TypeError, KeyError) as error:
            raise nixlMismatchError(f"the agent's metadata is truncated or damaged: {error}") from error

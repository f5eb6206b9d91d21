"""Descriptor lists from the tuples, arrays and tensors that programs give."""

import logging
import sys
from typing import Any, TypeVar

import numpy as np

from . import _bindings
from ._bindings import nixlRegDList, nixlXferDList

MEMORY_TYPES = {
    "DRAM": _bindings.DRAM_SEG,
    "VRAM": _bindings.VRAM_SEG,
    "FILE": _bindings.FILE_SEG,
    "BLOCK": _bindings.BLK_SEG,
    "OBJ": _bindings.OBJ_SEG,
    "cpu": _bindings.DRAM_SEG,
    "cuda": _bindings.VRAM_SEG,
}

List = TypeVar("List", nixlRegDList, nixlXferDList)


class NotDescriptors(TypeError):
    """NIXL's calls that only make a list give None for these."""


def as_list(kind: type[List], descs: Any, mem_type: str | None) -> List:  # noqa: ANN401
    if isinstance(descs, kind):
        return descs
    if isinstance(descs, (nixlRegDList, nixlXferDList)):
        raise NotDescriptors(f"expected a {kind.__name__}, not a {type(descs).__name__}")
    if isinstance(descs, np.ndarray) or (isinstance(descs, (list, tuple)) and (not descs or isinstance(descs[0], tuple))):
        if mem_type is None:
            raise NotDescriptors("descriptors other than tensors need a mem_type")
        if isinstance(descs, np.ndarray):
            if descs.shape[1:] != (3,):
                raise NotDescriptors(f"an array of descriptors must be N x 3, not {descs.shape}")
        elif descs and len(descs[0]) != kind._FIELDS:
            raise NotDescriptors(f"each descriptor of a {kind.__name__} must have {kind._FIELDS} fields")
        return kind(MEMORY_TYPES[mem_type], descs)
    tensors, torch = descs if isinstance(descs, (list, tuple)) else [descs], sys.modules.get("torch")
    if torch is None or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise NotDescriptors(f"descriptors must be tuples, an N x 3 array or tensors, not {type(tensors[0]).__name__}")
    device = tensors[0].get_device()
    if not all(tensor.is_contiguous() and tensor.get_device() == device for tensor in tensors):
        raise NotDescriptors("the tensors must be contiguous, and on one device")
    rows = [(tensor.data_ptr(), tensor.nbytes, max(device, 0), b"")[: kind._FIELDS] for tensor in tensors]
    return kind(MEMORY_TYPES["DRAM" if device < 0 else "VRAM"], rows)


def as_list_or_none(kind: type[List], descs: object, mem_type: str | None) -> List | None:
    try:
        return as_list(kind, descs, mem_type)
    except NotDescriptors as error:
        logging.getLogger("gpulane.nixl").error("%s", error)
        return None

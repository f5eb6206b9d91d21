"""Importing this registers the `torch.distributed` backend "gpulane". docs/pytorch.md is the manual."""

import torch.distributed as dist

from ._group import ProcessGroupGpulane

__all__ = ["ProcessGroupGpulane"]

dist.Backend.register_backend("gpulane", ProcessGroupGpulane, devices=["cpu", "cuda"])

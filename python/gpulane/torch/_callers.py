"""Two parts of PyTorch that expect a process group to be written in C++."""

import sys
from types import FrameType, FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)


def untraced(cls: Class) -> Class:
    """Keeps `torch.compile` out of its methods. `torch.compiler.disable` would import the compiler, and slow every call."""
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            eval_frame.set_code_exec_strategy(method.__code__, skip)
    return cls


def is_for_join() -> bool:
    """Whether DDP's `join` has called. It hands its work to C++, which cannot get a result from one that is written in Python."""
    frame: FrameType | None = sys._getframe(2) if sys._getframe(1).f_back else None
    # PyTorch's `all_reduce` and its wrappers lie between.
    for _ in range(4):
        if frame is None or frame.f_code.co_name == "notify_join_context":
            return frame is not None
        frame = frame.f_back
    return False

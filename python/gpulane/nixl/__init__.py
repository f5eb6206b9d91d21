"""NIXL's agent interface, over gpulane's regions and batches. docs/nixl.md is the manual.

Importing it leaves `import nixl` alone. `python -m gpulane.nixl -- CMD` serves that with it.
"""

from ._api import *  # noqa: F403
from ._bindings import *  # noqa: F403
from .logging import get_logger as get_logger

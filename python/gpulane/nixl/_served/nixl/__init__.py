"""`python -m gpulane.nixl` puts this package first on the path. It gives its place to gpulane.nixl."""

import importlib
import sys

for _name in ("._api", "._bindings", "._utils", ".logging", ""):
    sys.modules[f"nixl{_name}"] = importlib.import_module(f"gpulane.nixl{_name}")

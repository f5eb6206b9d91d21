"""Imports the connectors of vLLM, SGLang and Ray from their wheels, without the rest of those projects or their dependencies."""

import importlib
import importlib.machinery
import re
import sys
from pathlib import Path

import gpulane

# These modules are the wheels' own. Every other one of the three packages is a stub.
REAL = re.compile(
    r"""vllm\.(envs|logger|distributed\.nixl_utils|utils\.(math|network)_utils|v1\.kv_cache_(interface|layout)
        |distributed\.kv_transfer\.kv_connector\.(utils|v1\.(base|metrics|nixl\..*))
        |v1\.kv_offload\.tiering\.p2p\.data\..*|distributed\.ec_transfer\.ec_connector\.cpu\.(utils|data\..*))
    |sglang\.srt\.(environ|utils\.network|disaggregation\.(mode|utils|(base|common|nixl|transport)(\..*)?))
    |ray\.experimental\.rdt\.(nixl_.*|tensor_transport_manager)""",
    re.VERBOSE,
)


class Stub(type):
    """A class, so that it can be a base or an annotation. Each of its attributes is another."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, Stub(name, (), {"__init__": lambda *_, **__: None}))
        return getattr(cls, name)


class Settings:
    """A configuration in which whatever is not given is off."""

    def __init__(self, **given):
        vars(self).update(given)

    def __getattr__(self, name):
        return None


class Finder:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in ("vllm", "sglang", "ray", "prometheus_client") or REAL.fullmatch(name):
            return None
        found = importlib.machinery.PathFinder.find_spec(name, path)
        spec = importlib.machinery.ModuleSpec(name, self)
        spec.submodule_search_locations = list(found and found.submodule_search_locations or [])
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        stubs = Stub(module.__name__, (), {})

        def attribute(name):
            full = f"{module.__name__}.{name}"
            return importlib.import_module(full) if REAL.fullmatch(full) and not name.startswith("_") else getattr(stubs, name)

        module.__getattr__ = attribute


def stub(module, **attributes):
    """Gives a stub what a connector needs of it. It must come before the connector's import."""
    assert not REAL.fullmatch(module)
    vars(importlib.import_module(module)).update(attributes)


def returning(value):
    return lambda *_, **__: value


def install(package):
    """Makes `import nixl` give this package, as `python -m gpulane.nixl` does, and puts the stubs in place. It cannot be undone."""
    if package == "gpulane.nixl":
        sys.path.insert(0, str(Path(gpulane.__file__).with_name("nixl") / "_served"))
    assert importlib.import_module("nixl._api").nixl_agent.__module__.startswith(package)
    sys.meta_path.insert(0, Finder())

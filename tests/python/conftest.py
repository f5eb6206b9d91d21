import os

os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if "GPULANE_SIMULATED" in os.environ:
    os.environ["JAX_PLATFORMS"] = "cpu"

import pytest  # noqa: E402

import gpulane  # noqa: E402

from ranks import exit_before_nixl_can_crash  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main():
    exit_before_nixl_can_crash(status := (yield))
    return status


@pytest.fixture
def link():
    """An endpoint, and the worker that it leads to."""
    context = gpulane.Context()
    far = context.worker()
    return context.worker().connect(far.address), far


@pytest.fixture
def gpu():
    try:
        return gpulane.Context(0)
    except gpulane.Error as error:
        pytest.skip(f"there is no GPU: {error}")


@pytest.fixture
def simulated():
    if os.environ.get("GPULANE_SIMULATED") != "hgx-h100":
        pytest.skip("it needs the simulated hgx-h100")


@pytest.fixture
def torch_cuda():
    torch = pytest.importorskip("torch")
    if "GPULANE_SIMULATED" in os.environ or not torch.cuda.is_available():
        pytest.skip("PyTorch needs a real GPU")
    return torch

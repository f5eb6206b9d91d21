"""Running gpulane, UCX, NIXL, Mooncake, NVSHMEM, Gloo and the driver's floors, and reading their figures."""

import json
import os
import re
import shutil
import socket
import sys
import time
from pathlib import Path
from typing import Any

from .rows import MIB, Gloo, Row, Ucx
from .steps import Failed, Steps, scratch_file, text_of

# A result by unit: "us", "GB/s" and "M/s".
Figures = dict[str, float]
LOOPBACK: dict[str, str] = {"UCX_NET_DEVICES": "lo", "UCX_WARN_UNUSED_ENV_VARS": "n"}


def in_front(name: str, directory: Path) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, [str(directory), os.environ.get(name)]))}


def gpulane(steps: Steps, program: Path, rows: list[Row], flags: list[str], ucx: Path | None) -> list[dict[str, Any]]:
    """The JSON of rows that differ only in size."""
    own, variables = rows[0].flags.split(), dict(rows[0].variables)
    if not {"-n", "--time"} & set(own):
        own += ["--time", "250ms"]
    if rows[0].over_tcp:
        variables |= LOOPBACK | {"GPULANE_LANES": "ucx", "UCX_TLS": "tcp"}
        if ucx:
            variables |= {"GPULANE_UCX_PATH": str(ucx)} | in_front("LD_LIBRARY_PATH", ucx / "lib")
    sizes = ",".join(str(row.size) for row in rows)
    words = [str(program), "perf", "--local", "--format", "json", "-s", sizes, *own, *([] if "--ranks" in own else flags)]
    results = json.loads(steps.output(words, variables))
    return results if isinstance(results, list) else [results]


def workloads(steps: Steps, gpulane_program: Path, rows: list[Row]) -> list[dict[str, Any]]:
    """The figures of rows that differ only in their workload, in the form of `gpulane perf`'s."""
    names = dict.fromkeys(row.workload.partition(".")[0] for row in rows)
    words = [str(gpulane_program.with_name("gpulane-workloads")), *names]
    found = json.loads(steps.output(words, dict(rows[0].variables), 3 * steps.each))
    times = [found[row.workload.partition(".")[2]] for row in rows]
    return [{"latency_us": time, "bandwidth_gbps": row.size / time / 1e3, "messages_per_s": 1e6 / time} for row, time in zip(rows, times)]


def gpulane_figures(result: dict[str, Any]) -> Figures:
    return {"us": result["latency_us"], "GB/s": result["bandwidth_gbps"], "M/s": result["messages_per_s"] / 1e6}


def ucx_figures(line: str) -> Figures:
    """Reads ucx_perftest's last line: iterations, three times, two bandwidths in MiB/s and two rates."""
    numbers = re.findall(r"\d+(?:\.\d+)?", line)
    if len(numbers) != 8:
        raise Failed(f"ucx_perftest ended with {line!r}")
    return {"us": float(numbers[1]), "GB/s": float(numbers[5]) * MIB / 1e9, "M/s": float(numbers[7]) / 1e6}


def is_listening(port: int) -> bool:
    """Connecting would use up the server's one client."""
    sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)


def ucx(steps: Steps, prefix: Path | None, run: Ucx, cpus: list[int]) -> Figures:
    program = shutil.which("ucx_perftest", path=prefix and prefix / "bin")
    if not program:
        raise Failed("ucx_perftest was not found; give --ucx")
    variables = LOOPBACK | dict(run.variables) | (in_front("LD_LIBRARY_PATH", prefix / "lib") if prefix else {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client, server = ([program, "-p", str(port)] + (["-c", str(cpus[side])] if cpus else []) for side in (0, 1))
    client += ["127.0.0.1", "-f", "-w", "20", "-t", run.test, "-m", run.memory, "-s", str(run.size), "-n", str(run.iterations)]
    client += ["-O", str(run.window)] if run.window else []
    with scratch_file() as log, steps.started(server, variables, log, log) as process:
        deadline = steps.elapsed() + steps.each
        while not is_listening(port):
            if process.poll() is not None or steps.elapsed() > min(deadline, steps.budget):
                raise Failed(f"its server did not start. {text_of(log)[-500:]}")
            time.sleep(0.02)
        lines = steps.output(client, variables).splitlines()
    # UCX logs to standard output too.
    return ucx_figures(next((line for line in reversed(lines) if re.fullmatch(r"(Final:)?[\d. ]+", line)), "".join(lines[-1:])))


def nixl(steps: Steps, packages: Path | None) -> Figures:
    # Scatter-gather lists are its quickest setting for pieces.
    variables = LOOPBACK | {"NIXL_UCX_SGL_ENABLE": "1"} | (in_front("PYTHONPATH", packages) if packages else {})
    output = steps.output([sys.executable, str(Path(__file__).with_name("nixl_pieces.py"))], variables)
    return {"us": find(r"median (\S+) us", output)}


def mooncake(steps: Steps, packages: Path | None) -> Figures:
    variables = in_front("PYTHONPATH", packages) | in_front("LD_LIBRARY_PATH", packages / "lib") if packages else {}
    output = steps.output([sys.executable, str(Path(__file__).with_name("mooncake_pieces.py"))], variables)
    return {"us": find(r"median (\S+) us", output)}


def nvshmem(steps: Steps, prefix: Path | None, scratch: Path) -> dict[str, Figures]:
    """Builds and runs nvshmem_latency.cu. Two processes on one GPU must be clients of MPS."""
    if not prefix:
        where = "import nvidia.nvshmem as package; print(*package.__path__)"
        prefix = Path(steps.output([sys.executable, "-c", where], {}).strip())
    source, program = Path(__file__).with_name("nvshmem_latency.cu"), str(scratch / "nvshmem_latency")
    libraries = [f"-L{prefix / 'lib'}", "-l:libnvshmem_host.so.3", "-lnvshmem_device"]
    steps.output(["nvcc", "-O2", "-arch=native", "-rdc=true", f"-I{prefix / 'include'}", str(source), *libraries, "-o", program], {}, 4 * steps.each)
    variables = in_front("LD_LIBRARY_PATH", prefix / "lib")
    variables |= {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo", "NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_DISABLE_NCCL": "1"}
    lines = re.findall(r"^(\w+) ([\d.]+)$", steps.output([program], variables), re.MULTILINE)
    return {f"NVSHMEM {case}": {"us": float(time)} for case, time in lines}


def gloo(steps: Steps, runs: list[Gloo]) -> dict[Gloo, Figures]:
    """The figures of runs that differ only in size."""
    words = [sys.executable, str(Path(__file__).with_name("gloo_all_reduce.py")), str(runs[0].ranks), *(str(run.size) for run in runs)]
    output = steps.output(words, {"GLOO_SOCKET_IFNAME": "lo"}, 3 * steps.each)
    return {run: {"us": find(rf"(?m)^{run.size} (\S+)$", output)} for run in runs}


def floors(steps: Steps, gpulane_program: Path) -> dict[str, float]:
    return json.loads(steps.output([str(gpulane_program.with_name("gpulane-floors"))], {}))


def find(pattern: str, text: str) -> float:
    if found := re.search(pattern, text):
        return float(found[1])
    raise Failed(f"no {pattern!r} in {text[-300:]!r}")

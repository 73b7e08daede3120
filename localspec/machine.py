"""Facts about this machine: the cores that we may use, and what identifies its CPU."""

import ctypes
import math
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_MAC = sys.platform == "darwin"
_RESERVE, _STACK, _LIMIT_SHARE = 256 << 20, 8 << 20, 0.85  # for graphs, slabs and arenas; for each thread


def physical_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota. On a Mac, the fast ones."""
    cores = (
        int.from_bytes(_sysctl("hw.perflevel0.physicalcpu"), "little")
        or psutil.cpu_count(logical=False)
        or os.cpu_count()
        or 1
    )
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cores = min(cores, len(allowed))
        with suppress(OSError):
            siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
            cores = len({Path(siblings.format(cpu)).read_text() for cpu in allowed})
    return min([cores, *filter(None, map(cpu_quota, _cgroups("cpu")))])


def _sysctl(name: str) -> bytes:
    """Empty unless this is a Mac that knows the name."""
    if not _MAC:
        return b""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def logical_cores() -> int:
    """The same with hyperthreads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *filter(None, map(cpu_quota, _cgroups("cpu")))])


def cpu_quota(cgroup: Path) -> int | None:
    """The cores' worth of time that a cgroup (version 2 or 1) allows, or None without a limit."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                return max(1, math.floor(quota / period))
    return None


def memory_bytes() -> int:
    """The machine's memory, within its container's limit."""
    total = int(psutil.virtual_memory().total)
    return min([total, *filter(None, map(memory_limit, _cgroups("memory")))])


def free_bytes() -> int:
    """What this process can still take without swapping, within the limits of its container."""
    rooms = (room for cgroup in _cgroups("memory") if (room := memory_room(cgroup)) is not None)
    memory = psutil.virtual_memory()
    # macOS itself counts active pages too, since it compresses them. An eighth stays for what is in use.
    compressible = max(memory.active - memory.total // 8, 0) if _MAC else 0
    return min([int(memory.available + compressible), *rooms])


def room_under_ulimit(mapped_bytes: int) -> int | None:
    """What a model may take within the process's own limits, which Linux alone enforces; None without any.

    They count memory that is only reserved, and llama.cpp aborts on some failures to reserve it.
    """
    if sys.platform != "linux":
        return None
    process, reserve = psutil.Process(), _RESERVE + _STACK * logical_cores()
    used = process.memory_info()
    taken = {psutil.RLIMIT_DATA: used.data + reserve, psutil.RLIMIT_AS: used.vms + mapped_bytes + 2 * reserve}
    limits = {kind: process.rlimit(kind)[0] for kind in taken}
    rooms = [max(limits[kind] - taken[kind], 0) for kind in taken if limits[kind] != psutil.RLIM_INFINITY]
    return int(_LIMIT_SHARE * min(rooms)) if rooms else None


def _cgroups(
    kind: str, root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> list[Path]:
    """The folders whose limits of this kind bind us: our own cgroup's and those above it."""
    folders = [root, root / kind]  # which is our own, in most containers
    with suppress(OSError, ValueError):
        for _, controllers, name in (line.split(":", 2) for line in own.read_text().splitlines()):
            if not controllers or kind in controllers.split(","):
                top, below = root / kind if controllers else root, Path(name.lstrip("/"))
                folders += [top / folder for folder in (below, *below.parents)]
    return folders


def memory_room(cgroup: Path) -> int | None:
    """What is left of a cgroup's limit. Cached files count as room, since the system drops them first."""
    for usage, prefix in (("memory.current", ""), ("memory.usage_in_bytes", "total_")):
        with suppress(OSError, ValueError):
            used, words = int((cgroup / usage).read_text()), (cgroup / "memory.stat").read_text().split()
            stat = dict(zip(words[::2], words[1::2], strict=True))
            cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            if limit := memory_limit(cgroup):
                return max(0, limit - max(0, used - cached))
    return memory_limit(cgroup)


def memory_limit(cgroup: Path) -> int | None:
    """The bytes that a cgroup (version 2 or 1) allows, or None without a limit."""
    limits = []
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):  # past the second, it is throttled
        with suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limits, default=None)


@cache
def cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        facts: dict[str, str] = {}
        for key, _, value in (line.partition(":") for line in lines):
            facts.setdefault(key.strip(), value.strip())
        if "model name" in facts:
            return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
        if "CPU part" in facts:
            return f"ARM (implementer {facts.get('CPU implementer')}, part {facts['CPU part']})"
    brand = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    return brand or os.environ.get("PROCESSOR_IDENTIFIER") or platform.machine()

"""What a machine is, and the facts that `requires` can ask about it."""

import contextlib
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil

GIB = 1 << 30

_T = TypeVar("_T")
# The reference, its limits and their temporaries, all in float64.
_BYTES_PER_ELEMENT = 64
# One that the reference does not read, as in a spare page: four copies each of an 8-bit key and its value.
_BYTES_PER_COPIED_ELEMENT = 8

# Each CPU fact, by the name that Linux gives its flag.
_CPU_FLAGS = {
    **{flag: flag for flag in ("avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx_vnni")},
    **{flag: flag for flag in ("avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_int8")},
    **{flag: flag for flag in ("sve", "sve2", "i8mm", "bf16")},
    "asimd": "neon",
    "asimddp": "dotprod",
}
_NAMES = {"sm", "gfx", "cuda", "nvidia", "rocm", "amd", "gpu", "gpus", "gpu_memory", "memory", "cores"}
_NAMES |= {"x86_64", "arm64", "aarch64", "arm", "avx512", *_CPU_FLAGS.values()}
_ARCHITECTURE = re.compile(r"gfx\d[0-9a-f]{2,3}|sm\d{2,3}")


@dataclass(frozen=True)
class Gpu:
    """One device. `architecture` is `sm90` on NVIDIA and `gfx942` on AMD."""

    name: str
    architecture: str
    memory: int


@dataclass(frozen=True)
class Machine:
    """A host and its devices. The first device is the one that cases run on."""

    architecture: str
    cpu: str
    flags: frozenset[str]
    cores: int
    memory: int
    gpus: tuple[Gpu, ...] = field(default=())

    def facts(self) -> dict[str, Any]:
        """The facts that hold. One that is left out compares false."""
        facts: dict[str, Any] = {"cores": self.cores, "memory": self.memory, "gpus": len(self.gpus)}
        families = ("arm64", "aarch64", "arm") if self.architecture in ("arm64", "aarch64") else (self.architecture,)
        facts |= dict.fromkeys(families, True)
        facts |= {name: True for flag, name in _CPU_FLAGS.items() if flag in self.flags}
        if "avx512f" in facts:
            facts["avx512"] = True
        if self.gpus:
            gpu = self.gpus[0]
            facts |= {"gpu": True, "gpu_memory": gpu.memory, gpu.architecture: True}
            if gpu.architecture.startswith("sm"):
                facts |= {"cuda": True, "nvidia": True, "sm": int(gpu.architecture[2:])}
            else:
                facts |= {"rocm": True, "amd": True, "gfx": gpu.architecture}
        return facts


def is_hardware_fact(name: str) -> bool:
    return name in _NAMES or bool(_ARCHITECTURE.fullmatch(name))


def hardware_fact_names() -> list[str]:
    return sorted({*_NAMES, "gfx942", "gfx950"})


def gpu_from_torch(properties: Mapping[str, Any]) -> Gpu:
    """A device from what torch reports. On ROCm torch gives a capability too, which is no `sm`."""
    if properties.get("hip"):
        architecture = properties["gcnArchName"].partition(":")[0]
    else:
        architecture = f"sm{properties['major']}{properties['minor']}"
    return Gpu(properties["name"], architecture, properties["total_memory"])


def gpu_driver() -> str | None:
    """`nvidia` or `amd` if such a driver is loaded and its devices are not hidden. Starts no CUDA."""
    if any(os.environ.get(f"{name}_VISIBLE_DEVICES") in ("", "-1") for name in ("CUDA", "HIP")):
        return None
    drivers = {"/dev/nvidiactl": "nvidia", "/dev/dxg": "nvidia", "/dev/kfd": "amd"}
    return next((vendor for node, vendor in drivers.items() if os.path.exists(node)), None)


def rotated(devices: Sequence[_T], rank: int) -> list[_T]:
    """The devices as the process of that rank sees them: its own comes first."""
    first = rank % len(devices) if devices else 0
    return [*devices[first:], *devices[:first]]


def own_gpu_first(environ: Mapping[str, str], count: int, rank: int) -> dict[str, str]:
    """The variable that gives each rank its own device. The others stay visible, for cases that need several."""
    name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    devices = environ[name].split(",") if name in environ else [str(index) for index in range(count)]
    devices = devices[:count] if count else devices
    return {name: ",".join(rotated(devices, rank))} if len(devices) > 1 else {}


def usable_memory() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    sizes = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)


def lacking_memory(elements: int, memory: int, copied: int = 0) -> str | None:
    """Why so much memory cannot judge this many elements beside those that are only `copied`, or None if it can."""
    needed = elements * _BYTES_PER_ELEMENT + copied * _BYTES_PER_COPIED_ELEMENT
    if needed <= memory:
        return None
    return f"needs about {needed / GIB:.0f} GiB of memory; here there are {memory / GIB:.0f}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def this_host(gpus: tuple[Gpu, ...] = ()) -> Machine:
    """This machine, with the devices that a worker found."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    return host_from_cpuinfo(text, platform.machine().lower(), usable_cores(), usable_memory(), gpus)


def host_from_cpuinfo(text: str, architecture: str, cores: int, memory: int, gpus: tuple[Gpu, ...] = ()) -> Machine:
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    if architecture in ("arm64", "aarch64"):
        flags.add("asimd")
    return Machine(architecture, fields.get("model name", architecture), frozenset(flags), cores, memory, gpus)

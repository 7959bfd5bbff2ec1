"""For mutants.py: a build of our kernels, the same with one unit compiled again, and how the two differ."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from conformance.executors.launches import short_name

ROOT = Path(__file__).resolve().parents[1]
TARGETS = {"cpu": "kernels_cpu_avx2", "cuda": "kernels_cuda"}


def output(*command: object, **options: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, **options).stdout


def architecture() -> str:
    return output("nvidia-smi", "-i", 0, "--query-gpu=compute_cap", "--format=csv,noheader").strip().replace(".", "")


def host_code(unit: Path) -> list[str]:
    """An object's instructions and constants. Names are left out, as nvcc puts a digest of the source into them."""
    code = output("objdump", "--disassemble", "--no-addresses", unit)
    constants = (f"--section=.rodata{end}" for end in ("", ".cst4", ".cst8", ".cst16"))
    data = subprocess.run(["objdump", "--full-contents", *constants, unit], capture_output=True, text=True).stdout
    return [line.partition("<")[0] for line in (code + data).splitlines() if line.startswith(("\t", " "))]


def device_code(unit: Path) -> dict[str, str]:
    """Each kernel's machine code and resources, by the name that results give it."""
    listing = output("c++filt", input=output("cuobjdump", "--dump-sass", "--dump-resource-usage", unit))
    usage = dict(re.findall(r"^ Function (.*):\n(.*)", listing, re.MULTILINE))
    _, *parts = re.split(r"\t\tFunction : (.*)\n", listing)
    return {
        short_name(name): usage[name] + "".join(re.findall(r"/\* 0x\w+ \*/", code))
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }


@dataclass(frozen=True)
class Build:
    """The kernels as they are, and the commands that made them."""

    folder: Path
    target: str

    def make(self, kind: str) -> None:
        flags = [f"-DCONFORMANCE_{name.upper()}={'ON' if name == kind else 'OFF'}" for name in TARGETS]
        flags += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        if kind == "cuda":
            flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={architecture()}")
        output("cmake", "-S", ROOT, "-B", self.folder, "-GNinja", *flags)
        output("cmake", "--build", self.folder, "--target", self.target)

    def commands(self) -> dict[Path, tuple[str, str]]:
        """For each unit, its command and its object."""
        entries = json.loads((self.folder / "compile_commands.json").read_text())
        found = ((Path(each["file"]), each["command"], re.search(r"-o (\S+)", each["command"])[1]) for each in entries)
        return {
            file.relative_to(ROOT): (command, to)
            for file, command, to in found
            if re.search(rf"/{self.target}.dir/.*\.o$", to)
        }

    @cached_property
    def symbols(self) -> dict[Path, str]:
        return {each: output("nm", "-C", to, cwd=self.folder) for each, (_, to) in self.commands().items()}

    def entry_points(self, unit: Path) -> str:
        """The names that the unit defines, and those of the units that call it."""
        listed, users, defined = self.symbols, [unit], set[str]()
        for used in users:
            defined |= set(re.findall(r" T (.*)", listed[used]))
            users += [
                each for each in listed if each not in users and defined & set(re.findall(r" U (.*)", listed[each]))
            ]
        return "\n".join(defined)

    def relink(self, unit: Path, tree: Path) -> None:
        """The library in `tree`, with that one unit from its sources."""
        (command, to), link = (
            self.commands()[unit],
            output("ninja", "-t", "commands", "-s", f"lib/{self.target}.so", cwd=self.folder),
        )
        both = f"{command.replace(f'{ROOT}/csrc', f'{tree}/csrc')} && {link}".replace(to, f"{tree}/unit.o")
        output("sh", "-c", both.replace(f"-o lib/{self.target}", f"-o {tree}/{self.target}"), cwd=self.folder)

    def changed_kernels(self, unit: Path, tree: Path) -> set[str] | None:
        """Those that `relink` has changed. None if it has changed code for the host, which any call may reach."""
        before, after = self.folder / self.commands()[unit][1], tree / "unit.o"
        if host_code(before) != host_code(after):
            return None
        return {name for name, _ in device_code(before).items() ^ device_code(after).items()}

"""Fuzz one parser with atheris, under 2 GiB: `python tests/fuzz/run.py TARGET SECONDS [libFuzzer's flags]`."""

import resource
import sys
from functools import partial
from pathlib import Path

import atheris

# atheris cannot instrument what an editable install's finder loads.
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
sys.path.append(str(Path(__file__).parents[2]))
with atheris.instrument_imports(include=["conformance"]):
    from targets import FOLDER, SEEDS, TARGETS, attempt

name, seconds, *flags = sys.argv[1:]
corpus = Path(FOLDER.name, "corpus")
corpus.mkdir()
for number, seed in enumerate(SEEDS[TARGETS[name]]):
    (corpus / str(number)).write_bytes(seed)
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=512", "-len_control=20"]
atheris.Setup([sys.argv[0], str(corpus), *limits, *flags], partial(attempt, TARGETS[name]))
atheris.Fuzz()

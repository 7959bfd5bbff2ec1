"""Each parser as a function of bytes, which must give a result or an `InputError`.

Random bytes seldom make a valid document, so for structured files they choose edits of a valid one.
"""

import copy
import functools
import json
import tarfile
import tempfile
from pathlib import Path

from conformance.cases.ids import parse_id
from conformance.cases.suites import read_suite
from conformance.certify.assessment import assess
from conformance.certify.bundle import Bundle, read_bundle
from conformance.certify.certificate import write_certificate
from conformance.certify.edition import Edition
from conformance.errors import InputError
from conformance.files.known_failures.draft import draft_entries, dump_entries
from conformance.files.results import dump_results, objections, parse_results
from conformance.gating import requires, where
from conformance.models.tiny.written import WRITERS
from conformance.plugin.earlier import other_options
from conformance.references.checkpoint.flaws import header_flaws, value_flaws
from conformance.references.checkpoint.reader import open_checkpoint
from conformance.reports.changes import compare, to_markdown
from conformance.reports.coverage import Coverage
from conformance.reports.matrix import page, tables
from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.merging import merge_results
from conformance.reports.terminal import summary

ODD = [None, True, 0, -1, 1, 3, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), "", "x", "re:(", "\ud800", "1e9"]
ODD += [[], [0], [-1, -1], [[]], [None], ["x"], [2**40, 2**40], {}, {"x": None}, {"x": {"x": []}}]
CHECKPOINTS = ["llama-fp8-k-v-scales", "llama-fp8-block", "moe-awq", "llama-compressed-int4", "llama-compressed-fp8"]
FOLDER = tempfile.TemporaryDirectory(prefix="fuzz-")


def text(data):
    return data.decode(errors="surrogateescape")


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def edited(document, data):
    """Each four bytes delete a value, or replace it with an odd one or with another of the document."""
    document = copy.deepcopy(document)
    found = list(places(document))
    for start in range(0, min(len(data), 32) - 3, 4):
        node, key = found[int.from_bytes(data[start : start + 2]) % len(found)]
        how, other = data[start + 2 : start + 4]
        if isinstance(node, dict) and how % 8 == 0:
            node.pop(key, None)
        elif how % 8 == 1:
            source, name = found[(how << 8 | other) % len(found)]
            node[key] = copy.deepcopy(source.get(name) if isinstance(source, dict) else source[name])
        else:
            node[key] = copy.deepcopy(ODD[other % len(ODD)])
    return document


def patched(content, data, within):
    """Each four bytes overwrite one of the first `within`, or cut the file there."""
    content = bytearray(content)
    for start in range(0, min(len(data), 32) - 3, 4):
        place = int.from_bytes(data[start : start + 3]) % min(within, len(content) or 1)
        content[place : None if data[start] == 255 else place + 1] = data[start + 3 : start + 4]
    return bytes(content)


@functools.cache
def stored(name):
    with tarfile.open(Path(__file__).parents[1] / "released/data/stored.tar.xz") as archive:
        return archive.extractfile(name).read()


@functools.cache
def checkpoint(name):
    """Its folder, and the files as they were written."""
    folder = Path(FOLDER.name, name)
    folder.mkdir()
    WRITERS[name](folder)
    return folder, {file: file.read_bytes() for file in sorted(folder.iterdir())}


def fuzz_requires(data):
    requires.parse(text(data)).unmet({"sm": 90, "gfx": "942", "memory": 1 << 30, "acme.gen": "x", "gpu": True}, None)


def fuzz_where(data):
    dimensions = {"m": 3, "n": 0, "k": 1 << 20, "group_size": None}
    where.check(text(data), dimensions)
    where.holds(where.part_on(text(data), "k"), dimensions)
    where.holds(text(data), dimensions)
    where.constants(text(data), dimensions)


def fuzz_case_id(data):
    case = parse_id(text(data))
    assert case.id == text(data)
    case.op.elements(case.judged)


def fuzz_suite(data):
    (path := Path(FOLDER.name, "suite.yaml")).write_bytes(data)
    read_suite(path)


def fuzz_results(data):
    whole = stored("shard-1.json")
    content = (
        json.dumps(edited(json.loads(whole), data)).encode() if len(data) % 4 == 0 else patched(whole, data, 1 << 20)
    )
    first, run = parse_results(whole, "first"), parse_results(content, "run")
    to_markdown(compare([first], [run]))
    merged = merge_results({"run": run, "first": first}).results
    list(objections(merged.cases, merged.environment["asked_backends"], merged.environment["require"]))
    summary(merged.cases, merged.backends, Coverage(merged.cases))
    dump_results(merged)
    dump_entries(draft_entries(run.cases))
    list(other_options(run, first.environment))
    if (matrix := build_matrix([Source([run])], [], (), "Title")).ops:
        for write in (page.to_html, tables.to_markdown, tables.to_csv, tables.to_json):
            write(matrix).encode()


@functools.cache
def small_bundle():
    """The released one, cut down to the cases that its backend claims."""
    (path := Path(FOLDER.name, "whole.zip")).write_bytes(stored("edition-2.zip"))
    files = read_bundle(path).files
    documents = {name: json.loads(content) for name, content in files.items() if name.endswith(".json")}
    kept = [case["id"] for case in documents["fresh-1.json"]["cases"]][:4]
    for document in documents.values():
        document["cases"] = [case for case in document["cases"] if case["id"] in kept]
    return Edition.model_validate(documents.pop("edition.json")), documents


def fuzz_bundle(data):
    """An edition is sealed, so only the runs and the zip file can be forged."""
    if len(data) % 4:
        (path := Path(FOLDER.name, "bundle.zip")).write_bytes(patched(stored("edition-2.zip")[::-1], data, 700)[::-1])
        read_bundle(path)
        return
    edition, documents = small_bundle()
    runs = edited(documents, data)
    for run in runs.values() if data[:1] < b"\x80" and isinstance(runs.get("results.json"), dict) else ():
        if isinstance(run, dict):
            run["backends"] = runs["results.json"].get("backends")
    files = {name: json.dumps(run).encode() for name, run in runs.items()} | {
        "edition.json": b"",
        "certificate.md": b"",
    }
    write_certificate(assess(edition, Bundle(files).runs()), "").encode()


def fuzz_checkpoint(data):
    which, data = (data or b"\0")[0], data[1:]
    folder, files = checkpoint("llama-gguf" if which % 4 == 0 else CHECKPOINTS[which // 4 % len(CHECKPOINTS)])
    ending = [".gguf", "config.json", ".safetensors", "index.json"][which % 4]
    file = next((each for each in files if each.name.endswith(ending)), folder / "config.json")
    content = files[file]
    if file.suffix == ".gguf":
        changed = patched(content, data, 1 << 14)
    elif file.suffix == ".json":
        changed = json.dumps(edited(json.loads(content), data)).encode()
    else:
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(edited(json.loads(content[8:end]), data)).encode()
        changed = len(header).to_bytes(8, "little") + header + content[end:]
    try:
        file.write_bytes(changed)
        opened = open_checkpoint(folder)
        assert opened.dtype and all([*header_flaws(opened), *value_flaws(opened)])
    finally:
        file.write_bytes(content)


SEEDS = {
    fuzz_requires: [b'(sm>=89 or gfx942) and not has("a:b") and torch>=2.1 and memory > 8 GiB and acme.gen == 3'],
    fuzz_where: [b"k % 128 == 0 and (m > -1 or not n in (1, 2)) and 2 ** m <= k // 3 / group_size & 7"],
    fuzz_case_id: [
        b"fp8_quant-e4m3fn-token-float16-m8-k256-boundaries",
        b"mla_prefill-bfloat16-to_bfloat16-h2-s2x5+7-normal",
        b"awq_moe-g128-float16-m4-n128-k256-e8-top2-sampled-normal",
    ],
    fuzz_suite: [
        b"suite: s\ndefine: &a {m: [1, 2]}\ncases:\n  - {op: gguf_matmul, inputs: [normal], atol: 1e-3,\n"
        b"     requires: sm90, grid: {<<: *a, qtype: Q4_0, k: 256}}\n  - {op: fp8_quant, fit: all, profile: full}\n"
    ],
    fuzz_results: [bytes(8)],
    fuzz_bundle: [bytes(8)],
    fuzz_checkpoint: [bytes([which]) + bytes(8) for which in range(20)],
}
TARGETS = {target.__name__.removeprefix("fuzz_"): target for target in SEEDS}


def attempt(target, data):
    try:
        target(data)
    except InputError as error:
        assert str(error).strip()

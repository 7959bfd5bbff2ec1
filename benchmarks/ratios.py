"""The GPU table of docs/performance.md, from the results of `conformance bench`.

python benchmarks/ratios.py results/h200-bench.json.gz
"""

import gzip
import itertools
import operator
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from conformance.bench.rows import BenchResults, Row

OURS = "native-cuda"
FEW_TOKENS = {"scaled_mm": 64, "gguf_matmul": 32}


def group_of(row: Row) -> str:
    p, traits = row.params, []
    if row.op == "scaled_mm":
        traits.append("FP8 in blocks" if p["granularity"] == "block" else "INT8" if p["format"] == "int8" else "FP8")
    if few := FEW_TOKENS.get(row.op):
        traits.append(f"up to {few} tokens" if p["m"] <= few else "128 to 2048" if p["m"] <= 2048 else "4096")
    if row.op == "gguf_matvec":
        traits.append("IQ4" if "IQ4" in p["qtype"] else "IQ1 to IQ3" if "IQ" in p["qtype"] else "Q4_0 to Q8_0")
    if row.op == "mla_prefill":
        traits.append("bfloat16" if p["dtype"] == "bfloat16" else "FP8")
    return ", ".join([f"`{row.op}`", *traits])


def is_peer(row: Row, ours: Row) -> bool:
    """With many tokens, an accumulator that is never promoted saves time, and is another product."""
    is_same = row.numerics.get("promote_every") == ours.numerics.get("promote_every")
    return row.backend != OURS and (row.op != "scaled_mm" or row.params["m"] <= FEW_TOKENS[row.op] or is_same)


def main(path: Path) -> None:
    results = BenchResults.model_validate_json(gzip.decompress(path.read_bytes()))
    ratios, shares = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for _, of_case in itertools.groupby(results.rows, lambda row: row.id):
        rows = sorted(of_case, key=operator.attrgetter("median_seconds"))
        ours = next(row for row in rows if row.backend == OURS)
        shares[group_of(ours)].append(max(ours.bandwidth_share, ours.flop_share or 0))
        ratios[group_of(ours)] += [row.median_seconds / ours.median_seconds for row in rows if is_peer(row, ours)][:1]
    print("| Work | Shapes | Worst ratio | Geometric mean | Of the nearer ceiling |\n|---|---|---|---|---|")
    for group, own in ratios.items():
        figures = f"{min(own):.2f} | {statistics.geometric_mean(own):.2f}" if own else "no peer |"
        print(f"| {group} | {len(shares[group])} | {figures} | {min(shares[group]):.0%} to {max(shares[group]):.0%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""How the HTML matrix does with 100,000 made-up cases, or how a given page does. Needs playwright and chromium.

python benchmarks/matrix_page.py [PAGE]
"""

import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from conformance.cases.shipped import load_cases
from conformance.files.results import CaseResult, Results
from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.matrix.page import to_html

CASES, BACKENDS = 100_000, 12
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
STEPS = {
    "load": "null",
    "open the largest cell": """new Promise((opened) => {
        new MutationObserver(opened).observe(document.getElementById('details'), {attributeFilter: ['open']});
        document.querySelector('[data-op=gguf_matmul] .cell').click();
    }).then(() => null)""",
    "close it": "document.getElementById('details').close()",
    "filter": "document.querySelector('.chip').click()",
}


def made_up_results() -> Results:
    """The shipped cases over and over, with one in fifty failing."""
    shipped = itertools.cycle(load_cases())
    cases = []
    for index in range(CASES):
        if index % BACKENDS == 0:
            case, case_id = next(shipped), index
        result = CaseResult(
            id=f"{case.id}-{case_id}",
            backend=f"backend{index % BACKENDS}",
            op=case.op_name,
            variant=str(case.values.get(case.op.variant) or ""),
            status="passed" if index % 50 else "failed",
            share=index % 97 / 100,
        )
        if result.status == "failed":
            result.message, result.replay = f"{index} elements are wrong", f"conformance replay {result.id}"
            result.error_map = {"output": "y", "shape": [16, 32], "cell": [1, 1], "cells": [f"{index:032}"] * 16}
        cases.append(result)
    return Results(complete=True, cases=cases)


def made_up_page() -> bytes:
    results, started = made_up_results(), time.process_time()
    html = to_html(build_matrix([Source([results])])).encode()
    print(f"write: {time.process_time() - started:.2f} s of CPU")
    return html


def main() -> None:
    html = Path(sys.argv[1]).read_bytes() if sys.argv[1:] else made_up_page()
    print(f"size: {len(html) / 1e6:.1f} MB")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        path = Path(folder) / "matrix.html"
        path.write_bytes(html)
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(path.as_uri())
        before = 0.0
        for name, script in STEPS.items():
            page.evaluate(script)
            page.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")
            metrics = session.send("Performance.getMetrics")["metrics"]
            used = next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
            print(f"{name}: {used - before:.2f} s of the page's main thread")
            before = used


if __name__ == "__main__":
    main()

"""The torch reference, held to the judge."""

SUITE = """
suite: references
cases:
  - op: fp8_quant
    inputs: [normal, zeros]
    grid: {format: [e4m3fn, e5m2fnuz], m: 5, k: 40}
    each:
      - {granularity: [tensor, token], static: [false, true], pad_rows_to: 7}
      - {granularity: [group, block], group_size: 32, scale_ub: 1.5}
  - op: [mx_quant, mx_qdq]
    inputs: scale_edges
    grid: {format: [mxfp4, mxfp6_e3m2, mxfp8_e4m3], scale_rule: [floor, even, ceil, rceil], dtype: float32, m: 29}
  - op: mx_dequant
    inputs: every_code
    grid: {format: [mxfp4, mxfp6_e2m3, mxfp8_e5m2], m: 64, k: 256}
  - op: [gguf_dequant, gguf_matvec, gguf_matmul]
    grid: {qtype: Q4_K, n: 4, k: 256}
  - op: awq_moe
    grid: {expert_map: [false, true]}
  - op: mla_prefill
    grid: {heads: 2, lengths: [[5, 0, 9]], key_lengths: [[7, 2, 9]], descale: true, return_lse: true}
"""


def test_the_torch_reference_passes_as_a_backend(project):
    project.write("references.yaml", SUITE)
    finished = project.run("references.yaml", "--backend", "reference=torch")
    cases = finished.cases("the torch reference")
    assert {case["status"] for case in cases} == {"passed"}, finished.output
    assert len({case["op"] for case in cases}) == 9

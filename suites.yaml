# The index of the shipped suites. The edition goes up with each release that changes their cases.
edition: 1

suites:
  fp8_quant: [suites/fp8_quant.yaml, suites/fp8_ops.yaml]
  quark_schemes: [suites/quark_schemes.yaml, suites/quark_ops.yaml]
  gguf_types: [suites/gguf_types.yaml]
  awq_moe: [suites/awq_moe.yaml, suites/awq_ops.yaml]
  mla_prefill: [suites/mla_prefill.yaml, suites/mla_ops.yaml]

profiles:
  quick: The smallest set that catches every planted fault. It needs no network.
  standard: Also the upstream shapes and real weights. Certificates are issued on it.
  full: Also exhaustive float32 sweeps, huge tensors and the upstream models.

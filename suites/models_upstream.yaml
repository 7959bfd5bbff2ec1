suite: models
description: The Hub models of vLLM's tests, with the values that those tests expect. We have run none of them.

define:
  calibrated: &calibrated
    "*.self_attn": {k_scale: {above: 0, below: 1}, v_scale: {above: 0, below: 1}}
  wikitext: &wikitext
    task: wikitext
    metric: word_perplexity
    model_args: {add_bos_token: true, batch_size: 64}
    tolerance: 0.1
    expected_only: true

cases:
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=22GiB and memory>=64GiB and transformers>=5.0
      and hub("neuralmagic/Meta-Llama-3-8B-Instruct-FP8-KV")
    grid: {path: neuralmagic/Meta-Llama-3-8B-Instruct-FP8-KV, kv_cache_dtype: [auto, fp8]}
    each:
      - route: [null, weight_only]
  - op: load_checkpoint
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=22GiB and memory>=64GiB and transformers>=5.0
      and hub("neuralmagic/Meta-Llama-3-8B-Instruct-FP8-KV")
    grid: {path: neuralmagic/Meta-Llama-3-8B-Instruct-FP8-KV, kv_cache_dtype: fp8, expect: *calibrated}
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=14GiB and memory>=32GiB and transformers>=5.0
      and hub("nm-testing/Phi-3-mini-128k-instruct-FP8")
    grid: {path: nm-testing/Phi-3-mini-128k-instruct-FP8}
    each:
      - route: [null, weight_only]
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=7GiB and memory>=8GiB and transformers>=5.0
      and hub("nm-testing/Qwen2-0.5B-Instruct-FP8-SkipQKV")
    grid: {path: nm-testing/Qwen2-0.5B-Instruct-FP8-SkipQKV}
    each:
      - route: [null, weight_only]
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=7GiB and memory>=16GiB and transformers>=5.0
      and hub("nm-testing/Qwen2-1.5B-Instruct-FP8-K-V")
    grid: {path: nm-testing/Qwen2-1.5B-Instruct-FP8-K-V, kv_cache_dtype: [auto, fp8]}
    each:
      - route: [null, weight_only]
  - op: load_checkpoint
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=7GiB and memory>=16GiB and transformers>=5.0
      and hub("nm-testing/Qwen2-1.5B-Instruct-FP8-K-V")
    grid: {path: nm-testing/Qwen2-1.5B-Instruct-FP8-K-V, kv_cache_dtype: fp8, expect: *calibrated}
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=22GiB and memory>=64GiB and transformers>=5.0
      and hub("amd/Llama-3.1-8B-Instruct-FP8-KV-Quark-test")
    grid: {path: amd/Llama-3.1-8B-Instruct-FP8-KV-Quark-test, kv_cache_dtype: [auto, fp8]}
  - op: load_checkpoint
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=22GiB and memory>=64GiB and transformers>=5.0
      and hub("amd/Llama-3.1-8B-Instruct-FP8-KV-Quark-test")
    grid: {path: amd/Llama-3.1-8B-Instruct-FP8-KV-Quark-test, kv_cache_dtype: fp8, expect: *calibrated}
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=7GiB and memory>=16GiB and transformers>=5.0
      and hub("amd/Qwen2.5-1.5B-Instruct-ptpc-Quark-ts")
    grid: {path: amd/Qwen2.5-1.5B-Instruct-ptpc-Quark-ts}
  - op: [load_checkpoint, generate]
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=22GiB and memory>=64GiB and transformers>=5.0
      and hub("amd/Llama-3.1-8B-Instruct-w-int8-a-int8-sym-test")
    grid: {path: amd/Llama-3.1-8B-Instruct-w-int8-a-int8-sym-test}
  - op: [load_checkpoint, generate]
    profile: full
    requires: gpus>=1 and gpu_memory>=3GiB and memory>=4GiB and transformers>=5.0 and hub("facebook/opt-125m")
    grid: {path: facebook/opt-125m, quantization: fp8, kv_cache_dtype: [auto, fp8], route: [null, weight_only]}
  - op: load_checkpoint
    profile: full
    requires: >-
      gpus>=1 and hub("amd-quark/llama-tiny-fp8-quark-quant-method")
      and hub("amd-quark/llama-tiny-fp8-quant-method")
    grid: {path: amd-quark/llama-tiny-fp8-quark-quant-method, same_as: amd-quark/llama-tiny-fp8-quant-method}

  - op: lm_eval
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=75GiB and lm_eval>=0.4.13
      and hub("fxmarty/qwen1.5_moe_a2.7b_chat_w_fp4_a_fp6_e2m3")
    grid: {<<: *wikitext, path: fxmarty/qwen1.5_moe_a2.7b_chat_w_fp4_a_fp6_e2m3, expected: 11.3}
  - op: lm_eval
    profile: full
    requires: >-
      gpus>=2 and gpu_memory>=38GiB and lm_eval>=0.4.13
      and hub("fxmarty/qwen1.5_moe_a2.7b_chat_w_fp4_a_fp6_e2m3")
    grid: {<<: *wikitext, path: fxmarty/qwen1.5_moe_a2.7b_chat_w_fp4_a_fp6_e2m3, expected: 11.3}
    each:
      - {model: vllm, tensor_parallel_size: 2}
  - op: lm_eval
    profile: full
    requires: >-
      gpus>=1 and gpu_memory>=75GiB and lm_eval>=0.4.13
      and hub("fxmarty/qwen1.5_moe_a2.7b_chat_w_fp6_e3m2_a_fp6_e3m2")
    grid: {<<: *wikitext, path: fxmarty/qwen1.5_moe_a2.7b_chat_w_fp6_e3m2_a_fp6_e3m2, expected: 10.6}
  - op: lm_eval
    profile: full
    requires: >-
      gpus>=2 and gpu_memory>=38GiB and lm_eval>=0.4.13
      and hub("fxmarty/qwen1.5_moe_a2.7b_chat_w_fp6_e3m2_a_fp6_e3m2")
    grid: {<<: *wikitext, path: fxmarty/qwen1.5_moe_a2.7b_chat_w_fp6_e3m2_a_fp6_e3m2, expected: 10.6}
    each:
      - {model: vllm, tensor_parallel_size: 2}
  - op: lm_eval
    profile: full
    requires: gpus>=1 and gpu_memory>=75GiB and lm_eval>=0.4.13 and hub("fxmarty/qwen_1.5-moe-a2.7b-mxfp4")
    grid: {<<: *wikitext, path: fxmarty/qwen_1.5-moe-a2.7b-mxfp4, expected: 12.4}
  - op: lm_eval
    profile: full
    requires: gpus>=2 and gpu_memory>=38GiB and lm_eval>=0.4.13 and hub("fxmarty/qwen_1.5-moe-a2.7b-mxfp4")
    grid: {<<: *wikitext, path: fxmarty/qwen_1.5-moe-a2.7b-mxfp4, expected: 12.4}
    each:
      - {model: vllm, tensor_parallel_size: 2}
  - op: lm_eval
    profile: full
    requires: >-
      gpus>=8 and gpu_memory>=75GiB and lm_eval>=0.4.13
      and hub("amd/DeepSeek-R1-WMXFP4-AMXFP4-Scale-UINT8-MoE-Quant")
    grid:
      path: amd/DeepSeek-R1-WMXFP4-AMXFP4-Scale-UINT8-MoE-Quant
      model: vllm
      tensor_parallel_size: 8
      model_args: {add_bos_token: true, batch_size: 64, max_model_len: 38768}
      task: gsm8k
      num_fewshot: 8
      metric: exact_match,strict-match
      expected: 0.96
      tolerance: 0.03
      expected_only: true

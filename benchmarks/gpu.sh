#!/usr/bin/env bash
# All that needs an NVIDIA GPU: the suites, compute-sanitizer and the benchmarks, on native-cuda.
#
#   benchmarks/gpu.sh FOLDER [STEP...] [--op NAME]...
#
# The steps are build, suites, memcheck, racecheck and bench; all but build if none is named. build compiles for this
# GPU alone, where the package is not installed. Logs and results go to FOLDER. PROFILE, JOBS and PEERS (backends,
# separated by spaces) change the defaults. vLLM must be installed, or its libraries be in CONFORMANCE_VLLM_LIBS.
set -uo pipefail

[[ $# -gt 0 && $1 != -* ]] || { sed -n '2,8s/^# \?//p' "$0"; exit 2; }
mkdir -p "$1" && out=$(realpath "$1") && shift
steps=()
while [[ $# -gt 0 && $1 != -* ]]; do steps+=("$1"); shift; done
[[ ${#steps[@]} -gt 0 ]] || steps=(suites memcheck racecheck bench)
ops=("$@")
jobs=${JOBS:-8}
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

build() {
  cmake -S . -B build/gpu -G Ninja -DPython_EXECUTABLE="$(command -v python3)" -DCONFORMANCE_CPU=OFF \
    -DCONFORMANCE_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$(nvidia-smi -i 0 --query-gpu=compute_cap --format=csv,noheader | tr -d .)" &&
    cmake --build build/gpu && export CONFORMANCE_KERNELS_DIR=$PWD/build/gpu/lib
}

suites() {
  python3 -m conformance run --backend native-cuda --profile "${PROFILE:-standard}" -n "$jobs" -q \
    --results "$out/suites.json.gz" "${ops[@]}"
}

sanitize() {
  python3 -m conformance run --backend native-cuda --sanitize "$1" -n "$jobs" -q --results "$out/$1.json.gz" "${ops[@]}"
}
memcheck() { sanitize memcheck; }
racecheck() { sanitize racecheck; }

bench() {
  local peer backends=(--backend native-cuda)
  for peer in ${PEERS-vllm benchmarks/peers.py:TorchCompile benchmarks/peers.py:Cublas benchmarks/peers.py:DeepGemm}; do
    backends+=(--backend "$peer")
  done
  python3 -m conformance bench "${backends[@]}" --results "$out/bench.json" "${ops[@]}"
}

for step in "${steps[@]}"; do
  [[ $step =~ ^(build|suites|memcheck|racecheck|bench)$ ]] || { echo "there is no step '$step'" >&2; exit 2; }
done
failed=0
for step in "${steps[@]}"; do
  started=$SECONDS
  if "$step" >"$out/$step.log" 2>&1; then verdict=passed; else verdict=FAILED failed=1; fi
  tail -n 4 "$out/$step.log"
  echo "== $step $verdict in $((SECONDS - started)) s"
  [[ $step != build || $failed == 0 ]] || break
done
exit $failed

#!/usr/bin/env bash
# Runs the GPU tests or the benchmark from the bundle that `./dev bundle` leaves in dist/.
# The host needs CUDA 13, and Python with the packages of tests/environment.yml.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export OPFUSE_BIN="$PWD/dist/opfuse/bin/opfuse" PYTHONUNBUFFERED=1
readonly python="${PYTHON:-python3}"

fail() {
  echo "gpu-host: $*" >&2
  exit 2
}

# Tests skip where there is no GPU, which here must not look like a pass.
require_gpu() {
  local devices
  [[ -x "$OPFUSE_BIN" ]] || fail "$OPFUSE_BIN is missing; run ./dev bundle first"
  devices="$("$OPFUSE_BIN" devices --json)"
  [[ "$devices" == *'"cuda:0"'* ]] || fail "this host has no usable GPU: $devices"
}

run_pytest() {
  "$python" -m pip install --quiet --root-user-action ignore --no-index --no-deps --upgrade \
    --target build/python dist/*.whl
  OMP_NUM_THREADS=1 "$python" -m pytest -q -rfEs --tb=short --durations=5 --numprocesses auto \
    --maxprocesses 16 --dist worksteal -p no:benchmark "$@"
}

# Runs the C++ tests in shards, each under the given command. A shard that fails shows its log.
run_shards() {
  local -r shards=6
  local status=0 scratch shard pids=()
  scratch="$(mktemp -d)"
  for ((shard = 0; shard < shards; ++shard)); do
    OPFUSE_CACHE_DIR="$scratch/cache" GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
      "$@" dist/gpu/tests/opfuse_gpu_tests --gtest_brief=1 >"$scratch/$shard" 2>&1 &
    pids+=($!)
  done
  for shard in "${!pids[@]}"; do
    if wait "${pids[$shard]}"; then
      echo "shard $shard: $(grep -E '^\[(=+|  SKIPPED )\] [0-9]|SUMMARY' "$scratch/$shard" | xargs)"
    else
      echo "shard $shard failed:" && cat "$scratch/$shard"
      status=1
    fi
  done
  rm -rf "$scratch"
  return "$status"
}

run_tests() {
  local status=0
  run_shards env &
  run_pytest -m "gpu and not full_size" "$@" || status=1
  wait $! && return "$status"
}

case "${1:-}" in
  test) require_gpu; run_tests "${@:2}" ;;
  full) require_gpu; run_pytest -m full_size "${@:2}" ;;
  sanitize) require_gpu; run_shards compute-sanitizer --report-api-errors no --error-exitcode 1 "${@:2}" ;;
  bench) require_gpu; "$python" bench/benchmark.py "${@:2}" ;;
  serve) require_gpu; dist/gpu/tests/opfuse_serve_bench "${@:2}" ;;
  *) fail "usage: bench/gpu-host.sh test|full|sanitize|bench|serve [ARG...]" ;;
esac

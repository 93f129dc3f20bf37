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
  OMP_NUM_THREADS=1 "$python" -m pytest -q -rfEs --tb=short --durations=5 --numprocesses auto \
    --maxprocesses 16 --dist worksteal "$@"
}

# Each C++ program runs as a few shards beside pytest. A shard's log is shown whole if it fails.
run_tests() {
  local -r shards=6
  local status=0 program shard name
  local -A pids
  scratch="$(mktemp -d)"
  trap 'rm -rf "$scratch"' EXIT
  for program in dist/gpu/tests/*; do
    for ((shard = 0; shard < shards; ++shard)); do
      name="${program##*/}.$shard"
      OPFUSE_CACHE_DIR="$scratch/cache" GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard \
        "$program" --gtest_brief=1 >"$scratch/$name" 2>&1 &
      pids[$name]=$!
    done
  done
  run_pytest -m "gpu and not full_size" "$@" || status=1
  for name in $(printf '%s\n' "${!pids[@]}" | sort); do
    if wait "${pids[$name]}"; then
      echo "$name: $(grep -E '^\[(=+|  SKIPPED )\] [0-9]' "$scratch/$name" | xargs)"
    else
      echo "$name failed:" && cat "$scratch/$name"
      status=1
    fi
  done
  return "$status"
}

case "${1:-}" in
  test) require_gpu; run_tests "${@:2}" ;;
  full) require_gpu; run_pytest -m full_size "${@:2}" ;;
  bench) require_gpu; "$python" bench/benchmark.py "${@:2}" ;;
  *) fail "usage: bench/gpu-host.sh test|full [PYTEST_ARG...] | bench [BENCHMARK_ARG...]" ;;
esac

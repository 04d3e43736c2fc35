#!/usr/bin/env bash
# Everything that needs a GPU: the build, the tests (CUDA-graph replay among them), compute-sanitizer and the
# benchmarks. It needs no network, and stops within ten minutes.
#
#   YOLO_FAST_DATA=path/to/data scripts/gpu.sh [RESULTS]      (default: gpu-results)
#
# Each step has a time limit and a log in RESULTS. A step that fails does not stop the later ones.
set -uo pipefail

if [[ ! -d "${YOLO_FAST_DATA:-}/golden" ]]; then
  echo "Set YOLO_FAST_DATA to the folder of test data: without it the golden cases would be skipped." >&2
  exit 2
fi
if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "torch finds no GPU." >&2
  exit 2
fi

YOLO_FAST_DATA=$(realpath "$YOLO_FAST_DATA")
results=$(realpath -m "${1:-$(dirname "$0")/../gpu-results}")
mkdir -p "$results"
cd "$(dirname "$0")/.."
export YOLO_FAST_DATA YOLO_FAST_CUDA=1 PYTHONUNBUFFERED=1
: >"$results/summary.txt"
failed=0

# step NAME SECONDS COMMAND... An interrupt, unlike a kill, lets pytest report what it has finished.
step() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  timeout --signal=INT --kill-after=4 "$limit" "$@" >"$results/$name.log" 2>&1 || {
    verdict="FAILED with status $? (124 is the time limit)"
    failed=1
    tail -n 25 "$results/$name.log"
  }
  echo "$name: $verdict, $((SECONDS - start)) s" | tee -a "$results/summary.txt"
}

step build 60 python -m pip install --verbose --no-build-isolation --no-deps -e .
((failed)) && exit 1
step check 40 python -m yolo_fast check

# The rivals take minutes to compile one after another, so torch.compile's cache is filled meanwhile.
timeout 215 python -m pytest -q benchmarks --benchmark-disable -n 6 -k 'cuda and compile' >/dev/null 2>&1 &

ops=(tests/ops tests/backends)
step tests 150 python -m pytest -q -n auto --maxprocesses 10 "${ops[@]}" \
  -k 'cuda or triton or backends'

# Without torch's cache each tensor is an allocation of its own, so memcheck sees an overrun.
step sanitizer 70 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -L 1 -P 4 compute-sanitizer --error-exitcode 1 <<END
--tool memcheck python -m pytest -q tests/ops/test_loss_hard_cases.py -k cuda
--tool memcheck python -m yolo_fast check
--tool racecheck python -m yolo_fast check
--tool synccheck python -m yolo_fast check
END

wait
step benchmarks 250 python -m pytest benchmarks --benchmark-only -k cuda \
  --benchmark-json "$results/benchmarks.json"
exit "$failed"

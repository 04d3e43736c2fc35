#!/usr/bin/env bash
# Runs what needs a GPU, with no network and in at most nine minutes a call.
#
#   YOLO_FAST_DATA=path/to/data scripts/gpu.sh [STEP...]        (default: check cuda headline)
#
# Every call first builds the modules in place for this machine's GPUs, which takes seconds once they are up to date.
#
#   check        yolo-fast check
#   cuda         the GPU tests but Triton's, CUDA-graph replay among them
#   headline     the README's benchmarks
#   triton       Triton's GPU tests
#   sanitizer    compute-sanitizer's memcheck, racecheck and synccheck, on the CUDA module
#   bench-NAME   the benchmarks in benchmarks/test_NAME*.py: bench-loss, bench-nms, bench-detect, bench-adapters
#
# Each step has a time limit and a log. One that fails does not stop the later ones.
#
#   RESULTS      the folder of the logs, and of results.jsonl, which can replace benchmarks/results.jsonl
#                (default: gpu-results)
#   PYTHON       the interpreter (default: python)
#   SMALL=1      a rehearsal: no large test, and benchmarks at small sizes
#   SLOWDOWN     multiplies every time limit, for a slow machine (default: 1)
set -uo pipefail

CALL_LIMIT=525 # seconds for the steps' limits together, which leaves time to start and to stop
python=${PYTHON:-python} small=${SMALL:-0} slowdown=${SLOWDOWN:-1}
(($#)) || set -- check cuda headline

refuse() {
  echo "$1" >&2
  exit 2
}

limit_of() {
  case $1 in
  build) echo 120 ;;
  check) echo 60 ;;
  cuda) echo 200 ;;
  headline) echo 140 ;;
  triton | sanitizer) echo 400 ;;
  bench-?*) compgen -G "benchmarks/test_${1#bench-}*.py" >/dev/null && echo 400 ;;
  *) false ;;
  esac
}

[[ -d "${YOLO_FAST_DATA:-}/golden" ]] ||
  refuse "Set YOLO_FAST_DATA to the folder of test data: without it the golden cases would be skipped."
YOLO_FAST_DATA=$(realpath "$YOLO_FAST_DATA")
results=$(realpath -m "${RESULTS:-$(dirname "$0")/../gpu-results}")
[[ $python == */* ]] && python=$(realpath -s "$python")
cd "$(dirname "$0")/.." || exit 2

steps=(build) total=0
for name; do [[ $name == build ]] || steps+=("$name"); done
for name in "${steps[@]}"; do
  limit=$(limit_of "$name") || refuse "There is no step '$name'. The top of $0 lists them."
  ((total += limit))
done
((total <= CALL_LIMIT)) || refuse "These steps may take $total s, and a call has $CALL_LIMIT: split them."
gpus=$("$python" -c 'from torch import cuda
print(*sorted({"sm_%d%d" % cuda.get_device_capability(i) for i in range(cuda.device_count())}))')
[[ $gpus ]] || refuse "torch finds no GPU."
export YOLO_FAST_GPUS=${YOLO_FAST_GPUS-$gpus} # machine code for these only, which builds faster

export YOLO_FAST_DATA YOLO_FAST_CUDA=1 PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
mkdir -p "$results"
[[ -e $results/results.jsonl ]] || cp benchmarks/results.jsonl "$results"

# A fall to another backend is an error here, or Triton could be tested and timed in CUDA's name.
pytest=("$python" -m pytest -q --continue-on-collection-errors -W 'error:yolo_fast runs')
workers=() sizes=() on_gpu=gpu
if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n auto --maxprocesses 12); fi
if ((small)); then sizes=(--small) on_gpu='gpu and not large'; fi
benchmarks=("${pytest[@]}" --benchmark-only -k cuda "${sizes[@]}" --save-results --results-file "$results/results.jsonl")

# compute-sanitizer's arguments, a line for each of the runs that go side by side.
sanitizer_runs() {
  for tool in memcheck racecheck synccheck; do
    for file in backends/test_sample_calls ops/test_{loss_hard_cases,nms,multiclass_nms,detect}; do
      printf '%q ' --tool "$tool" "${pytest[@]}" -m 'gpu and not large and not triton' -k 'not graph'
      echo "tests/$file.py"
    done
  done
}

# An interrupt, unlike a kill, lets pytest report and save what it has finished.
limited() { timeout --signal=INT --kill-after=4 $((limit * slowdown)) "$@"; }

run_step() {
  case $1 in
  build) limited "$python" setup.py build_ext --inplace ;;
  check) limited "$python" -m yolo_fast check ;;
  cuda) limited "${pytest[@]}" "${workers[@]}" --durations 10 -m "$on_gpu and not triton" tests ;;
  triton) limited "${pytest[@]}" "${workers[@]}" --durations 10 -m "$on_gpu and triton" tests ;;
  headline)
    local marker=(-m headline)
    ((small)) && marker=() # the small cases stand in for them
    limited "${benchmarks[@]}" "${marker[@]}" benchmarks
    ;;
  bench-*) limited "${benchmarks[@]}" benchmarks/test_"${1#bench-}"*.py ;;
  sanitizer)
    # Without torch's cache each tensor is an allocation of its own, so memcheck sees an overrun, but no graph
    # can be captured. Only kernels in the namespace yf are instrumented: others are slow, and trip racecheck.
    sanitizer_runs | PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited xargs -L 1 -P "$(nproc)" \
      compute-sanitizer --error-exitcode 1 --kernel-name kns=N2yf
    ;;
  esac
}

failed=0
for name in "${steps[@]}"; do
  limit=$(limit_of "$name") start=$SECONDS verdict=passed
  run_step "$name" >"$results/$name.log" 2>&1 || {
    verdict="FAILED with status $? (124 is the time limit)" failed=1
    tail -n 25 "$results/$name.log"
  }
  echo "$name: $verdict, $((SECONDS - start)) s" | tee -a "$results/summary.txt"
  [[ $name == build && $verdict != passed ]] && break
done
exit "$failed"

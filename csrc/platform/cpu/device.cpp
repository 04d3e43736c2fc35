#include "device.h"

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace yf {

void probe(const Context&) {}

void Device::prepare([[maybe_unused]] void* address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(address);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void Device::fill(void* address, int byte, size_t bytes) {
  constexpr size_t kPiece = 256 << 10;
  each(ceil_div(bytes, kPiece), 4000, [=](int64_t i) {
    char* at = static_cast<char*>(address) + i * kPiece;
    const size_t length = std::min(kPiece, bytes - i * kPiece);
    if (byte == 0 && bytes >= kStreamedBytes) return stream_zeros(at, length);
    memset(at, byte, length);
  });
}

void Device::run(int64_t count, int64_t cost, void (*range)(const void*, int64_t, int64_t),
                 const void* task) {
  constexpr int64_t kWorthAThread = 8000;  // nanoseconds; a parallel region costs about a third of that
  const int threads = static_cast<int>(std::min<int64_t>({threads_, count, count * cost / kWorthAThread}));
  if (threads <= 1) {
    range(task, 0, count);
    return end_streaming();
  }

  // Each thread starts on a stretch of its own, which its cache may still hold from the last pass and whose
  // pages no other thread is faulting in. Tasks differ in cost, so it then helps with the other stretches.
  struct alignas(64) Stretch {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Stretch> stretches(threads);
  const int64_t length = ceil_div(count, threads);
  const int64_t piece = std::max(ceil_div(length, 32), ceil_div(kWorthAThread / 4, cost));
  std::exception_ptr failure;
  // libgomp rebuilds its pool when a team's size changes, so the team is always torch's.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) {
    try {
      for (int step = 0; step < threads; ++step) {
        const int64_t which = (thread + step) % threads, end = std::min(count, (which + 1) * length);
        for (int64_t begin; (begin = which * length + stretches[which].taken.fetch_add(piece)) < end;) {
          range(task, begin, std::min(end, begin + piece));
        }
      }
    } catch (...) {  // an exception that left the parallel region would end the process
#pragma omp critical(yolo_fast_failure)
      failure = std::current_exception();
    }
    end_streaming();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace yf

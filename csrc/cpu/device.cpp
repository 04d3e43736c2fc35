#include "device.h"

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
    memset(static_cast<char*>(address) + i * kPiece, byte, std::min(kPiece, bytes - i * kPiece));
  });
}

void Device::run(int64_t count, int64_t cost, void (*range)(const void*, int64_t, int64_t),
                 const void* task) {
  constexpr int64_t kWorthAThread = 8000;  // nanoseconds; a parallel region costs about a third of that
  const int threads = static_cast<int>(std::min<int64_t>({threads_, count, count * cost / kWorthAThread}));
  if (threads <= 1) return range(task, 0, count);

  // Tasks differ in cost, so each thread takes several pieces. libgomp rebuilds its pool when a team's size
  // changes, so the team is always torch's.
  const int64_t piece = ceil_div(count, 8 * threads), pieces = ceil_div(count, piece);
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads_) schedule(dynamic)
  for (int64_t i = 0; i < pieces; ++i) {
    try {
      range(task, i * piece, std::min(count, (i + 1) * piece));
    } catch (...) {  // an exception that left the parallel region would end the process
#pragma omp critical(yolo_fast_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace yf

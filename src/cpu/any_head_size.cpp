#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/head_padding.h"
#include "core/views.h"
#include "cpu/cpu.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr int kHeadStep = 8;
// An element takes about as long as this many multiply-adds.
constexpr double kElementCost = 16;

class HostRows {
 public:
  Rows allocate(DType dtype, const RowsShape& shape) {
    const auto bytes = static_cast<std::size_t>(shape.rows() * shape.width * size_of(dtype));
    return {arrays_.emplace_back(bytes).data(), dtype, shape.contiguous_strides()};
  }

  // Allocated rows already have their zeros.
  static void copy(const Rows& source, const Rows& target, const RowsShape& shape,
                   int /*target_width*/) {
    const int bytes = size_of(source.dtype);
    const int threads = threads_for(kElementCost * static_cast<double>(shape.rows()) * shape.width);
    parallel_for(std::int64_t{shape.batch} * shape.tokens, threads, [&](std::int64_t index) {
      for (int head = 0; head < shape.heads; ++head) {
        const auto row_of = [&](const Rows& rows) {
          return static_cast<std::byte*>(rows.data) +
                 rows.strides.offset(index / shape.tokens, index % shape.tokens, head) * bytes;
        };
        std::memcpy(row_of(target), row_of(source), static_cast<std::size_t>(shape.width) * bytes);
      }
    });
  }

 private:
  std::vector<std::vector<std::byte>> arrays_;
};

template <class Problem>
void run_padded(const char* operation, const Problem& problem, void (&attend)(const Problem&)) {
  with_scratch(operation, [&] {
    HostRows memory;
    HeadPadding(memory, kHeadStep).run(problem, attend);
  });
}

}  // namespace

void attention_at_any_head_size(const AttentionProblem& problem) {
  run_padded("attention", problem, attention);
}

void attention_backward_at_any_head_size(const BackwardProblem& problem) {
  run_padded("attention_backward", problem, attention_backward);
}

}  // namespace foveal::cpu

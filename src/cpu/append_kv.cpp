#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// An element takes about as long as this many multiply-adds.
constexpr double kElementCost = 16;

Rows row_at(const Rows& rows, std::int64_t page, std::int64_t token, int head) {
  const std::int64_t bytes = rows.strides.offset(page, token, head) * size_of(rows.dtype);
  return {static_cast<std::byte*>(rows.data) + bytes, rows.dtype, {}};
}

void append_row(const AppendProblem& problem, const AppendProblem::Side& side, int token, int head,
                const Kernels& kernels) {
  const auto [page, slot] = problem.place_of(problem.slots[token]);
  const Rows source = row_at(side.source, 0, token, head);
  const Rows target = row_at(side.cache, page, slot, head);
  if (target.dtype == source.dtype) {
    const int bytes = side.width * size_of(source.dtype);
    std::memcpy(target.data, source.data, static_cast<std::size_t>(bytes));
    return;
  }

  float unit = 1;
  float* scale = side.scale.data != nullptr
                     ? side.scale.data + side.scale.strides.offset(page, slot, head)
                     : &unit;
  const QuantizeProblem row{
      .shape = {1, 1, 1, side.width}, .x = source, .out = target, .scale = {scale, {}}};
  const QuantizeTask task{.batch = 0, .tokens = {0, 1}};
  if (side.finds_scale) {
    float largest = 0;
    kernels.find_largest(row, task, &largest);
    *scale = fp8_scale_for(largest, target.dtype);
  }
  kernels.quantize(row, task);
}

}  // namespace

void append_kv(const AppendProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const int threads = threads_for(kElementCost * problem.tokens * problem.heads *
                                  (problem.k.width + problem.v.width));
  parallel_for(problem.tokens, threads, [&](std::int64_t token) {
    if (problem.slots[token] < 0) return;  // validation has refused those past the cache
    for (const AppendProblem::Side* side : {&problem.k, &problem.v}) {
      for (int head = 0; head < problem.heads && side->width > 0; ++head) {
        append_row(problem, *side, static_cast<int>(token), head, kernels);
      }
    }
  });
}

}  // namespace foveal::cpu

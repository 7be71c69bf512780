// Cuts a scan along the delta rule's sequences into tasks. The rows of a state never mix, so
// results do not change with how they are shared out.
#pragma once

#include <functional>
#include <vector>

#include "core/delta_problem.h"
#include "core/views.h"
#include "cpu/kernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace foveal::cpu {

// A decaying state passes through the subnormal numbers, on which x86 is many times slower.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(previous_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(previous_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  unsigned previous_ = _mm_getcsr();
#endif
};

// Runs `scan` on the threads, for all rows of every sequence's states.
void for_each_delta_task(const DeltaProblem& problem, std::vector<DeltaSequence> sequences,
                         const std::function<void(const DeltaTask&)>& scan);

// Zeroes the packed rows that no sequence owns.
void clear_unowned_rows(const DeltaProblem& problem, const Rows& rows, int heads, int width);

}  // namespace foveal::cpu

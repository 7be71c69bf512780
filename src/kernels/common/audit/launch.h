// Audits in a launch of their own, for calls that take long enough to hide one. Each is queued
// behind the call's kernels, and does nothing if the log is absent.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/delta_problem.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::audit {

// When the audit may read the indices.
enum class Start : std::uint8_t {
  // In the tail of the kernel ahead. That must be one of this call's, which never lets the next
  // start before the call's inputs are complete.
  early,
  late,  // when the kernel ahead has ended
};

struct Queue {
  Log log;
  Start start;
  int num_sms;
  void* stream;
};

void launch(const AttentionProblem& problem, const Queue& queue);
void launch(const VideoProblem& problem, const Queue& queue);
void launch(const PagedProblem& problem, const Queue& queue);
void launch(const DeltaProblem& problem, const Queue& queue);

}  // namespace foveal::gpu::audit

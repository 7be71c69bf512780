#include "api/attention_inputs.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/fail.h"

namespace foveal::api {

void set_inputs(AttentionProblem& problem, const Argument& q, const Argument& k,
                const Argument& v) {
  v.require_rank(k.rank(), "the same as k");
  k.require_dtype_of(q);
  v.require_dtype_of(q);

  problem.device = q.tensor().device;
  problem.q_tokens = q.count(-3, "tokens");
  problem.kv_tokens = k.count(-3, "tokens");
  problem.heads = q.count(-2, "heads");
  problem.kv_heads = k.count(-2, "heads");
  problem.head_dim = q.any_head_size();
  problem.value_dim = v.any_head_size();
  k.require_head_size_of(q);
  require_whole_groups(q, k);
  auto v_shape = k.tensor().shape;
  v_shape[k.rank() - 1] = problem.value_dim;
  v.require_shape(std::span(v_shape).first(k.shape().values.size()), "one value for each key of k");

  problem.q = q.rows(q.rank() == 4);
  problem.k = k.rows(k.rank() == 4);
  problem.v = v.rows(k.rank() == 4);
}

void require_whole_groups(const Argument& q, const Argument& k) {
  const int heads = q.count(-2, "heads");
  const int kv_heads = k.count(-2, "heads");
  if (kv_heads == 0 ? heads == 0 : heads % kv_heads == 0) return;
  fail(ErrorKind::value, "q has ", heads, " heads, but must have a multiple of ", k.name(), "'s ",
       kv_heads, " heads");
}

float checked_softcap(float softcap) {
  if (std::isfinite(softcap) && softcap >= 0) return softcap;
  fail(ErrorKind::value, "softcap is ", softcap,
       ", but must be finite and positive, or 0 for none");
}

AlibiSlopes checked_slopes(const std::optional<Tensor>& slopes, int sequences, int heads,
                           const Outputs& outputs) {
  if (!slopes) return {};
  const Argument argument = outputs.input({"alibi_slopes"}, *slopes, kFloat32Only);
  const bool shared = argument.rank() != 2;
  if (shared) {
    argument.require_shape({heads}, "one slope for each query head, or [B, H]");
  } else {
    argument.require_shape({sequences, heads},
                           "one slope for each sequence and query head, or [H]");
  }
  if (argument.empty()) return {};
  return {.data = static_cast<const float*>(slopes->data),
          .sequence_stride = shared ? 0 : argument.stride(0),
          .head_stride = argument.stride(argument.rank() - 1)};
}

Window checked_window(Window window) {
  if (window.left < -1 || window.right < -1) {
    fail(ErrorKind::value, "window is (", window.left, ", ", window.right,
         "), but each side must be 0 or more, or -1 to leave it open");
  }
  const auto bounded = [](std::int64_t side) {
    return side < 0 ? kUnbounded : std::min(side, kUnbounded);
  };
  return {bounded(window.left), bounded(window.right)};
}

}  // namespace foveal::api

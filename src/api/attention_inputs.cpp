#include "api/attention_inputs.h"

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
  problem.head_dim = q.head_size();
  problem.value_dim = v.head_size();
  if (k.head_size() != problem.head_dim) {
    fail(ErrorKind::value, "k has head size ", k.head_size(), ", but must have q's head size, ",
         problem.head_dim);
  }
  if (problem.kv_heads == 0 ? problem.heads != 0 : problem.heads % problem.kv_heads != 0) {
    fail(ErrorKind::value, "q has ", problem.heads, " heads, but must have a multiple of k's ",
         problem.kv_heads, " heads");
  }
  auto v_shape = k.tensor().shape;
  v_shape[k.rank() - 1] = problem.value_dim;
  v.require_shape(std::span(v_shape).first(k.shape().values.size()), "one value for each key of k");

  problem.q = q.rows(q.rank() == 4);
  problem.k = k.rows(k.rank() == 4);
  problem.v = v.rows(k.rank() == 4);
}

}  // namespace foveal::api

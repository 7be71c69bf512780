#include "delta_reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>

#include "array.h"

namespace foveal::test {
namespace {

using Numbers = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double dot(const double* a, const Numbers& b) {
  return std::inner_product(b.begin(), b.end(), a, 0.0);
}

std::int64_t integer(const Tensor& tensor, const Index& index) {
  return static_cast<std::int64_t>(get(tensor, index));
}

bool has_slot(const std::optional<Tensor>& pool, std::int64_t slot) {
  return pool && slot >= 0 && slot < pool->shape[0];
}

class Recurrence {
 public:
  explicit Recurrence(const DeltaRuleArgs& args)
      : args_(args),
        rank_(args.q.rank),
        tokens_(args.q.shape[rank_ - 3]),
        heads_(args.v.shape[rank_ - 2]),
        keys_(args.q.shape[rank_ - 1]),
        values_(args.v.shape[rank_ - 1]) {
    const auto contents = [](const auto& pool) { return pool ? values_of(*pool) : Numbers{}; };
    expected_ = {Numbers(values_of(args.out).size()), contents(args.final_state),
                 contents(args.chunk_states), contents(args.step_states)};
  }

  ExpectedDelta run() {
    const auto& offsets = args_.cu_seqlens;
    std::int64_t chunk = 0;
    for (std::int64_t n = 0; n < (offsets ? offsets->shape[0] - 1 : args_.q.shape[0]); ++n) {
      const std::int64_t first = offsets ? integer(*offsets, {n}) : 0;
      const std::int64_t length = offsets ? integer(*offsets, {n + 1}) - first : tokens_;
      for (head_ = 0; head_ < heads_; ++head_) run_head(n, first, length, chunk);
      chunk += (length + 63) / 64;
    }
    return expected_;
  }

 private:
  [[nodiscard]] std::int64_t start_slot(std::int64_t n) const {
    if (args_.state_slots) return integer(*args_.state_slots, {n});
    if (!args_.accepted_tokens || !args_.step_slots) return n;
    const std::int64_t step = integer(*args_.accepted_tokens, {n}) - 1;
    if (step < 0 || step >= args_.step_slots->shape[1]) return -1;
    return integer(*args_.step_slots, {n, step});
  }

  void run_head(std::int64_t n, std::int64_t first, std::int64_t length, std::int64_t chunk) {
    const std::int64_t slot = start_slot(n);
    const bool has_start = has_slot(args_.initial_state, slot);
    const bool padding = args_.accepted_tokens ? !has_start
                                               : args_.state_slots && !has_start &&
                                                     !has_slot(args_.final_state, slot);
    state_.assign(values_ * keys_, 0);
    if (args_.initial_state && has_start) {
      state_ = values_of(selected(selected(*args_.initial_state, 0, slot), 0, head_));
    }
    for (std::int64_t t = 0; t < length; ++t) {
      if (t % 64 == 0) save(args_.chunk_states, chunk + t / 64, expected_.chunk_states);
      step(args_.cu_seqlens ? 0 : n, first + t);
      if (args_.step_slots && !padding && t < args_.step_slots->shape[1]) {
        save(args_.step_states, integer(*args_.step_slots, {n, t}), expected_.step_states);
      }
    }
    if (!padding) save(args_.final_state, args_.state_slots ? slot : n, expected_.final_state);
  }

  void save(const std::optional<Tensor>& pool, std::int64_t slot, Numbers& contents) const {
    if (!has_slot(pool, slot)) return;
    std::ranges::copy(state_, contents.begin() + (slot * heads_ + head_) * values_ * keys_);
  }

  [[nodiscard]] Numbers unit(Numbers x) const {
    const double length = args_.normalize_qk ? std::sqrt(dot(x.data(), x) + 1e-6) : 1;
    for (double& element : x) element /= length;
    return x;
  }

  [[nodiscard]] double log_decay(double x, std::int64_t key) const {
    const Decay& decay = args_.decay;
    if (decay.dt_bias) {
      const std::int64_t flat = args_.g.rank == rank_ ? head_ * keys_ + key : head_;
      x += get(*decay.dt_bias, decay.dt_bias->rank == 2 ? Index{head_, key} : Index{flat});
    }
    const double rate = decay.A_log ? std::exp(get(*decay.A_log, {head_})) : 1;
    if (decay.kind == DecayKind::softplus) return -rate * (x > 30 ? x : std::log1p(std::exp(x)));
    return decay.kind == DecayKind::bounded ? decay.lower_bound * sigmoid(rate * x) : x;
  }

  void step(std::int64_t batch, std::int64_t token) {
    const auto row = [&](const Tensor& tensor, std::int64_t head) {
      const Tensor entry = args_.cu_seqlens ? tensor : selected(tensor, 0, batch);
      return values_of(selected(selected(entry, 0, token), 0, head));
    };
    const std::int64_t key_head = head_ / (heads_ / args_.q.shape[rank_ - 2]);
    const Numbers q = unit(row(args_.q, key_head));
    const Numbers k = unit(row(args_.k, key_head));
    const Numbers v = row(args_.v, head_);
    const Numbers g = row(args_.g, head_);
    const Numbers betas = row(args_.beta, head_);
    const double scale = args_.scale ? *args_.scale : 1 / std::sqrt(keys_);

    Numbers decay(keys_);
    for (std::int64_t j = 0; j < keys_; ++j) decay[j] = std::exp(log_decay(g[j % g.size()], j));
    for (std::int64_t i = 0; i < values_; ++i) {
      double* state = &state_[i * keys_];
      double beta = betas[i % betas.size()];
      if (args_.sigmoid_beta) beta = (args_.allow_neg_eigval ? 2 : 1) * sigmoid(beta);
      for (std::int64_t j = 0; j < keys_; ++j) state[j] *= decay[j];
      const double update = beta * (v[i] - dot(state, k));
      for (std::int64_t j = 0; j < keys_; ++j) state[j] += update * k[j];
      expected_.out[((batch * tokens_ + token) * heads_ + head_) * values_ + i] =
          scale * dot(state, q);
    }
  }

  const DeltaRuleArgs& args_;
  int rank_;
  std::int64_t tokens_, heads_, keys_, values_;
  std::int64_t head_ = 0;
  Numbers state_;
  ExpectedDelta expected_;
};

}  // namespace

ExpectedDelta reference_delta_rule(const DeltaRuleArgs& args) { return Recurrence(args).run(); }

}  // namespace foveal::test

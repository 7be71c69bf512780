#include "reference.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "array.h"

namespace foveal::test {
namespace {

struct Span {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

std::int64_t integer_at(const Tensor& tensor, std::int64_t index) {
  return static_cast<std::int64_t>(get(tensor, {index}));
}

// A sequence's live tokens, counted over the batch and token axes together.
Span span_of(const Tensor& tokens, const std::optional<Tensor>& offsets,
             const std::optional<Tensor>& lengths, std::int64_t sequence) {
  Span span{sequence * tokens.shape[1], tokens.shape[1]};
  if (offsets) {
    span.first = integer_at(*offsets, sequence);
    span.count = integer_at(*offsets, sequence + 1) - span.first;
  }
  if (lengths) span.count = integer_at(*lengths, sequence);
  return span;
}

class Reference {
 public:
  explicit Reference(const AttentionArgs& args)
      : args_(args),
        heads_(args.q.shape[args.q.rank - 2]),
        kv_heads_(args.k.shape[args.k.rank - 2]),
        head_dim_(args.q.shape[args.q.rank - 1]),
        value_dim_(args.v.shape[args.v.rank - 1]),
        q_(values_of(args.q)),
        k_(values_of(args.k)),
        v_(values_of(args.v)) {}

  [[nodiscard]] Expected run() const {
    Expected result;
    for (std::int64_t row = 0; row < std::ssize(q_) / head_dim_; ++row) {
      const std::int64_t head = row % heads_;
      std::vector<Term> terms = terms_of(row / heads_, head);
      if (args_.sinks) terms.push_back({get(*args_.sinks, {head}), nullptr});

      double max = -kInf;
      for (const Term& term : terms) max = std::max(max, term.score);
      double sum = 0;
      std::vector<double> acc(value_dim_);
      for (const Term& term : terms) {
        const double weight = std::exp(term.score - max);
        sum += weight;
        for (int d = 0; term.value != nullptr && d < value_dim_; ++d) {
          acc[d] += weight * term.value[d];
        }
      }
      for (const double element : acc) {
        result.acc.push_back(element);
        result.out.push_back(terms.empty() ? 0 : element / sum);
      }
      result.lse.push_back(max + std::log(sum));
      result.row_max.push_back(max);
      result.row_sum.push_back(sum);
    }
    return result;
  }

 private:
  struct Term {
    double score;
    const double* value;
  };

  [[nodiscard]] std::vector<Term> terms_of(std::int64_t token, std::int64_t head) const {
    const std::int64_t batch =
        args_.cu_seqlens_q ? args_.cu_seqlens_q->shape[0] - 1 : args_.q.shape[0];
    std::vector<Term> terms;
    for (std::int64_t sequence = 0; sequence < batch; ++sequence) {
      const Span queries = span_of(args_.q, args_.cu_seqlens_q, args_.q_lens, sequence);
      const Span keys = span_of(args_.k, args_.cu_seqlens_k, args_.kv_lens, sequence);
      const std::int64_t i = token - queries.first;
      if (i < 0 || i >= queries.count) continue;
      const std::int64_t position = i + args_.q_offset.value_or(keys.count - queries.count);
      for (std::int64_t j = 0; j < keys.count; ++j) {
        const double bias = bias_at({sequence, head, i, j});
        if (!in_window(j - position) || bias == -kInf) continue;
        const std::int64_t key_row = (keys.first + j) * kv_heads_ + head / (heads_ / kv_heads_);
        terms.push_back({score(token * heads_ + head, key_row) + bias, &v_[key_row * value_dim_]});
      }
    }
    return terms;
  }

  [[nodiscard]] bool in_window(std::int64_t ahead) const {
    const auto [left, right] = args_.window;
    return (!args_.causal || ahead <= 0) && (left < 0 || -ahead <= left) &&
           (right < 0 || ahead <= right);
  }

  [[nodiscard]] double bias_at(const Index& index) const {
    if (!args_.mask) return 0;
    const double element = get(*args_.mask, index);
    if (args_.mask->dtype != DType::boolean) return element;
    return element != 0 ? 0 : -kInf;
  }

  [[nodiscard]] double score(std::int64_t query_row, std::int64_t key_row) const {
    double dot = 0;
    for (int d = 0; d < head_dim_; ++d) {
      dot += q_[query_row * head_dim_ + d] * k_[key_row * head_dim_ + d];
    }
    const double scaled = dot * (args_.scale ? *args_.scale : 1 / std::sqrt(head_dim_));
    return args_.softcap > 0 ? args_.softcap * std::tanh(scaled / args_.softcap) : scaled;
  }

  const AttentionArgs& args_;
  std::int64_t heads_;
  std::int64_t kv_heads_;
  std::int64_t head_dim_;
  std::int64_t value_dim_;
  std::vector<double> q_;
  std::vector<double> k_;
  std::vector<double> v_;
};

}  // namespace

Expected reference_attention(const AttentionArgs& args) { return Reference(args).run(); }

double error_of(const Tensor& actual, const std::vector<double>& expected) {
  const std::vector<double> values = values_of(actual);
  if (values.size() != expected.size()) return kInf;
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isinf(expected[i]) && values[i] == expected[i]) continue;
    if (!std::isfinite(expected[i]) || !std::isfinite(values[i])) return kInf;
    difference += std::pow(values[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

double error_bound(DType dtype) {
  if (dtype == DType::float32) return 2e-6;
  return dtype == DType::float16 ? 5e-4 : 3e-3;
}

}  // namespace foveal::test

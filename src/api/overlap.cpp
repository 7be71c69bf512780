#include "api/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

namespace foveal::api {
namespace {

// Stands for any of 0, stride, ..., steps * stride.
struct Term {
  std::int64_t stride_bytes;
  std::int64_t steps;
};

// The sums that can be made by taking one value from each of some terms.
class Sums {
 public:
  void add_axes_of(const Tensor& tensor) {
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] <= 1) continue;
      add({std::abs(tensor.strides[axis]) * size_of(tensor.dtype), tensor.shape[axis] - 1});
    }
  }

  // Keeps the terms in order of falling stride.
  void add(Term term) {
    std::size_t place = count_++;
    for (; place > 0 && terms_[place - 1].stride_bytes < term.stride_bytes; --place) {
      terms_[place] = terms_[place - 1];
    }
    terms_[place] = term;
  }

  // True if each stride steps over everything that the smaller ones reach.
  [[nodiscard]] bool nested() const {
    std::int64_t reach = 0;
    for (std::size_t i = count_; i-- > 0;) {
      if (terms_[i].stride_bytes <= reach) return false;
      reach += terms_[i].stride_bytes * terms_[i].steps;
    }
    return true;
  }

  // Whether some sum may lie in [low, high].
  [[nodiscard]] bool may_reach(std::int64_t low, std::int64_t high) const {
    int budget = kSearchBudget;
    return search(std::span(terms_).first(count_), low, high, budget);
  }

 private:
  static constexpr int kSearchBudget = 4096;

  // Fixes the largest stride's multiple first. In a nested layout that leaves one or two choices.
  // NOLINTNEXTLINE(misc-no-recursion): at most one level for each term
  static bool search(std::span<const Term> terms, std::int64_t low, std::int64_t high,
                     int& budget) {
    if (terms.empty() || terms.front().stride_bytes == 0) return low <= 0 && 0 <= high;
    const std::int64_t stride = terms.front().stride_bytes;
    std::int64_t steps = 0;
    while (!terms.empty() && terms.front().stride_bytes == stride) {
      steps += terms.front().steps;
      terms = terms.subspan(1);
    }
    std::int64_t rest = 0;
    std::int64_t divisor = stride;
    for (const Term& term : terms) {
      rest += term.stride_bytes * term.steps;
      divisor = std::gcd(divisor, term.stride_bytes);
    }
    if (high / divisor * divisor < low) return false;

    for (std::int64_t step = std::min(steps, high / stride);
         step >= 0 && step * stride + rest >= low; --step) {
      --budget;
      if (budget < 0 || search(terms, low - step * stride, high - step * stride, budget)) {
        return true;
      }
    }
    return false;
  }

  std::array<Term, std::size_t{2} * Tensor::kMaxRank> terms_{};
  std::size_t count_ = 0;
};

// The bytes of one element, or of a whole row if the last axis is contiguous, which it then drops.
std::int64_t take_contiguous_run(Tensor& tensor) {
  const int last = tensor.rank - 1;
  if (last < 0 || tensor.strides[last] != 1) return size_of(tensor.dtype);
  tensor.rank = last;
  return tensor.shape[last] * size_of(tensor.dtype);
}

}  // namespace

bool may_overlap_itself(const Argument& view) {
  if (view.empty()) return false;
  Sums offsets;
  offsets.add_axes_of(view.tensor());
  return !offsets.nested();
}

bool may_overlap(const Argument& first, const Argument& second) {
  if (first.bytes().end <= second.bytes().begin || second.bytes().end <= first.bytes().begin) {
    return false;
  }
  // Count up from the first view's lowest byte and down from the second's highest. They share a
  // byte if the two offsets can add up to the distance between those.
  const std::int64_t distance = second.bytes().end - 1 - first.bytes().begin;
  std::int64_t slack = 0;
  Sums offsets;
  for (Tensor tensor : {first.tensor(), second.tensor()}) {
    slack += take_contiguous_run(tensor) - 1;
    offsets.add_axes_of(tensor);
  }
  return offsets.may_reach(distance - slack, distance);
}

bool same_view(const Argument& first, const Argument& second) {
  const Tensor& a = first.tensor();
  const Tensor& b = second.tensor();
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace foveal::api

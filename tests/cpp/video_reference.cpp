#include "video_reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "array.h"

namespace foveal::test {
namespace {

using Vector = std::vector<double>;

struct Tile {
  Index real;
  Index padding;
};

std::vector<Tile> tiles_of(const VideoSparseAttentionArgs& args, std::int64_t tokens,
                           const std::optional<Tensor>& sizes) {
  const auto [frames, rows, columns] = args.tile;
  const std::int64_t volume = frames * rows * columns;
  std::map<Index, Tile> by_corner;
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (args.grid) {
      const auto [time, height, width] = *args.grid;
      const Index corner{token / width / height / frames, token / width % height / rows,
                         token % width / columns};
      by_corner[corner].real.push_back(token);
    } else if (sizes) {
      Tile& tile = by_corner[{token / volume}];
      const auto size = static_cast<std::int64_t>(get(*sizes, {token / volume}));
      (token % volume < size ? tile.real : tile.padding).push_back(token);
    }
  }
  std::vector<Tile> tiles;
  tiles.reserve(by_corner.size());
  for (const auto& [corner, tile] : by_corner) tiles.push_back(tile);
  return tiles;
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// r(a / b), where a, b and the division are fp32.
double rounded_quotient(double a, double b, DType dtype) {
  return rounded(static_cast<float>(a) / static_cast<float>(b), dtype);
}

// One head of q, k or v.
struct Head {
  std::vector<Vector> tokens;
  std::vector<Vector> means;

  Head(const Tensor& tensor, std::int64_t batch, std::int64_t head,
       const std::vector<Tile>& tiles) {
    const Tensor rows = selected(selected(tensor, 2, head), 0, batch);
    for (std::int64_t token = 0; token < rows.shape[0]; ++token) {
      tokens.push_back(values_of(selected(rows, 0, token)));
    }
    for (const Tile& tile : tiles) {
      Vector& mean = means.emplace_back(rows.shape[1]);
      for (std::size_t d = 0; d < mean.size() && !tile.real.empty(); ++d) {
        for (const std::int64_t token : tile.real) mean[d] += tokens[token][d];
        mean[d] = rounded_quotient(mean[d], static_cast<double>(tile.real.size()), tensor.dtype);
      }
    }
  }
};

// A score of -inf leaves its value out.
Vector softmax_mean(const Vector& scores, const std::vector<Vector>& values) {
  const double max = std::ranges::max(scores);
  Vector mean(values.front().size());
  double sum = 0;
  for (std::size_t key = 0; key < scores.size(); ++key) {
    if (scores[key] == -kInf) continue;
    const double weight = std::exp(scores[key] - max);
    sum += weight;
    for (std::size_t d = 0; d < mean.size(); ++d) mean[d] += weight * values[key][d];
  }
  for (double& element : mean) element = sum == 0 ? 0 : element / sum;
  return mean;
}

std::set<double> top_tiles(const Vector& scores, std::int64_t topk) {
  Index order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t tile) { return std::pair{-scores[tile], tile}; });
  return {order.begin(), order.begin() + std::min(topk, std::ssize(order))};
}

class Reference {
 public:
  explicit Reference(const VideoSparseAttentionArgs& args)
      : args_(args),
        query_tiles_(tiles_of(args, args.q.shape[1], args.q_block_sizes)),
        key_tiles_(tiles_of(args, args.k.shape[1], args.kv_block_sizes)),
        root_(std::sqrt(args.q.shape[3])),
        result_{.out = values_of(args.q), .selected = {}} {
    for (std::int64_t batch = 0; batch < args.q.shape[0]; ++batch) {
      for (std::int64_t head = 0; head < args.q.shape[2]; ++head) attend_head(batch, head);
    }
  }

  [[nodiscard]] ExpectedVideo result() const { return result_; }

 private:
  void attend_head(std::int64_t batch, std::int64_t head) {
    const auto& shape = args_.q.shape;
    const std::int64_t kv_head = head / (shape[2] / args_.k.shape[2]);
    const Head q(args_.q, batch, head, query_tiles_);
    const Head k(args_.k, batch, kv_head, key_tiles_);
    const Head v(args_.v, batch, kv_head, key_tiles_);
    for (std::int64_t tile = 0; tile < std::ssize(query_tiles_); ++tile) {
      const Vector scores = coarse_scores(q.means[tile], k);
      const Vector coarse = softmax_mean(scores, v.means);
      const std::set<double> chosen =
          args_.topk ? top_tiles(scores, *args_.topk) : listed_tiles(batch, head, tile);
      result_.selected.insert(result_.selected.end(), chosen.begin(), chosen.end());

      for (const Index& tokens : {query_tiles_[tile].real, query_tiles_[tile].padding}) {
        for (const std::int64_t token : tokens) {
          const Vector fine = softmax_mean(fine_scores(q.tokens[token], k, chosen), v.tokens);
          const std::int64_t row = (batch * shape[1] + token) * shape[2] + head;
          for (std::int64_t d = 0; d < shape[3]; ++d) {
            const double gate = args_.gate ? get(*args_.gate, {batch, token, head, d}) : 1;
            result_.out[row * shape[3] + d] = gate * coarse[d] + fine[d];
          }
        }
      }
    }
  }

  [[nodiscard]] Vector coarse_scores(const Vector& query_mean, const Head& k) const {
    Vector scores(key_tiles_.size(), -kInf);
    for (std::size_t tile = 0; tile < scores.size(); ++tile) {
      if (key_tiles_[tile].real.empty()) continue;
      const double product =
          rounded(static_cast<float>(dot(query_mean, k.means[tile])), args_.q.dtype);
      scores[tile] = rounded_quotient(product, root_, args_.q.dtype);
    }
    return scores;
  }

  [[nodiscard]] std::set<double> listed_tiles(std::int64_t batch, std::int64_t head,
                                              std::int64_t tile) const {
    const Tensor lists = args_.blocks.value_or(Tensor{});
    std::set<double> tiles;
    for (std::int64_t entry = 0; entry < lists.shape[3]; ++entry) {
      tiles.insert(get(lists, {batch, head, tile, entry}));
    }
    return {tiles.lower_bound(0), tiles.end()};
  }

  [[nodiscard]] Vector fine_scores(const Vector& query, const Head& k,
                                   const std::set<double>& chosen) const {
    Vector scores(k.tokens.size(), -kInf);
    for (const double tile : chosen) {
      for (const std::int64_t key : key_tiles_[static_cast<std::size_t>(tile)].real) {
        scores[key] = dot(query, k.tokens[key]) / root_;
      }
    }
    return scores;
  }

  const VideoSparseAttentionArgs& args_;
  std::vector<Tile> query_tiles_;
  std::vector<Tile> key_tiles_;
  double root_;
  ExpectedVideo result_;
};

}  // namespace

ExpectedVideo reference_video(const VideoSparseAttentionArgs& args) {
  return Reference(args).result();
}

}  // namespace foveal::test

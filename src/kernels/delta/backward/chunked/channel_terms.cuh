// A warp's d_q, d_k and d_g when each channel has its own decay (KDA). kernel.cuh has the formulas.
//
// Pairs go by halving, as in chunked/halving.cuh. At level b = 1, 2, 4 ... 32, blocks of b tokens
// pair off, and each token is decayed to the border between the two. A last level pairs every token
// with S before it and with E after it. A pair's term then goes to the d_g of just those gates that
// made its two factors, so nothing has to cancel, however strong the gates are.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/backward/chunked/channel_gates.cuh"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/backward/chunked/value_products.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::backward::chunked {

template <class Shared>
class ChannelTerms {
 public:
  FOVEAL_DEVICE ChannelTerms(const GradientParams& params, Shared& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat), lane_(seat.lane) {}

  // d_q and d_k take the place of the products' reads. The branches also keep ptxas from
  // overlapping the levels, for which it lacks the registers.
  FOVEAL_DEVICE void add(StateProducts& products, Course course) {
    reads_ = products.reads;
    const int tokens = course.tokens;
    share_gates(ChannelGates(params_, shared_, seat_).activated(tokens));
    float others[4]{};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const GateWords gates = load_gates(1 - seat_.half, block);
      add_all_gates(others, gates, 0);
      add_all_gates(others, gates, 1);
    }

    const int own_tokens = tokens - kHalfTokens * seat_.half;
    add_from_state({others[0], others[2]}, products.passing);
    if (own_tokens > 0) add_to_state({others[0], others[2]}, products.writes);
    if (tokens > kHalfTokens) add_across();
    if (own_tokens > kSquareSide) add_blocks();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      if (own_tokens > kSquareSide * block) add_within(block);
  }

  // After a barrier. Returns the warp's term of d_a_log.
  FOVEAL_DEVICE float finish(const Place& place, Course course, TokenSums& /*sums*/) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float crossing = shared_.crossing_paths[1 - seat_.half][seat_.channel(row)];
      d_gates_.update_row(row, [&](float sum) { return sum + crossing; });
    }
    GateSlab gates;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const GateWords loaded = load_gates(seat_.half, block);
#pragma unroll
      for (int i = 0; i < 4; ++i) gates.steps[block][i] = loaded.words[i];
    }
    return ChannelGates(params_, shared_, seat_).differentiate(d_gates_, gates, place, course);
  }

 private:
  // A token's side of a border.
  enum Side : std::uint8_t { kLater, kEarlier };

  // A group of 8 tokens under its factors.
  struct Decayed {
    float factors[4];
    std::uint32_t queries[2];
    std::uint32_t keys[2];
    std::uint32_t raw[2][2];  // by reader
  };

  // A group's terms of d_g: those of its queries, and then those of its keys.
  struct Terms {
    Fragment words{};
  };

  [[nodiscard]] FOVEAL_DEVICE const arch::Bytes16& sides() const {
    return shared_.levels[3][lane_];
  }

  // A block's queries and keys, by reader.
  struct Readers {
    Fragment words[2];
  };

  // They are loaded for each level anew, to spare registers. An earlier token's query has no part.
  template <Side Of>
  [[nodiscard]] FOVEAL_DEVICE Readers load_readers(int half, int block) const {
    Readers readers{};
#pragma unroll
    for (int reader = Of == kLater ? kByQuery : kByKey; reader < 2; ++reader)
      seat_.load(readers.words[reader], shared_.panels.keys.inputs[reader], half, block);
    return readers;
  }

  // `group` is one of the readers' two.
  FOVEAL_DEVICE static Decayed decayed(const Readers& readers, int group,
                                       const float (&exponents)[4]) {
    Decayed tokens;
#pragma unroll
    for (int i = 0; i < 4; ++i) tokens.factors[i] = arch::exp2(exponents[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto pair = arch::pack<BFloat16>(tokens.factors[2 * row], tokens.factors[2 * row + 1]);
      const int word = 2 * (group % 2) + row;
      tokens.raw[kByQuery][row] = readers.words[kByQuery][word];
      tokens.raw[kByKey][row] = readers.words[kByKey][word];
      tokens.queries[row] = arch::multiply_pairs<BFloat16>(readers.words[kByQuery][word], pair);
      tokens.keys[row] = arch::multiply_pairs<BFloat16>(readers.words[kByKey][word], pair);
    }
    return tokens;
  }

  FOVEAL_DEVICE static Readers readers_of(const Decayed* groups) {
    const Decayed& low = groups[0];
    const Decayed& high = groups[1];
    return {{{low.queries[0], low.queries[1], high.queries[0], high.queries[1]},
             {low.keys[0], low.keys[1], high.keys[0], high.keys[1]}}};
  }

  FOVEAL_DEVICE static void add_gates(float (&sums)[4], const GateWords& gates, int group,
                                      std::uint32_t weights) {
    arch::mma_k8<Half>(sums, gates.words[2 * (group % 2)], gates.words[2 * (group % 2) + 1],
                       weights);
  }

  FOVEAL_DEVICE static void add_all_gates(float (&sums)[4], const GateWords& gates, int group) {
    add_gates(sums, gates, group, arch::pack<Half>(1 / kGateUnit, 1 / kGateUnit));
  }

  // Calls `visit(i, groups)` for `Blocks` blocks of a half from `first`, from the border outwards.
  // `passed` starts as the sum of any gates between them and the border.
  template <Side Of, int Blocks, class Visit>
  FOVEAL_DEVICE void sweep(int half, int first, float (&passed)[4], const Visit& visit) const {
    const std::uint32_t weights = sides().words[2 * Of];
#pragma unroll
    for (int step = 0; step < Blocks; ++step) {
      const int i = Of == kLater ? step : Blocks - 1 - step;
      const Readers readers = load_readers<Of>(half, first + i);
      const GateWords gates = load_gates(half, first + i);
      Decayed groups[2];
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const int group = 2 * (first + i) + (Of == kLater ? turn : 1 - turn);
        float exponents[4]{passed[0], passed[1], passed[2], passed[3]};
        add_gates(exponents, gates, group, weights);
        add_all_gates(passed, gates, group);
        groups[group % 2] = decayed(readers, group, exponents);
      }
      visit(i, groups);
    }
  }

  // The blocks under their decays to the border, as operands.
  template <Side Of, int Blocks>
  FOVEAL_DEVICE void decay(Readers (&blocks)[Blocks], int half) const {
    float passed[4]{};
    sweep<Of, Blocks>(half, 0, passed,
                      [&](int i, const Decayed* groups) { blocks[i] = readers_of(groups); });
  }

  // Takes gradients of decayed queries or keys back through their factors.
  template <bool Adds = true>
  FOVEAL_DEVICE void take(Reader reader, Terms& terms, int group, const Decayed& tokens,
                          const float* d_decayed) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* const d_pair = d_decayed + 2 * row;
      const auto term = [&](int side) {
        return tokens.factors[2 * row + side] * d_pair[side] *
               tile::unpack<BFloat16>(tokens.raw[reader][row], side);
      };
      terms.words[2 * reader + row] =
          Shared::kFine ? arch::pack<BFloat16>(term(0), term(1))
                        : arch::multiply_pairs<BFloat16>(
                              (reader == kByQuery ? tokens.queries : tokens.keys)[row],
                              arch::pack<BFloat16>(d_pair[0], d_pair[1]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& sum = reads_[reader].values[4 * group + i];
      sum =
          Adds ? arch::fma(tokens.factors[i], d_decayed[i], sum) : tokens.factors[i] * d_decayed[i];
    }
  }

  template <bool Adds = true>
  FOVEAL_DEVICE Terms take_both(int group, const Decayed& tokens, const float* d_queries,
                                const float* d_keys) {
    Terms terms;
    take<Adds>(kByQuery, terms, group, tokens, d_queries);
    take<Adds>(kByKey, terms, group, tokens, d_keys);
    return terms;
  }

  FOVEAL_DEVICE Terms take_keys(int group, const Decayed& tokens, const float* d_keys) {
    Terms terms;
    take(kByKey, terms, group, tokens, d_keys);
    return terms;
  }

  // Products of 16 tokens would need their operands copied into runs of registers.
  FOVEAL_DEVICE static void add_product_8(float* sums, const std::uint32_t* left,
                                          std::uint32_t right) {
    arch::mma_k8<BFloat16>(sums, left[0], left[1], right);
  }

  // An earlier token has no terms of queries.
  template <Side Of>
  FOVEAL_DEVICE static void add_terms(float* sums, const Terms& terms, std::uint32_t weights) {
    if constexpr (Of == kLater) add_product_8(sums, terms.words, weights);
    add_product_8(sums, terms.words + 2, weights);
  }

  // Gives each gate the terms of the tokens beyond it, from the far end to the border. With
  // `Whole`, `beyond` ends as the sum of them all.
  template <Side Of, bool Whole = false, int Groups>
  FOVEAL_DEVICE void spread(const Terms (&terms)[Groups], int first, float (&beyond)[4]) {
#pragma unroll
    for (int step = 0; step < Groups; ++step) {
      const int i = Of == kLater ? Groups - 1 - step : step;
      float* const sums = d_gates_.values + 4 * (first + i);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (step > 0) sums[j] += beyond[j];
      add_terms<Of>(sums, terms[i], sides().words[2 * Of + 1]);
      if (Whole || step + 1 < Groups) add_terms<Of>(beyond, terms[i], arch::pack<BFloat16>(1, 1));
    }
  }

  template <Side Of, int Groups>
  FOVEAL_DEVICE void spread(const Terms (&terms)[Groups], int first) {
    float beyond[4]{};
    spread<Of>(terms, first, beyond);
  }

  // A thread's activated gates, where it and its partner in the other half find them.
  [[nodiscard]] FOVEAL_DEVICE GateWords* shared_gates(int half) const {
    GateWords* all = params_.activated_gates + arch::block_index() * kBlockGateWords;
    if constexpr (Shared::kRoomy) all = shared_.panels.activated_gates;
    return all + (half * kHalfWarps + seat_.column) * kBlocks * tile::kWarpThreads + lane_;
  }

  FOVEAL_DEVICE void share_gates(const GateSlab& gates) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto& words = gates.steps[block];
      shared_gates(seat_.half)[block * tile::kWarpThreads] = {
          {words[0], words[1], words[2], words[3]}};
    }
    arch::named_barrier_sync(1 + seat_.column, kHalves * tile::kWarpThreads);
  }

  [[nodiscard]] FOVEAL_DEVICE GateWords load_gates(int half, int block) const {
    return shared_gates(half)[block * tile::kWarpThreads];
  }

  // The paths from S to this half's tokens, and on to E. `others` is the sum of the other half's
  // gates.
  FOVEAL_DEVICE void add_from_state(const float (&others)[2], const float (&through)[2]) {
    const bool is_later = seat_.half > 0;
    float passed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) passed[i] = is_later ? others[i / 2] : 0;
    Terms terms[kGroups];
    sweep<kLater, kBlocks>(seat_.half, 0, passed, [&](int block, const Decayed* groups) {
#pragma unroll
      for (int group = 2 * block; group < 2 * block + 2; ++group) {
        scale_group(reads_[kByQuery], group, shared_.scales[kByQuery], seat_);
        scale_group(reads_[kByKey], group, shared_.scales[kByKey], seat_);
        terms[group] =
            take_both<false>(group, groups[group % 2], reads_[kByQuery].values + 4 * group,
                             reads_[kByKey].values + 4 * group);
      }
    });
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float paths = through[row] * arch::exp2(passed[2 * row] + (is_later ? 0 : others[row]));
      d_gates_.update_row(row, [&](float /*unset*/) { return paths; });
    }
    spread_across<kLater>(terms);
  }

  // The paths from this half's tokens to E.
  FOVEAL_DEVICE void add_to_state(const float (&others)[2], const Slab& writes) {
    float passed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) passed[i] = seat_.half > 0 ? 0 : others[i / 2];
    Terms terms[kGroups];
    sweep<kEarlier, kBlocks>(seat_.half, 0, passed, [&](int block, const Decayed* groups) {
#pragma unroll
      for (int group = 2 * block; group < 2 * block + 2; ++group)
        terms[group] = take_keys(group, groups[group % 2], writes.values + 4 * group);
    });
    spread_across<kEarlier>(terms);
  }

  // As `spread`, for paths that go on through the other half if that lies on their side.
  template <Side Of>
  FOVEAL_DEVICE void spread_across(const Terms (&terms)[kGroups]) {
    float all[4]{};
    spread<Of, true>(terms, 0, all);
    const int row = lane_ % tile::kRowLanes;
    if (seat_.half == (Of == kLater ? 1 : 0) && row < tile::kThreadRows)
      shared_.crossing_paths[seat_.half][seat_.channel(row)] = row == 0 ? all[0] : all[2];
  }

  // The later side of level 16 or 32: this half's `Blocks` blocks from `first`. Returns the last
  // one's decayed readers.
  template <int Blocks>
  FOVEAL_DEVICE Readers add_later(int first, const Readers (&earlier)[Blocks], int first_square) {
    Readers last;
    Terms terms[2 * Blocks];
    float passed[4]{};
    sweep<kLater, Blocks>(seat_.half, first, passed, [&](int i, const Decayed* groups) {
      TokenMatrix sums[2]{};
#pragma unroll
      for (int n = 0; n < 2 * Blocks; ++n) {
        const int reader = n % 2;
        add_product<Form::transposed>(sums[reader].values, earlier[n / 2].words[kByKey],
                                      shared_.pairs[reader][first_square + Blocks * i + n / 2],
                                      lane_);
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        terms[2 * i + side] =
            take_both(2 * (first + i) + side, groups[side], sums[kByQuery].values + 4 * side,
                      sums[kByKey].values + 4 * side);
      }
      last = readers_of(groups);
    });
    spread<kLater>(terms, 2 * first);
    return last;
  }

  // An earlier block's side of level 16 or 32.
  template <int Blocks>
  FOVEAL_DEVICE void add_earlier(Terms* terms, int block, const Decayed* groups,
                                 const Readers (&later)[Blocks], int first_square) {
    TokenMatrix sum{};
#pragma unroll
    for (int n = 0; n < 2 * Blocks; ++n) {
      const int reader = n % 2;
      add_product<Form::plain>(sum.values, later[n / 2].words[reader],
                               shared_.pairs[reader][first_square + Blocks * (n / 2) + block],
                               lane_);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side)
      terms[2 * block + side] = take_keys(2 * block + side, groups[side], sum.values + 4 * side);
  }

  // Level 32. Each half works out the other's operands for itself.
  FOVEAL_DEVICE void add_across() {
    Readers others[kBlocks];
    if (seat_.half > 0) {
      decay<kEarlier>(others, 0);
      add_later(0, others, kFirstAcross);
      return;
    }
    decay<kLater>(others, 1);
    Terms terms[kGroups];
    float passed[4]{};
    sweep<kEarlier, kBlocks>(0, 0, passed, [&](int block, const Decayed* groups) {
      add_earlier(terms, block, groups, others, kFirstAcross);
    });
    spread<kEarlier>(terms, 0);
  }

  // Level 16.
  FOVEAL_DEVICE void add_blocks() {
    const int square = square_within(seat_.half, 1, 0);
    Terms terms[2];
    float passed[4]{};
    sweep<kEarlier, 1>(seat_.half, 0, passed, [&](int block, const Decayed* groups) {
      const Readers later = add_later<1>(1, {readers_of(groups)}, square);
      add_earlier<1>(terms, block, groups, {later}, square);
    });
    spread<kEarlier>(terms, 0);
  }

  // 8 by 8 pairs of each reader, as right operands: as the later token sees them, and the earlier.
  struct Pairs {
    std::uint32_t from_later[2];
    std::uint32_t from_earlier[2];
  };

  FOVEAL_DEVICE void add_within(int block) {
    Fragment rows[2];
    Fragment columns[2];
#pragma unroll
    for (int reader = 0; reader < 2; ++reader) {
      const TokenSquare& square = shared_.pairs[reader][square_within(seat_.half, block, block)];
      load_right<Form::transposed>(rows[reader], lane_row<Form::transposed>(square, lane_));
      load_right<Form::plain>(columns[reader], lane_row<Form::plain>(square, lane_));
    }
    const auto pairs = [&](int later, int earlier) {
      return Pairs{{rows[0][2 * later + earlier], rows[1][2 * later + earlier]},
                   {columns[0][2 * earlier + later], columns[1][2 * earlier + later]}};
    };
    const Readers readers = load_readers<kLater>(seat_.half, block);
    const GateWords gates = load_gates(seat_.half, block);
    add_halves(2 * block, readers, gates, pairs(1, 0));
#pragma unroll
    for (int i = 0; i < 2; ++i) add_own_scores(2 * block + i, readers, pairs(i, i));
#pragma unroll 1
    for (int level = 0; level < 3; ++level) {
      const arch::Bytes16 constants = shared_.levels[level][lane_];
#pragma unroll
      for (int i = 0; i < 2; ++i) add_level(2 * block + i, readers, gates, pairs(i, i), constants);
    }
  }

  // Level 8.
  FOVEAL_DEVICE void add_halves(int first, const Readers& readers, const GateWords& gates,
                                const Pairs& pairs) {
    const auto on = [&](Side side, int group) {
      float exponents[4]{};
      add_gates(exponents, gates, group, sides().words[2 * side]);
      return decayed(readers, group, exponents);
    };
    const Decayed earlier = on(kEarlier, first);
    const Decayed later = on(kLater, first + 1);
    float reads[2][4]{};
    float writes[4]{};
#pragma unroll
    for (int reader = 0; reader < 2; ++reader)
      add_product_8(reads[reader], earlier.keys, pairs.from_later[reader]);
    add_product_8(writes, later.queries, pairs.from_earlier[kByQuery]);
    add_product_8(writes, later.keys, pairs.from_earlier[kByKey]);
    spread<kLater>({take_both(first + 1, later, reads[kByQuery], reads[kByKey])}, first + 1);
    spread<kEarlier>({take_keys(first, earlier, writes)}, first);
  }

  // Each token with itself.
  FOVEAL_DEVICE void add_own_scores(int group, const Readers& readers, const Pairs& pairs) {
    const std::uint32_t scores = pairs.from_later[kByQuery] & diagonal_mask();
#pragma unroll
    for (int reader = 0; reader < 2; ++reader) {
      add_product_8(reads_[reader].values + 4 * group, readers.words[1 - reader] + 2 * (group % 2),
                    scores);
    }
  }

  // Level 1, 2 or 4, where one product serves both sides.
  FOVEAL_DEVICE void add_level(int group, const Readers& readers, const GateWords& gates,
                               const Pairs& pairs, const arch::Bytes16& constants) {
    const auto [to_exponents, to_gates, as_later, as_earlier] = constants.words;
    float exponents[4]{};
    add_gates(exponents, gates, group, to_exponents);
    const Decayed tokens = decayed(readers, group, exponents);
    float d_queries[4]{};
    float d_keys[4]{};
    add_product_8(d_queries, tokens.keys, pairs.from_later[kByQuery] & as_later);
    add_product_8(d_keys, tokens.queries, pairs.from_earlier[kByQuery] & as_earlier);
    add_product_8(
        d_keys, tokens.keys,
        (pairs.from_later[kByKey] & as_later) | (pairs.from_earlier[kByKey] & as_earlier));
    add_terms<kLater>(d_gates_.values + 4 * group, take_both(group, tokens, d_queries, d_keys),
                      to_gates);
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t diagonal_mask() const {
    const int column = lane_ / tile::kRowLanes - 2 * (lane_ % tile::kRowLanes);
    return column == 0 || column == 1 ? 0xFFFFU << 16 * column : 0;
  }

  const GradientParams& params_;
  Shared& shared_;
  const Seat& seat_;
  int lane_;
  Slab* reads_ = nullptr;
  Slab d_gates_{};
};

}  // namespace foveal::gpu::delta::backward::chunked

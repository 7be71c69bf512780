// The convolution and its gradients for a strip of channels, a token at a time.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "cpu/short_conv_task.h"
#include "cpu/simd/delta_tokens.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

using StripRow = float[kConvStripChannels];

// `target` is filled to a whole number of vectors.
inline void read_strip(const ChannelRows& rows, int entry, int row, ConvStrip strip,
                       float* target) {
  with_typed(rows.data, rows.dtype, [&](const auto* data) {
    for (int at = 0; at < strip.channels; at += kLanes) {
      store(target + at, load_some(data + rows.offset(entry, row, strip.first_channel + at),
                                   rows.channel_stride, strip.channels - at));
    }
  });
}

// `vector_at(at)` gives the numbers from the strip's channel `at`.
template <class VectorAt>
FOVEAL_INLINE void write_strip(const ChannelRows& rows, int entry, int row, ConvStrip strip,
                               VectorAt vector_at) {
  with_typed(rows.data, rows.dtype, [&](auto* data) {
    for (int at = 0; at < strip.channels; at += kLanes) {
      store_some(data + rows.offset(entry, row, strip.first_channel + at), rows.channel_stride,
                 strip.channels - at, vector_at(at));
    }
  });
}

inline void clear_unowned(const ChannelRows& rows, const ConvTask& task) {
  for (std::size_t i = 0; i < task.unowned_count; ++i) {
    write_strip(rows, 0, task.unowned_tokens[i], task.strip, [](int /*at*/) { return Floats{}; });
  }
}

// The rows of the latest few tokens. Tokens count from a sequence's first, and may be negative.
struct LatestRows {
  static_assert((kMaxConvWidth & (kMaxConvWidth - 1)) == 0);

  StripRow rows[kMaxConvWidth];

  float* operator[](int token) { return rows[token & (kMaxConvWidth - 1)]; }
  void clear(int token) { std::memset((*this)[token], 0, sizeof(StripRow)); }
};

// A strip's weights, and the inputs that they meet.
class ConvWindow {
 public:
  ConvWindow(const ShortConvProblem& problem, ConvStrip strip) : problem_(&problem), strip_(strip) {
    for (int column = 0; column < problem.width; ++column) {
      read_strip(problem.weight, 0, column, strip, terms_.of[first_tap() + column]);
    }
    if (problem.bias.present()) read_strip(problem.bias, 0, 0, strip, terms_.of[kBiasTerm]);
  }

  [[nodiscard]] int first_tap() const { return kMaxConvWidth - problem_->width; }

  // Leaves the window with the tokens before the piece.
  void start(const ConvPiece& piece) {
    for (int token = piece.begin - kMaxConvWidth; token < piece.begin; ++token) read(piece, token);
  }

  void read(const ConvPiece& piece, int token) {
    const ShortConvProblem& problem = *problem_;
    const int column = problem.state_columns + token;
    if (token >= 0) {
      read_strip(problem.x, piece.entry, piece.tokens.first + token, strip_, inputs_[token]);
    } else if (problem.initial_state.present() && piece.slot >= 0 && column >= 0) {
      read_strip(problem.initial_state, piece.slot, column, strip_, inputs_[token]);
    } else {
      inputs_.clear(token);
    }
  }

  float* input(int token) { return inputs_[token]; }
  [[nodiscard]] Floats term(int term, int at) const { return load(terms_.of[term] + at); }

  // What the activation gets, for the token that was read last.
  FOVEAL_INLINE Floats sum(int token, int at) {
    Floats sum = term(kBiasTerm, at);
    for (int tap = first_tap(); tap < kMaxConvWidth; ++tap) {
      sum += term(tap, at) * load(inputs_[token - kConvHistory + tap] + at);
    }
    return sum;
  }

 private:
  const ShortConvProblem* problem_;
  ConvStrip strip_;
  ConvTerms terms_{};
  LatestRows inputs_;
};

inline void short_conv(const ShortConvProblem& problem, const ConvTask& task) {
  ConvWindow window(problem, task.strip);
  for (const ConvPiece* piece = task.pieces; piece != task.pieces + task.piece_count; ++piece) {
    window.start(*piece);
    for (int token = piece->begin; token < piece->end; ++token) {
      window.read(*piece, token);
      write_strip(problem.out, piece->entry, piece->tokens.first + token, task.strip, [&](int at) {
        const Floats sum = window.sum(token, at);
        return problem.silu ? sum * sigmoid(sum) : sum;
      });
    }
    if (!problem.final_state.present() || piece->slot < 0) continue;
    for (int column = 0; column < problem.state_columns; ++column) {
      const int token = piece->tokens.count - problem.state_columns + column;
      if (token >= piece->end) window.read(*piece, token);
      write_strip(problem.final_state, piece->slot, column, task.strip,
                  [&](int at) { return load(window.input(token) + at); });
    }
  }
  clear_unowned(problem.out, task);
}

class ConvBackward {
 public:
  ConvBackward(const ShortConvBackwardProblem& problem, ConvStrip strip, ConvTerms& sums)
      : problem_(&problem), strip_(strip), window_(problem.conv, strip), sums_(&sums) {}

  // An input's gradient is whole kConvHistory tokens later, so the walk goes past the piece's end.
  void run(const ConvPiece& piece) {
    window_.start(piece);
    std::memset(&d_sums_, 0, sizeof(d_sums_));
    const int first_written = piece.leads ? -problem_->conv.state_columns : piece.begin;
    for (int token = piece.begin - 1; token < piece.end + kConvHistory; ++token) {
      if (token >= piece.begin && token < piece.tokens.count) {
        differentiate(piece, token);
      } else {
        d_sums_.clear(token);
      }
      if (token - kConvHistory >= first_written) write(piece, token - kConvHistory);
    }
  }

 private:
  void differentiate(const ConvPiece& piece, int token) {
    window_.read(piece, token);
    float* const d_sums = d_sums_[token];
    read_strip(problem_->d_out, piece.entry, piece.tokens.first + token, strip_, d_sums);
    for (int at = 0; at < strip_.channels; at += kLanes) {
      Floats d_sum = load(d_sums + at);
      if (problem_->conv.silu) {
        const Floats sum = window_.sum(token, at);
        const Floats gate = sigmoid(sum);
        d_sum *= gate + gate * sum * (1 - gate);
        store(d_sums + at, d_sum);
      }
      if (token >= piece.end) continue;
      for (int term = window_.first_tap(); term < kConvTerms; ++term) {
        const Floats factor =
            term == kBiasTerm ? splat(1) : load(window_.input(token - kConvHistory + term) + at);
        store(sums_->of[term] + at, load(sums_->of[term] + at) + d_sum * factor);
      }
    }
  }

  void write(const ConvPiece& piece, int token) {
    const ShortConvBackwardProblem& problem = *problem_;
    const int columns = problem.conv.state_columns;
    const int final_column = token - piece.tokens.count + columns;
    const bool is_kept = problem.d_final_state.present() && final_column >= 0;
    if (is_kept) read_strip(problem.d_final_state, piece.sequence, final_column, strip_, d_kept_);
    const auto gradient_at = [&](int at) {
      Floats gradient = is_kept ? load(d_kept_ + at) : Floats{};
      for (int tap = window_.first_tap(); tap < kMaxConvWidth; ++tap) {
        gradient += window_.term(tap, at) * load(d_sums_[token + kConvHistory - tap] + at);
      }
      return gradient;
    };
    if (token >= 0) {
      write_strip(problem.d_x, piece.entry, piece.tokens.first + token, strip_, gradient_at);
    } else if (problem.d_initial_state.present()) {
      write_strip(problem.d_initial_state, piece.sequence, columns + token, strip_, gradient_at);
    }
  }

  const ShortConvBackwardProblem* problem_;
  ConvStrip strip_;
  ConvWindow window_;
  ConvTerms* sums_;
  LatestRows d_sums_;
  StripRow d_kept_;
};

inline void short_conv_backward(const ShortConvBackwardProblem& problem, const ConvTask& task,
                                ConvTerms& sums) {
  ConvBackward backward(problem, task.strip, sums);
  for (std::size_t i = 0; i < task.piece_count; ++i) backward.run(task.pieces[i]);
  clear_unowned(problem.d_x, task);
}

inline void store_conv_sums(const ShortConvBackwardProblem& problem, const ConvStrip& strip,
                            const ConvTerms* sums, int runs) {
  const auto store_term = [&](const ChannelRows& rows, int row, int term) {
    write_strip(rows, 0, row, strip, [&](int at) {
      Floats total{};
      for (int run = 0; run < runs; ++run) total += load(sums[run].of[term] + at);
      return total;
    });
  };
  const int width = problem.conv.width;
  for (int column = 0; column < width; ++column) {
    store_term(problem.d_weight, column, kMaxConvWidth - width + column);
  }
  if (problem.d_bias.present()) store_term(problem.d_bias, 0, kBiasTerm);
}

}  // namespace foveal::cpu::FOVEAL_ISA

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/extend_problem.h"
#include "core/views.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace foveal::cpu {
namespace {

using Channels = std::array<float, kMaxHeadSize>;

// The kernels convert whole groups of channels, so a part of a row passes through room for all.
class Converter {
 public:
  Channels load(const Rows& row, int width) {
    std::memcpy(elements_.data(), row.data, bytes(row, width));
    Channels channels{};
    kernels_->load_row({elements_.data(), row.dtype, {}}, {}, width, channels.data());
    return channels;
  }

  void store(const Rows& row, int width, const Channels& channels) {
    kernels_->store_row({elements_.data(), row.dtype, {}}, {}, width, channels.data());
    std::memcpy(row.data, elements_.data(), bytes(row, width));
  }

  static std::size_t bytes(const Rows& row, int width) {
    return static_cast<std::size_t>(width) * size_of(row.dtype);
  }

 private:
  const Kernels* kernels_ = &chosen_kernels();
  Channels elements_{};  // of any type
};

Rows row_at(const Rows& rows, std::int64_t offset) {
  return {static_cast<std::byte*>(rows.data) + offset * size_of(rows.dtype), rows.dtype, {}};
}

void move_row(const ExtendProblem& problem, const RowMove& move, Converter& converter) {
  const Rows source = row_at(*move.source, move.source_offset);
  const Rows target = row_at(*move.target, move.target_offset);
  std::memcpy(target.data, source.data, Converter::bytes(source, problem.head_dim));
  if (move.pairs == 0) return;

  const Rotation& rotation = problem.rotation;
  const auto entries_of = [&](const Rows& table) {
    return converter.load(row_at(table, move.position * table.strides.token), move.pairs);
  };
  const Channels cos = entries_of(rotation.cos);
  const Channels sin = entries_of(rotation.sin);
  Channels row = converter.load(source, 2 * move.pairs);
  for (int pair = 0; pair < move.pairs; ++pair) {
    Rotation::turn(row[rotation.channel(pair, 0)], row[rotation.channel(pair, 1)], cos[pair],
                   sin[pair]);
  }
  converter.store(target, 2 * move.pairs, row);
}

}  // namespace

// On one thread, since sequences may share a row of the cache.
void extend_cache(const ExtendProblem& problem) {
  Converter converter;
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    problem.new_lengths[sequence] = problem.new_length(sequence);
    for (int index = 0; index < problem.moves(); ++index) {
      move_row(problem, problem.move(sequence, index), converter);
    }
  }
}

}  // namespace foveal::cpu

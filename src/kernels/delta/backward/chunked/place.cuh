// A block's way through the work. It takes every so-many-th record and key head, and within those
// each value head of the group, and each part of the keys. One warp works out each place and its
// addresses for all the others.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/delta_saved.h"
#include "core/views.h"
#include "kernels/delta/backward/chunked/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

struct RecordTokens {
  int batch = 0;
  TokenRange tokens{};  // none in a gap between sequences
};

FOVEAL_DEVICE RecordTokens tokens_of_record(const GradientParams& params, int record) {
  const DeltaProblem& problem = params.problem.forward;
  int sequence = problem.packed() ? 0 : record / params.batch_records;
#pragma unroll 1
  for (int high = problem.packed() ? problem.sequences : 0; high - sequence > 1;) {
    const int middle = sequence + (high - sequence) / 2;
    const int first = problem.cu_seqlens.clamped(middle, 0, problem.tokens);
    (first_record(problem, middle, first) <= record ? sequence : high) = middle;
  }
  const TokenRange all = problem.tokens_of(sequence);
  const std::int64_t before = (record - first_record(problem, sequence, all.first)) * kTokens;
  if (before < 0 || before >= all.count) return {};
  return {problem.batch_of(sequence),
          {all.first + static_cast<int>(before),
           std::min(all.count - static_cast<int>(before), int{kTokens})}};
}

// A place's rows of an array.
struct alignas(16) Span {
  char* data;
  std::uint32_t row_bytes;
  std::uint16_t rows;
  std::uint16_t chunks;
};

// What a place's work depends on, in one word.
struct Course {
  std::uint32_t tokens : 8 = 0;  // 0 once the work is done
  std::uint32_t part : 8 = 0;
  std::uint32_t is_first_head : 1 = 0;
  std::uint32_t is_last_head : 1 = 0;
  std::uint32_t is_last_part : 1 = 0;
  // The norms need every channel, so a wide head's first part comes again, only to be stored.
  std::uint32_t revisits : 1 = 0;
  std::uint32_t unused : 12 = 0;

  [[nodiscard]] FOVEAL_DEVICE bool has_values() const { return tokens > 0 && !revisits; }
  [[nodiscard]] FOVEAL_DEVICE bool finishes() const {
    return is_last_head && (is_last_part || revisits);
  }
};

struct alignas(16) Place {
  int turn = 0;  // counts the block's records and key heads
  int record = 0;
  int head = 0;
  Course course{};
};

struct Itinerary {
  static constexpr int kPlaces = 4;  // the last, the present and the next

  Place places[kPlaces];
  Span spans[kPlaces][kArrays];
  ArrayLayout arrays[kArrays];
  RecordTokens turns[tile::kWarpThreads];  // a lane looks up each

  FOVEAL_DEVICE const Place& place(int step) const { return places[step & (kPlaces - 1)]; }

  // A whole warp calls it.
  FOVEAL_DEVICE Course course(int step) const {
    const std::uint32_t word = arch::load_shared(&place(step)).words[offsetof(Place, course) / 4];
    return std::bit_cast<Course>(tile::uniform(static_cast<int>(word)));
  }

  FOVEAL_DEVICE const Span& span(int step, int array) const {
    return spans[step & (kPlaces - 1)][array];
  }
};

class Planner {
 public:
  FOVEAL_DEVICE Planner(const GradientParams& params, Itinerary& itinerary)
      : params_(params), itinerary_(itinerary) {}

  FOVEAL_DEVICE void set_up() {
    if (lane_ < kArrays) itinerary_.arrays[lane_] = params_.arrays[lane_];
    if (lane_ == 0)
      itinerary_.places[Itinerary::kPlaces - 1] = {.turn = -1, .course = {.revisits = 1}};
    arch::sync_warp();
  }

  FOVEAL_DEVICE void plan(int step) {
    Place place = itinerary_.place(step - 1);
    place.turn = tile::uniform(place.turn);
    place.course = itinerary_.course(step - 1);
    advance(place);
    if (lane_ == 0) itinerary_.places[step & (Itinerary::kPlaces - 1)] = place;
    if (place.course.tokens > 0 && lane_ < kArrays)
      itinerary_.spans[step & (Itinerary::kPlaces - 1)][lane_] = span_of(place);
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int item_of(int turn) const {
    return arch::block_index() + turn * arch::block_count();
  }

  [[nodiscard]] FOVEAL_DEVICE int key_head_of(const Place& place) const {
    return item_of(place.turn) - place.record * params_.heads.value();
  }

  FOVEAL_DEVICE void advance(Place& place) {
    Course& course = place.course;
    if (course.revisits || (course.is_last_head && params_.parts == 1)) {
      place = next_turn(place.turn);
    } else if (!course.is_last_part) {
      ++course.part;
    } else {
      place.head += course.is_last_head ? 0 : 1;
      course = {.tokens = course.tokens, .revisits = course.is_last_head};
    }
    course.is_last_head = place.head + 1 == (key_head_of(place) + 1) * params_.group;
    course.is_last_part = course.part + 1 == params_.parts;
  }

  FOVEAL_DEVICE Place next_turn(int turn) {
    const int items = params_.records * params_.heads.value();
#pragma unroll 1
    while (item_of(++turn) < items) {
      if (turn % tile::kWarpThreads == 0) [[unlikely]] {
        arch::sync_warp();
        if (const int item = item_of(turn + lane_); item < items)
          itinerary_.turns[lane_] = tokens_of_record(params_, item / params_.heads);
        arch::sync_warp();
      }
      const int tokens = tile::uniform(itinerary_.turns[turn % tile::kWarpThreads].tokens.count);
      if (tokens == 0) continue;
      return {.turn = turn,
              .record = item_of(turn) / params_.heads,
              .head = item_of(turn) % params_.heads * params_.group,
              .course = {.tokens = static_cast<std::uint32_t>(tokens), .is_first_head = 1}};
    }
    return {};
  }

  [[nodiscard]] FOVEAL_DEVICE Span span_of(const Place& place) const {
    const ArrayLayout& array = itinerary_.arrays[lane_];
    const RecordTokens& record = itinerary_.turns[place.turn % tile::kWarpThreads];
    const bool by_token = array.record_rows == 0;
    const int first_chunk = place.course.part * array.part_chunks;
    const std::int64_t offset =
        (by_token ? record.batch : place.record) * array.outer_bytes +
        (array.has_key_heads ? key_head_of(place) : place.head) * array.head_bytes +
        std::int64_t{by_token ? record.tokens.first : 0} * array.row_bytes +
        first_chunk * int{sizeof(arch::Bytes16)};
    // The scans write these two only for the chunks of 16 tokens that they take.
    const bool is_cut = lane_ == kUpdates || lane_ == kTokenFactors;
    const int chunks =
        is_cut ? array.chunks / kRecordChunks * ceil_div<int>(place.course.tokens, kChunkTokens)
               : array.chunks - first_chunk;
    return {array.data + offset, array.row_bytes,
            by_token ? static_cast<std::uint16_t>(place.course.tokens) : array.record_rows,
            static_cast<std::uint16_t>(chunks)};
  }

  const GradientParams& params_;
  Itinerary& itinerary_;
  int lane_ = tile::lane_index();
};

}  // namespace foveal::gpu::delta::backward::chunked

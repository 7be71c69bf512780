#include <array>
#include <vector>

#include "fixtures.h"

namespace foveal::test {
namespace {

constexpr ErrorKind kValue = ErrorKind::value;
constexpr ErrorKind kType = ErrorKind::type;
constexpr double kUntouched = 7;

// Each `expect` makes one change to good arguments, and also checks that nothing is written.
class AttentionErrors : public ApiTest {
 protected:
  void expect(const std::function<void(AttentionArgs&)>& change, ErrorKind kind,
              std::initializer_list<const char*> phrases, const Shape& shape = {}) {
    AttentionArgs args = make_args(shape);
    const Tensor out = args.out;
    fill(out, kUntouched);
    change(args);
    expect_error([&] { attention(args); }, kind, phrases);
    for (const double value : values_of(out)) ASSERT_EQ(value, kUntouched);
  }

  void expect_for_offsets(const Index& offsets, std::initializer_list<const char*> phrases) {
    expect([&](auto& a) { pack_keys(a, offsets); }, kValue, phrases);
  }
};

TEST_F(AttentionErrors, Shapes) {
  expect([](auto& a) { a.q.rank = 3; }, kValue, {"q has shape [2, 5, 4]", "cu_seqlens_q"});
  expect([](auto& a) { a.k.rank = 9; }, kValue, {"k has rank 9", "0 to 6"});
  expect([](auto& a) { a.v.rank = 0; }, kValue, {"v has shape []", "rank 4"});
  expect([](auto& a) { a.k.shape[1] = -7; }, kValue, {"k has shape [2, -7, 2, 16]", "negative"});
  expect([](auto& a) { a.v.shape[1] = 6; }, kValue, {"v has shape [2, 6, 2, 16]", "[2, 7, 2, 16]"});
  expect([](auto& a) { a.k.shape[3] = 8; }, kValue, {"k has head size 8", "16"});
  expect([](auto& a) { a.out.shape[1] = 4; }, kValue, {"out has shape [2, 4, 4, 16]", "[2, 5, 4"});
  expect([&](auto& a) { a.lse = poisoned({2, 4, 5}); }, kValue, {"lse has shape", "[2, 5, 4]"});
  expect([](auto& a) { a.k.shape[0] = a.v.shape[0] = 1; }, kValue,
         {"k has a batch of 1", "2, as q"});
  expect([&](auto& a) { a.sinks = gaussian({2}); }, kValue, {"sinks has shape [2]", "[4]"});
}

TEST_F(AttentionErrors, BlockMasks) {
  // Five queries and seven keys make three rows and two columns of these blocks.
  const auto expect_for = [&](BlockMask mask, std::initializer_list<const char*> phrases) {
    mask.block_rows = 2;
    mask.block_keys = 4;
    expect([&](auto& a) { a.block_mask = mask; }, kValue, phrases);
  };
  const Tensor lists = filled({1, 1, 3, 2}, 1, DType::int32);
  expect_for({}, {"neither keep nor indices"});
  expect_for({.keep = filled({1, 1, 3, 3}, 1, DType::boolean)},
             {"keep has shape [1, 1, 3, 3]", "end with 2"});
  expect_for({.indices = filled({1, 3, 3, 1}, 0, DType::int32)}, {"indices has shape", "4 or 1"});
  expect_for({.indices = filled({1, 1, 3, 1}, 2, DType::int32)},
             {"indices[0, 0, 0, 0] is 2", "below 2"});
  expect_for({.indices = lists, .counts = filled({1, 1, 3}, 3, DType::int32)},
             {"counts[0, 0, 0] is 3"});
  expect_for({.indices = lists, .kv_block_sizes = integers({4, 5})}, {"kv_block_sizes[1] is 5"});
  expect_for({.indices = integers({0, 1}), .indptr = integers({0, 2, 1, 2})}, {"indptr[2] is 1"});
  expect_for({.indices = integers({0, 2}), .indptr = integers({0, 1, 1, 2})}, {"indices[1] is 2"});
  expect([&](auto& a) { a.block_mask = {.block_rows = 0, .indices = lists}; }, kValue,
         {"block is (0, 64)"});
}

TEST_F(AttentionErrors, Float8) {
  constexpr Shape kE4M3{.dtype = DType::float8_e4m3};
  expect([](auto& a) { a.k.dtype = DType::float8_e5m2; }, kType, {"k has dtype float8_e5m2"},
         kE4M3);
  expect([&](auto& a) { a.k_scale = gaussian({4, 1}); }, kValue, {"k_scale has shape [4, 1]"},
         kE4M3);
  expect([&](auto& a) { a.v_scale = gaussian({7, 2, 1}); }, kValue, {"v_scale", "tokens"}, kE4M3);
  expect([&](auto& a) { a.q_scale = gaussian({}); }, kType, {"q has a scale and dtype float32"});
}

TEST_F(AttentionErrors, Heads) {
  const auto unchanged = [](auto&) {};
  expect(unchanged, kValue, {"q has 4 heads", "multiple of k's 3"}, {.kv_heads = 3});
  expect(unchanged, kValue, {"q has 4 heads", "k's 0"}, {.kv_heads = 0});
  expect(unchanged, kValue, {"q has head size 257", "1 to 256"}, {.head_dim = 257});
  expect(unchanged, kValue, {"q has head size 0"}, {.head_dim = 0});
  expect(unchanged, kValue, {"v has head size 264", "256"}, {.value_dim = 264});
}

TEST_F(AttentionErrors, TypesAndDevices) {
  expect([](auto& a) { a.q.dtype = DType::int32; }, kType,
         {"q has dtype int32", "float32, float16, bfloat16"});
  expect([](auto& a) { a.v.dtype = DType::float16; }, kType, {"v has dtype float16", "float32"});
  expect([](auto& a) { a.out.dtype = DType::boolean; }, kType, {"out has dtype bool"});
  expect([&](auto& a) { a.lse = poisoned({2, 5, 4}, DType::float16); }, kType, {"lse has dtype"});
  expect([&](auto& a) { a.kv_lens = gaussian({2}); }, kType, {"kv_lens", "int32 or int64"});
  expect([&](auto& a) { a.mask = filled({1, 1, 5, 7}, 1, DType::int32); }, kType, {"mask", "bool"});
  expect([](auto& a) { a.k.device = {DeviceKind::cuda, 1}; }, kValue,
         {"k is on device cuda:1", "cpu"});
  expect([](auto& a) { a.out.device.kind = DeviceKind::cuda; }, kValue,
         {"out is on device cuda:0"});
}

TEST_F(AttentionErrors, CudaTensorsInABuildWithoutCuda) {
  if (info().cuda) GTEST_SKIP() << "this build has CUDA";
  const auto move_to_gpu = [](AttentionArgs& a) {
    a.lse.reset();
    for (Tensor* tensor : {&a.q, &a.k, &a.v, &a.out}) tensor->device.kind = DeviceKind::cuda;
  };
  expect(move_to_gpu, ErrorKind::not_implemented, {"q is on device cuda:0", "no CUDA back end"});
}

TEST_F(AttentionErrors, Memory) {
  expect([](auto& a) { a.v.data = nullptr; }, kValue, {"v has shape", "null data"});
  expect([](auto& a) { a.k.data = static_cast<char*>(a.k.data) + 2; }, kValue,
         {"k starts", "4 bytes"});
  expect([](auto& a) { a.q = flipped(a.q, 3); }, kValue, {"q has strides [320, 64, 16, -1]"});
  expect([](auto& a) { a.k.strides[0] = INT64_MIN; }, kValue, {"k has shape", "address space"});
  expect([](auto& a) { a.out.strides[1] = 0; }, kValue, {"out has shape", "overlaps itself"});
  expect([](auto& a) { a.out.strides[2] = 8; }, kValue, {"out has shape", "overlaps itself"});
  expect([](auto& a) { a.q = a.out; }, kValue, {"out overlaps q"});
  expect([](auto& a) { a.lse = selected(a.out, 3, 15); }, kValue, {"out overlaps lse"});
  expect([](auto& a) { a.mask = sliced(transposed(a.out, 1, 2), 3, 0, 7); }, kValue,
         {"out overlaps mask"});
  const auto lengthen = [](AttentionArgs& a) {
    a.k.shape[1] = 1 << 30;
    a.k.strides[1] = 0;
  };
  expect(lengthen, kValue, {"k has 1073741824 tokens", "fewer than"});
}

TEST_F(AttentionErrors, Numbers) {
  expect([](auto& a) { a.scale = kNaN; }, kValue, {"scale is nan", "finite"});
  expect([](auto& a) { a.softcap = -1; }, kValue, {"softcap is -1", "positive"});
  expect([](auto& a) { a.softcap = kInf; }, kValue, {"softcap is inf"});
  expect([](auto& a) { a.window = {4, -2}; }, kValue, {"window is (4, -2)", "-1"});
  expect([](auto& a) { a.q_offset = INT64_MIN; }, kValue, {"q_offset is -9223372036854775808"});
}

TEST_F(AttentionErrors, Masks) {
  expect([&](auto& a) { a.mask = gaussian({5, 7}); }, kValue, {"mask has shape [5, 7]", "rank 4"});
  expect([&](auto& a) { a.mask = gaussian({1, 2, 5, 7}); }, kValue, {"mask", "[2, 4, 5, 7]"});
  expect([&](auto& a) { a.mask = gaussian({1, 1, 5, 0}); }, kValue, {"mask", "broadcast"});
  const auto pack_and_mask = [&](AttentionArgs& a) {
    pack_keys(a, {0, 3, 7});
    a.mask = gaussian({1, 1, 1, 1});
  };
  expect(pack_and_mask, kValue, {"mask is given with cu_seqlens_k"});
}

TEST_F(AttentionErrors, OffsetsAndLengths) {
  expect_for_offsets({}, {"cu_seqlens_k is empty"});
  expect_for_offsets({0, 7}, {"cu_seqlens_k has a batch of 1", "2"});
  expect_for_offsets({0, 5, 4}, {"cu_seqlens_k[2] is 4 after 5"});
  expect_for_offsets({-1, 3, 7}, {"cu_seqlens_k[0] is -1", "0 to 7"});
  expect_for_offsets({0, 3, (1LL << 32) + 7}, {"cu_seqlens_k[2] is 4294967303"});
  expect([&](auto& a) { pack_queries(a, {0, 2, 6}); }, kValue, {"cu_seqlens_q[2] is 6", "0 to 5"});
  expect([&](auto& a) { a.kv_lens = integers({}); }, kValue, {"kv_lens has shape [0]", "[2]"});
  expect([&](auto& a) { a.kv_lens = integers({7, 8}); }, kValue, {"kv_lens[1] is 8", "0 to 7"});
  expect([&](auto& a) { a.q_lens = integers({-1, 5}); }, kValue, {"q_lens[0] is -1", "0 to 5"});
  const auto pass_the_sequence = [&](AttentionArgs& a) {
    pack_keys(a, {0, 3, 7});
    a.kv_lens = integers({4, 4});
  };
  expect(pass_the_sequence, kValue, {"kv_lens[0] is 4", "0 to 3"});
}

TEST_F(AttentionErrors, States) {
  AttentionArgs args = make_args();
  const RowStatistics statistics = poisoned_statistics(args.out);
  expect_error([&] { attention_state(args, {statistics.row_max, statistics.row_max}); }, kValue,
               {"row_max overlaps row_sum"});
  args.sinks = gaussian({4});
  expect_error([&] { attention_state(args, statistics); }, kValue, {"sinks", "last merge"});
}

TEST_F(AttentionErrors, Settings) {
  expect_error([] { set_cpu_threads(0); }, kValue, {"thread count is 0", "1 to 1024"});
  const ScopedVariable instruction_set("FOVEAL_CPU_ISA", "mmx");
  expect([](auto&) {}, kValue, {"FOVEAL_CPU_ISA is 'mmx'", "baseline"});
}

class MergeErrors : public ApiTest {
 protected:
  using States = std::array<State, 2>;

  void expect(const std::function<void(MergeArgs&, States&)>& change, ErrorKind kind,
              std::initializer_list<const char*> phrases) {
    States states{State{gaussian({3, 2, 8}), gaussian({3, 2})},
                  State{gaussian({2, 3, 2, 8}), gaussian({2, 3, 2}), filled({2, 3, 2}, 1)}};
    const Tensor out = filled({3, 2, 8}, kUntouched);
    MergeArgs args{.states = states, .out = out};
    change(args, states);
    expect_error([&] { merge(args); }, kind, phrases);
    EXPECT_EQ(values_of(out), std::vector<double>(48, kUntouched));
  }
};

TEST_F(MergeErrors, Arguments) {
  expect([](auto& a, auto&) { a.states = {}; }, kValue, {"states is empty"});
  expect([](auto& a, auto&) { a.out.reset(); }, kValue, {"no output", "out, lse or statistics"});
  expect([&](auto& a, auto&) { a.out = poisoned({3, 8}); }, kValue, {"out has shape [3, 8]"});
  expect([&](auto& a, auto&) { a.out = poisoned({3, 2, 16}); }, kValue, {"out has", "[3, 2, 8]"});
  expect([&](auto& a, auto&) { a.sinks = gaussian({3}); }, kValue, {"sinks has shape [3]", "[2]"});
}

TEST_F(MergeErrors, States) {
  expect([](auto&, auto& s) { s[0].acc.rank = 2; }, kValue, {"states[0].acc has shape", "rank 3"});
  expect([](auto&, auto& s) { s[0].acc.shape[2] = 4; }, kValue, {"states[0].acc has head size 4"});
  expect([](auto&, auto& s) { s[1].acc.shape[1] = 2; }, kValue, {"states[1].acc", "[2, 3, 2, 8]"});
  expect([](auto&, auto& s) { s[1].row_sum = s[0].row_max; }, kValue, {"states[1].row_sum has"});
  expect([](auto&, auto& s) { s[0].row_max.dtype = DType::bfloat16; }, kType,
         {"states[0].row_max"});
  expect([](auto&, auto& s) { s[1].acc.device.kind = DeviceKind::cuda; }, kValue,
         {"states[1].acc is on device cuda:0"});
}

TEST_F(MergeErrors, InPlaceMustBeExact) {
  expect([](auto& a, auto& s) { a.out = flipped(s[0].acc, 0); }, kValue,
         {"out overlaps states[0].acc", "exactly the same view"});
  expect([](auto& a, auto& s) { a.out = transposed(selected(s[1].acc, 2, 0), 0, 1); }, kValue,
         {"out overlaps states[1].acc"});
}

using QuantizeErrors = ApiTest;

TEST_F(QuantizeErrors, LeaveTheOutputAlone) {
  const Tensor x = gaussian({5, 2, 8});
  const Tensor out = filled({5, 2, 8}, 7, DType::float8_e4m3);
  expect_error([&] { quantize({x, poisoned({5, 2, 8}), poisoned({})}); }, kType,
               {"out has dtype float32", "float8_e4m3"});
  expect_error([&] { quantize({x, out, poisoned({3, 1})}); }, kValue, {"scale has shape [3, 1]"});
  expect_error([&] { quantize({x, out, poisoned({5, 2, 1})}); }, kValue,
               {"scale has shape [5, 2, 1]", "tokens"});
  EXPECT_EQ(values_of(out), std::vector<double>(80, 7));
}

using VideoErrors = ApiTest;

TEST_F(VideoErrors, NoTilesAreChosen) {
  const AttentionArgs args = make_args({.queries = 64, .keys = 64});
  expect_error(
      [&] { video_sparse_attention({args.q, args.k, args.v, args.out, VideoShape{4, 4, 4}}); },
      kValue, {"neither topk nor blocks"});
}

TEST(TensorContiguous, IsRowMajorAndRefusesBadShapes) {
  const Tensor tensor =
      Tensor::contiguous(nullptr, DType::float16, {2, 3, 8}, {DeviceKind::cuda, 1});
  EXPECT_EQ(tensor.rank, 3);
  EXPECT_EQ(tensor.shape, (decltype(tensor.shape){2, 3, 8}));
  EXPECT_EQ(tensor.strides, (decltype(tensor.strides){24, 8, 1}));
  EXPECT_EQ(tensor.device.index, 1);

  const auto expect_refused = [](std::initializer_list<std::int64_t> shape, const char* phrase) {
    expect_error([&] { Tensor::contiguous(nullptr, DType::float32, shape); }, kValue, {phrase});
  };
  expect_refused({1, 1, 1, 1, 1, 1, 1}, "at most 6 axes");
  expect_refused({2, -1}, "shape is [2, -1]");
  expect_refused({1LL << 40, 1LL << 40}, "64 bits");
}

}  // namespace
}  // namespace foveal::test

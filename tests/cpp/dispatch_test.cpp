// What the API hands to the GPU back end. The "GPU" here is host memory, and runs nothing.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>

#include "delta_fixtures.h"
#include "fixtures.h"
#include "kernels/gpu.h"

namespace {

struct Record {
  int launches = 0;
  int index_reads = 0;
  int allocations = 0;
} record;

}  // namespace

// Kept out of line, or the compiler takes `free` after `new` for a mistake.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++record.allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace foveal::gpu {

bool serves(Device device) { return device.kind == DeviceKind::cuda; }

std::vector<std::int64_t> read_indices(const IndexVector& indices, int count, Device /*device*/,
                                       const Context& /*context*/) {
  ++record.index_reads;
  std::vector<std::int64_t> values(count);
  for (int i = 0; i < count; ++i) values[i] = indices[i];
  return values;
}

void raise_pending_errors(std::optional<Device> /*device*/) {}

void attention(const AttentionProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void merge(const MergeProblem& /*problem*/, const Context& /*context*/) { ++record.launches; }
void video_sparse_attention(const VideoProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void attention_backward(const BackwardProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void video_sparse_attention_backward(const VideoBackwardProblem& /*problem*/,
                                     const Context& /*context*/) {
  ++record.launches;
}
void quantize(const QuantizeProblem& /*problem*/, const Context& /*context*/) { ++record.launches; }
void delta_rule_backward(const DeltaBackwardProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void delta_rule(const DeltaProblem& /*problem*/, const Context& /*context*/) { ++record.launches; }
void paged_attention(const PagedProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void select_blocks(const SelectProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void select_tokens(const TokenProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void append_kv(const AppendProblem& /*problem*/, const Context& /*context*/) { ++record.launches; }
void extend_cache(const ExtendProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void latent_attention(const LatentProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void append_latent(const AppendLatentProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void short_conv(const ShortConvProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
void short_conv_backward(const ShortConvBackwardProblem& /*problem*/, const Context& /*context*/) {
  ++record.launches;
}
std::vector<std::string> kernel_names() { return {"a kernel"}; }
std::vector<std::string> describe_devices() { return {"a device"}; }

}  // namespace foveal::gpu

namespace foveal::test {
namespace {

class Dispatch : public ApiTest {
 protected:
  void SetUp() override { record = {}; }

  static Tensor on_gpu(Tensor tensor) {
    tensor.device.kind = DeviceKind::cuda;
    return tensor;
  }

  AttentionArgs gpu_args(const Shape& shape = {.dtype = DType::bfloat16}) {
    const AttentionArgs args = make_args(shape);
    return {on_gpu(args.q), on_gpu(args.k), on_gpu(args.v), on_gpu(args.out)};
  }

 private:
  ScopedVariable unchecked_{"FOVEAL_CHECK", "0"};
};

TEST_F(Dispatch, AGoodCallAllocatesNothing) {
  AttentionArgs args = gpu_args();
  args.lse = on_gpu(poisoned_scalars(args.out));
  args.mask = on_gpu(gaussian({1, 1, 5, 7}));
  args.kv_lens = on_gpu(integers({7, 3}));
  const State state{args.out, *args.lse};
  const std::array states{state, state};

  record = {};
  attention(args);
  merge({.states = states, .out = args.out});
  EXPECT_EQ(record.allocations, 0);
  EXPECT_EQ(record.launches, 2);
}

TEST_F(Dispatch, IndexValuesAreReadBackOnlyOnRequest) {
  AttentionArgs args = gpu_args();
  args.kv_lens = on_gpu(integers({7, 99}));
  attention(args);
  EXPECT_EQ(record.index_reads, 0);

  const ScopedVariable checked("FOVEAL_CHECK", "1");
  expect_error([&] { attention(args); }, ErrorKind::value, {"kv_lens[1] is 99"});
  EXPECT_EQ(record.index_reads, 1);
  EXPECT_EQ(record.launches, 1);
}

TEST_F(Dispatch, TheDeltaRuleNeitherAllocatesNorReadsSlotsUnlessAsked) {
  DeltaArrays make;
  DeltaRuleArgs args = make.make_args();
  for (Tensor* tensor : {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.out}) {
    *tensor = on_gpu(*tensor);
  }
  args.decay = {};
  args.initial_state = args.final_state = on_gpu(make.states(3));
  args.state_slots = on_gpu(integers({0, 3}));

  record = {};
  delta_rule(args);
  EXPECT_EQ(record.allocations, 0);
  EXPECT_EQ(record.index_reads, 0);

  const ScopedVariable checked("FOVEAL_CHECK", "1");
  expect_error([&] { delta_rule(args); }, ErrorKind::value, {"state_slots[1] is 3"});
  EXPECT_EQ(record.launches, 1);
}

TEST_F(Dispatch, TheDeltaRuleSavesAStateAndTheUpdatesForEachChunkAndHead) {
  DeltaArrays make;
  DeltaRuleArgs args = make.make_args({.tokens = 65, .value_dim = 24, .dtype = DType::float16});
  args.q = on_gpu(args.q);
  EXPECT_EQ(delta_saved_size(args), 4 * 2 * 32 * (16 + 64));
  args.beta = args.v;
  EXPECT_EQ(delta_saved_size(args), 0);
}

TEST_F(Dispatch, TheGpuGetsNoFloat32AndNoEmptyProblem) {
  expect_error([&] { attention(gpu_args({})); }, ErrorKind::type,
               {"q has dtype float32", "float16 or bfloat16"});
  attention(gpu_args({.queries = 0, .dtype = DType::float16}));
  EXPECT_EQ(record.launches, 0);
}

TEST_F(Dispatch, InfoDescribesTheBackEnd) {
  const Info described = info();
  EXPECT_TRUE(described.cuda);
  EXPECT_EQ(std::ranges::count(described.version, '.'), 2) << described.version;
  EXPECT_EQ(described.kernels, gpu::kernel_names());
  EXPECT_EQ(described.devices, gpu::describe_devices());
}

}  // namespace
}  // namespace foveal::test

#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>

#include "backward_fixtures.h"

namespace foveal::test {
namespace {

using Phrases = std::initializer_list<const char*>;

// Each test spoils one of two good calls.
class BackwardErrors : public BackwardTest<ApiTest> {
 protected:
  void SetUp() override {
    args = make_args({.dtype = DType::bfloat16});
    gradients = gradients_for(args);
    video = video_args({1, 64, 64}, 1, 1);
    video.grid = {4, 4, 4};
    video_gradients = gradients_for(video);
  }

  void refuses(ErrorKind kind, Phrases phrases) {
    refuses([&] { attention_backward(args, gradients); }, gradients.d_q, kind, phrases);
  }

  void video_refuses(ErrorKind kind, Phrases phrases) {
    refuses([&] { video_sparse_attention_backward(video, video_gradients); }, video_gradients.d_q,
            kind, phrases);
  }

  AttentionArgs args;
  AttentionGradients gradients;
  VideoSparseAttentionArgs video;
  VideoGradients video_gradients;

 private:
  void refuses(const std::function<void()>& call, const Tensor& d_q, ErrorKind kind,
               Phrases phrases) {
    expect_error(call, kind, phrases);
    EXPECT_TRUE(std::ranges::all_of(values_of(d_q), [](double x) { return std::isnan(x); }));
    SetUp();
  }
};

TEST_F(BackwardErrors, TheForwardResultsAndTheirGradients) {
  args.lse.reset();
  refuses(ErrorKind::value, {"lse is absent"});
  args.lse = gaussian({2, 4, 5});
  refuses(ErrorKind::value, {"lse has shape [2, 4, 5]", "[2, 5, 4]"});
  args.out = sliced(args.out, 1, 0, 4);
  refuses(ErrorKind::value, {"out has shape [2, 4, 4, 16]"});
  gradients.d_out = sliced(gradients.d_out, 3, 0, 8);
  refuses(ErrorKind::value, {"d_out has shape [2, 5, 4, 8]", "[2, 5, 4, 16]"});
  gradients.d_out = gaussian({2, 5, 4, 16});
  refuses(ErrorKind::type, {"d_out has dtype float32", "bfloat16"});
  gradients.d_out.strides[3] = 0;
  refuses(ErrorKind::value, {"d_out has strides", "contiguous"});
  gradients.d_lse = gaussian({2, 5, 4}, DType::bfloat16);
  refuses(ErrorKind::type, {"d_lse has dtype bfloat16", "float32"});
  gradients.d_out.device.kind = DeviceKind::cuda;
  refuses(ErrorKind::value, {"d_out is on device cuda:0"});
}

TEST_F(BackwardErrors, TheResults) {
  gradients.d_k = poisoned({2, 7, 4, 16}, DType::bfloat16);
  refuses(ErrorKind::value, {"d_k has shape [2, 7, 4, 16]", "[2, 7, 2, 16]"});
  gradients.d_q = poisoned({2, 5, 4, 16}, DType::float16);
  refuses(ErrorKind::type, {"d_q has dtype float16", "float32", "bfloat16"});
  gradients.d_v = poisoned({2, 7, 2, 16});
  refuses(ErrorKind::type, {"d_v has dtype float32", "as d_q is"});
  gradients.d_sinks = poisoned({4});
  refuses(ErrorKind::value, {"d_sinks is given", "only with sinks"});
  args.sinks = gaussian({4});
  gradients.d_sinks = flipped(poisoned({4}), 0);
  refuses(ErrorKind::value, {"d_sinks has strides [-1]", "contiguous"});
}

TEST_F(BackwardErrors, ResultsMustBeApartFromEverything) {
  gradients.d_v = gradients.d_k;
  refuses(ErrorKind::value, {"d_k overlaps d_v"});
  gradients.d_k = args.v;
  refuses(ErrorKind::value, {"d_k overlaps v"});
  gradients.d_out = gradients.d_q;
  refuses(ErrorKind::value, {"d_q overlaps d_out"});
  args.out = gradients.d_q;
  refuses(ErrorKind::value, {"d_q overlaps out"});
  gradients.d_k.strides[0] = 0;
  refuses(ErrorKind::value, {"d_k", "overlaps itself"});
  gradients.d_sinks = args.sinks = gaussian({4});
  refuses(ErrorKind::value, {"d_sinks overlaps sinks"});
}

TEST_F(BackwardErrors, TheForwardChecksHoldAndFp8IsRefused) {
  args.kv_lens = integers({7, 8});
  refuses(ErrorKind::value, {"kv_lens[1] is 8"});
  args.softcap = -1;
  refuses(ErrorKind::value, {"softcap is -1"});
  args.dropout = 1.5;
  refuses(ErrorKind::value, {"dropout is 1.5", "from 0 to 1"});
  args = make_args({.dtype = DType::float8_e4m3});
  refuses(ErrorKind::not_implemented, {"q has dtype float8_e4m3fn", "no backward pass"});
}

TEST_F(BackwardErrors, Video) {
  video.blocks.reset();
  video.topk = 1;
  video_refuses(ErrorKind::value, {"blocks is absent"});
  video.topk = 1;
  video_refuses(ErrorKind::value, {"topk is given"});
  video.lse.reset();
  video_refuses(ErrorKind::value, {"lse is absent"});
  video.blocks = filled({1, 1, 1, 1}, 1, DType::int32);
  video_refuses(ErrorKind::value, {"blocks[0, 0, 0, 0] is 1"});
  video_gradients.d_gate = poisoned({1, 64, 4, 16});
  video_refuses(ErrorKind::value, {"d_gate is given", "only with gate"});
  video.gate = gaussian({1, 1, 1, 16});
  video_gradients.d_gate = poisoned({1, 1, 1, 16});
  video_refuses(ErrorKind::value, {"d_gate has shape [1, 1, 1, 16]", "[1, 64, 4, 16]"});
  video.gate = video_gradients.d_gate = gaussian({1, 64, 4, 16});
  video_refuses(ErrorKind::value, {"d_gate overlaps gate"});
  video_gradients.d_k = poisoned({1, 64, 2, 16}, DType::float16);
  video_refuses(ErrorKind::type, {"d_k has dtype float16", "float32"});
}

}  // namespace
}  // namespace foveal::test

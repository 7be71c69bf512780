// One step of latent attention. It is compiled for each instruction set; see vector.h.
#include "cpu/latent_kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {
namespace {

constexpr int kHeads = LatentStep::kHeadStep;
constexpr int kKeys = LatentStep::kKeys;
constexpr int kAtOnce = 2;  // keys, or vectors of a value

using Scores = float[kHeads][kKeys];

void score(const LatentStep& step, int first_head, Scores& scores) {
  for (int key = 0; key < kKeys; key += kAtOnce) {
    Floats sums[kHeads * kAtOnce] = {};
    for (int at = 0; at < step.channels && key < step.live_keys; at += kLanes) {
      FOVEAL_UNROLL
      for (int i = 0; i < kHeads * kAtOnce; ++i) {
        sums[i] +=
            load(step.q[first_head + i / kAtOnce] + at) * load(step.keys[key + i % kAtOnce] + at);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kHeads * kAtOnce; ++i) {
      const float total = across_lanes(sums[i], [](Floats a, Floats b) { return a + b; })[0];
      const int own = key + i % kAtOnce;
      scores[i / kAtOnce][own] = own < step.live_keys ? total * step.scale : -kInfinity;
    }
  }
}

// Turns logits into weights. Returns the factor for the head's earlier values.
float weigh(LatentStep& step, int head, float (&logits)[kKeys]) {
  float largest = step.largest[head];
  for (const float logit : logits) largest = larger(logit, largest);
  const float shift = largest == -kInfinity ? 0 : largest;
  const float factor = exp_of(splat(step.largest[head] - shift))[0];
  for (int at = 0; at < kKeys; at += kLanes) store(logits + at, exp_of(load(logits + at) - shift));
  float sum = 0;
  for (const float weight : logits) sum += weight;
  step.largest[head] = largest;
  step.sum[head] = step.sum[head] * factor + sum;
  return factor;
}

void add_values(LatentStep& step, int first_head, const Scores& weights,
                const float (&factors)[kHeads]) {
  for (int at = 0; at < LatentStep::kValues; at += kAtOnce * kLanes) {
    Floats sums[kHeads * kAtOnce] = {};
    for (int key = 0; key < step.live_keys; ++key) {
      FOVEAL_UNROLL
      for (int i = 0; i < kHeads * kAtOnce; ++i)
        sums[i] += weights[i / kAtOnce][key] * load(step.keys[key] + at + i % kAtOnce * kLanes);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kHeads * kAtOnce; ++i) {
      float* const values = step.values[first_head + i / kAtOnce] + at + i % kAtOnce * kLanes;
      store(values, load(values) * factors[i / kAtOnce] + sums[i]);
    }
  }
}

}  // namespace

void attend_latents(LatentStep& step) {
  for (int first = 0; first < step.heads; first += kHeads) {
    Scores scores;
    float factors[kHeads];
    score(step, first, scores);
    for (int i = 0; i < kHeads; ++i) factors[i] = weigh(step, first + i, scores[i]);
    add_values(step, first, scores, factors);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA

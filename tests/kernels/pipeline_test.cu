#include "device.h"
#include "pipeline.cuh"

namespace foveal::testing {
namespace {

using Pipeline = KernelTest;

TEST_F(Pipeline, CopiesFeedProductsThroughARing) {
  EXPECT_EQ(pipeline::compute<pipeline::Fault::none>(), pipeline::expected());
}

}  // namespace
}  // namespace foveal::testing

#pragma once

// The library hides every symbol that is not marked with this, the CUDA runtime's included.
#define FOVEAL_API __attribute__((visibility("default")))

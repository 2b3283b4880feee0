// How a test sets up the model and reads its counts.
#pragma once

#include <cstdint>
#include <vector>

namespace model {

struct Settings {
  // A 910B1. The figures are stated here anew, so that they check those of the tiling.
  uint32_t cores = 48, buffer_bytes = 184 * 1024 - 256;
  // Only count traffic: no tensor is touched and nothing is computed, so full-size shapes take seconds.
  bool only_counts = false;
};

struct Traffic {
  uint64_t read = 0, written = 0;  // By transfers, in bytes of global memory.
  uint64_t scalar_read = 0;
};

extern Settings settings;
extern std::vector<Traffic> traffic;  // Of the last launch, for each of the chip's cores.

uint16_t to_half(float value);
float from_half(uint16_t bits);
uint16_t to_bfloat16(float value);
float from_bfloat16(uint16_t bits);

}  // namespace model

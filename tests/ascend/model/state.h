// What the parts of the model share: the on-chip buffer of the core that is running.
#pragma once

#include <cstdint>

#include "chip.h"
#include "core.h"

namespace model {

constexpr uint32_t kBlock = 32;

inline uint64_t whole_blocks(uint64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

inline void check(bool holds, const char* kind, const char* detail) {
  if (!holds) fault(kind, detail);
}

struct Bytes {
  uint8_t* values;
  uint8_t* is_defined;  // 0 for what no transfer or instruction has written, and for padding.
};

// Starts an instruction. Its accesses follow, and are checked for bounds and against earlier instructions.
void issue(Pipe pipe);
Bytes read(Local span, uint64_t bytes, uint32_t alignment = kBlock);
Bytes write(Local span, uint64_t bytes, uint32_t alignment = kBlock);

void start_core();
void finish_core();

}  // namespace model

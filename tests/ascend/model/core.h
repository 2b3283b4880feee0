// A checking model of one vector core. Instructions run at once and in program order, and the model records
// what the hardware would know to be finished, so that an access which could race on a chip is a fault here.
// This header stays free of the standard library, because every seeded bug compiles it anew.
#pragma once

#include <cstdint>

namespace model {

enum Pipe { kScalar, kVector, kInbound, kOutbound, kPipeCount };
enum class Place { VECIN, VECOUT, VECCALC };
enum class Type { kFloat, kHalf, kBFloat16, kOther };
enum class Operation { kAdd, kMultiply, kDivide, kMax, kMin, kExp };

// From `offset` in the on-chip buffer to the `end` of the allocation that it lies in.
struct Local {
  uint32_t offset = 0, end = 0;
  Place place = Place::VECCALC;
};

struct Global {
  uint8_t* address = nullptr;
  uint8_t* end = nullptr;
};

struct Transfer {
  uint64_t lines, bytes, global_gap, local_gap, element_bytes;
};

// Throws std::runtime_error, whose message starts with the kind of fault.
[[noreturn]] void fault(const char* kind, const char* detail);

void launch(uint32_t cores, void (*kernel)(void*), void* arguments);
int64_t core_index();

Local reserve(Place place, uint32_t bytes);
int open_queue(Place place, Pipe producer, Pipe consumer, int depth, int buffers, uint32_t bytes);
Local allocate(int queue);
void enqueue(int queue, Local buffer);
Local dequeue(int queue);
void release(int queue, Local buffer);

void set_flag(Pipe from, Pipe to, int id);
void wait_flag(Pipe from, Pipe to, int id);
void barrier(Pipe pipe);

void load(Local to, Global from, Transfer transfer);
void store(Global to, Local from, Transfer transfer);
void scalar_read(Local from, void* value, uint32_t bytes);
void scalar_write(Local to, const void* value, uint32_t bytes);
void scalar_read(Global from, void* value, uint32_t bytes);
void scalar_write(Global to, const void* value, uint32_t bytes);

// In fp32. The second operand is `b`, or `scalar` if that is null.
void elementwise(Operation operation, Local to, Local a, const Local* b, float scalar, int32_t count);
void reduce(Operation operation, Local to, Local from, Local work, int32_t count);
// `mode` is AscendC's RoundMode.
void cast(Local to, Type to_type, Local from, Type from_type, int mode, int32_t count);
void duplicate_words(Local to, uint32_t word, uint64_t lanes, int repeats, int block_stride,
                     int repeat_stride);

}  // namespace model

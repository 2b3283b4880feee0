// Launches, and the traffic between global memory and a core.
#include <algorithm>
#include <cstring>

#include "state.h"

namespace model {

Settings settings;
std::vector<Traffic> traffic;

namespace {

constexpr uint64_t kMaxLines = 4095, kLongestLine = 2097151, kCacheLine = 64;

struct Access {
  uintptr_t start, end;
  int64_t core;
  bool writes, is_cached;
};

int64_t running_core;
std::vector<Access> accesses;
void* last_stream;

void touch(Global span, uint64_t skipped, uint64_t bytes, bool writes, bool is_cached) {
  const auto start = reinterpret_cast<uintptr_t>(span.address) + skipped;
  const auto limit = reinterpret_cast<uintptr_t>(span.end);
  check(start <= limit && bytes <= limit - start, "bounds", "an access goes beyond its global tensor");
  if (settings.only_counts) return;
  // A scalar store goes to the core's own cache, which later writes back the whole line.
  const uint64_t unit = writes && is_cached ? kCacheLine : 1;
  accesses.push_back(
      {start / unit * unit, (start + bytes + unit - 1) / unit * unit, running_core, writes, is_cached});
}

// Nothing orders cores against each other, nor two stores of one core.
void check_sharing() {
  std::sort(accesses.begin(), accesses.end(),
            [](const Access& a, const Access& b) { return a.start < b.start; });
  std::vector<Access> writes;
  for (const Access& access : accesses) {
    if (!access.writes) continue;
    if (!writes.empty() && writes.back().end > access.start) {
      check(writes.back().core == access.core, "sharing", "two cores write the same bytes");
      check(writes.back().is_cached && access.is_cached, "ordering", "two stores of a core overlap");
    }
    writes.push_back(access);
  }
  for (const Access& access : accesses) {
    const auto is_before = [&](const Access& write) { return write.end <= access.start; };
    for (auto write = std::partition_point(writes.begin(), writes.end(), is_before);
         write != writes.end() && write->start < access.end; ++write) {
      check(write->core == access.core, "sharing", "a core reads bytes that another writes");
    }
  }
}

// Returns the distance between lines in the on-chip buffer.
uint64_t check_transfer(Local local, const Transfer& transfer) {
  check(local.place != Place::VECCALC, "operand", "DataCopyPad does not reach VECCALC");
  check(transfer.lines >= 1 && transfer.lines <= kMaxLines, "operand", "blockCount is out of range");
  check(transfer.bytes >= 1 && transfer.bytes <= kLongestLine, "operand", "blockLen is out of range");
  check(transfer.bytes % transfer.element_bytes == 0, "operand", "blockLen is not whole elements");
  return whole_blocks(transfer.bytes) + transfer.local_gap * kBlock;
}

void check_defined(const uint8_t* is_defined, uint64_t bytes) {
  check(!std::memchr(is_defined, 0, bytes), "poison", "padding or unwritten bytes leave the on-chip buffer");
}

}  // namespace

void note_stream(void* stream) { last_stream = stream; }

// For tests that load the model through the shipped glue.
extern "C" __attribute__((visibility("default"))) void* model_last_stream() { return last_stream; }

void launch(uint32_t cores, void (*kernel)(void*), void* arguments) {
  check(cores >= 1 && cores <= settings.cores, "launch", "the chip has not that many cores");
  traffic.assign(settings.cores, {});
  accesses.clear();
  for (running_core = 0; running_core < cores; ++running_core) {
    start_core();
    kernel(arguments);
    finish_core();
  }
  check_sharing();
}

int64_t core_index() { return running_core; }

void load(Local to, Global from, Transfer transfer) {
  const uint64_t pitch = check_transfer(to, transfer), stride = transfer.bytes + transfer.global_gap;
  issue(kInbound);
  const Bytes local = write(to, (transfer.lines - 1) * pitch + whole_blocks(transfer.bytes));
  traffic[running_core].read += transfer.lines * transfer.bytes;
  for (uint64_t line = 0; line < transfer.lines; ++line) {
    touch(from, line * stride, transfer.bytes, false, false);
    if (settings.only_counts) continue;
    std::memcpy(local.values + line * pitch, from.address + line * stride, transfer.bytes);
    std::memset(local.is_defined + line * pitch, 0, whole_blocks(transfer.bytes));
    std::memset(local.is_defined + line * pitch, 1, transfer.bytes);
  }
}

void store(Global to, Local from, Transfer transfer) {
  const uint64_t pitch = check_transfer(from, transfer), stride = transfer.bytes + transfer.global_gap;
  issue(kOutbound);
  const Bytes local = read(from, (transfer.lines - 1) * pitch + whole_blocks(transfer.bytes));
  traffic[running_core].written += transfer.lines * transfer.bytes;
  for (uint64_t line = 0; line < transfer.lines; ++line) {
    touch(to, line * stride, transfer.bytes, true, false);
    if (settings.only_counts) continue;
    check_defined(local.is_defined + line * pitch, transfer.bytes);
    std::memcpy(to.address + line * stride, local.values + line * pitch, transfer.bytes);
  }
}

void scalar_read(Local from, void* value, uint32_t bytes) {
  issue(kScalar);
  const Bytes local = read(from, bytes, bytes);
  if (settings.only_counts) return void(std::memset(value, 0, bytes));
  check_defined(local.is_defined, bytes);
  std::memcpy(value, local.values, bytes);
}

void scalar_write(Local to, const void* value, uint32_t bytes) {
  issue(kScalar);
  const Bytes local = write(to, bytes, bytes);
  if (settings.only_counts) return;
  std::memcpy(local.values, value, bytes);
  std::memset(local.is_defined, 1, bytes);
}

void scalar_read(Global from, void* value, uint32_t bytes) {
  touch(from, 0, bytes, false, true);
  traffic[running_core].scalar_read += bytes;
  std::memcpy(value, from.address, bytes);
}

void scalar_write(Global to, const void* value, uint32_t bytes) {
  touch(to, 0, bytes, true, true);
  std::memcpy(to.address, value, bytes);
}

}  // namespace model

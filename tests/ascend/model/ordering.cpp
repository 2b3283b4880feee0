// The on-chip buffer, its queues, and a vector clock for each pipe and each block.
#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <stdexcept>
#include <string>

#include "state.h"

namespace model {
namespace {

constexpr int kMaxBuffers = 64, kEventIds = 8;
const char* const kPipeNames[] = {"S", "V", "MTE2", "MTE3"};

// For each pipe, the number of its last instruction that is known to have finished.
using Clock = std::array<uint64_t, kPipeCount>;

struct Block {
  Clock read{}, written{};
};

struct QueueBuffer {
  enum { kFree, kFilling, kQueued, kDraining } state = kFree;
  Local span;
  Clock handed_over{};
};

struct Queue {
  Pipe producer, consumer;
  size_t depth, next = 0;
  std::vector<QueueBuffer> buffers;
  std::deque<size_t> waiting;
};

struct Core {
  std::vector<uint8_t> values, is_defined;
  std::vector<Block> blocks;
  std::vector<Queue> queues;
  std::map<std::array<int, 3>, Clock> flags;
  std::array<Clock, kPipeCount> known{};
  Clock issued{};
  Pipe current = kScalar;
  int buffers = 0;
} core;

void merge(Clock& into, const Clock& other) {
  for (int pipe = 0; pipe < kPipeCount; ++pipe) into[pipe] = std::max(into[pipe], other[pipe]);
}

// The scalar pipe hands out every instruction, so what it has waited for has finished. Its own stores have
// not.
void catch_up(Pipe pipe) {
  Clock waited_for = core.known[kScalar];
  if (pipe != kScalar) waited_for[kScalar] = 0;
  merge(core.known[pipe], waited_for);
}

Clock when_idle(Pipe pipe) {
  catch_up(pipe);
  Clock clock = core.known[pipe];
  clock[pipe] = core.issued[pipe];
  return clock;
}

void check_finished(const Clock& earlier, const char* hazard) {
  for (int pipe = 0; pipe < kPipeCount; ++pipe) {
    const bool is_this_instruction = pipe == core.current && earlier[pipe] == core.issued[pipe];
    if (earlier[pipe] <= core.known[core.current][pipe] || is_this_instruction) continue;
    const std::string detail = std::string(kPipeNames[core.current]) + hazard + kPipeNames[pipe];
    fault("ordering", detail.c_str());
  }
}

Bytes access(Local span, uint64_t bytes, uint32_t alignment, bool writes) {
  check(span.offset % alignment == 0, "alignment", "an operand does not start on its boundary");
  check(span.offset + bytes <= span.end, "capacity", "an operand is longer than its buffer");
  if (settings.only_counts) return {};
  for (uint64_t index = span.offset / kBlock; index * kBlock < span.offset + bytes; ++index) {
    Block& block = core.blocks[index];
    check_finished(block.written,
                   writes ? " may write before the write of " : " may read before the write of ");
    if (writes) check_finished(block.read, " may write before the read of ");
    (writes ? block.written : block.read)[core.current] = core.issued[core.current];
  }
  return {core.values.data() + span.offset, core.is_defined.data() + span.offset};
}

Queue& queue_at(int index) {
  check(index >= 0, "queue", "it has no buffers");
  return core.queues[index];
}

QueueBuffer& buffer_at(Queue& queue, Local span) {
  for (QueueBuffer& buffer : queue.buffers) {
    if (buffer.span.offset == span.offset) return buffer;
  }
  fault("queue", "the tensor is not one of its own");
}

}  // namespace

void fault(const char* kind, const char* detail) {
  throw std::runtime_error(std::string(kind) + ": " + detail);
}

void start_core() { core = {}; }

void finish_core() {
  check(core.flags.empty(), "events", "a flag is still set when the kernel ends");
  for (const Queue& queue : core.queues) {
    for (const QueueBuffer& buffer : queue.buffers) {
      check(buffer.state == QueueBuffer::kFree, "queue", "a tensor is not freed when the kernel ends");
    }
  }
}

void issue(Pipe pipe) {
  if (pipe == kScalar) barrier(kScalar);  // It alone runs in order.
  catch_up(pipe);
  core.current = pipe;
  ++core.issued[pipe];
}

Bytes read(Local span, uint64_t bytes, uint32_t alignment) { return access(span, bytes, alignment, false); }
Bytes write(Local span, uint64_t bytes, uint32_t alignment) { return access(span, bytes, alignment, true); }

void barrier(Pipe pipe) { core.known[pipe][pipe] = core.issued[pipe]; }

void set_flag(Pipe from, Pipe to, int id) {
  check(id >= 0 && id < kEventIds, "events", "there is no such id");
  check(core.flags.emplace(std::array{int(from), int(to), id}, when_idle(from)).second, "events",
        "a flag is set twice");
}

void wait_flag(Pipe from, Pipe to, int id) {
  const auto flag = core.flags.find({from, to, id});
  check(flag != core.flags.end(), "events", "a flag is waited for that is not set");
  merge(core.known[to], flag->second);
  core.flags.erase(flag);
}

Local reserve(Place place, uint32_t bytes) {
  const uint32_t start = core.values.size(), end = start + whole_blocks(bytes);
  check(end <= settings.buffer_bytes, "capacity", "the on-chip buffer is full");
  check(++core.buffers <= kMaxBuffers, "capacity", "too many buffers");
  core.values.resize(end, 0xff);
  core.is_defined.resize(end, 0);
  core.blocks.resize(end / kBlock);
  return {start, end, place};
}

int open_queue(Place place, Pipe producer, Pipe consumer, int depth, int buffers, uint32_t bytes) {
  Queue queue{producer, consumer, size_t(depth), 0, std::vector<QueueBuffer>(buffers), {}};
  for (QueueBuffer& buffer : queue.buffers) buffer.span = reserve(place, bytes);
  core.queues.push_back(queue);
  return core.queues.size() - 1;
}

Local allocate(int index) {
  Queue& queue = queue_at(index);
  for (size_t tried = 0; tried < queue.buffers.size(); ++tried) {
    QueueBuffer& buffer = queue.buffers[queue.next++ % queue.buffers.size()];
    if (buffer.state != QueueBuffer::kFree) continue;
    buffer.state = QueueBuffer::kFilling;
    merge(core.known[queue.producer], buffer.handed_over);
    if (!settings.only_counts) {
      std::memset(&core.is_defined[buffer.span.offset], 0, buffer.span.end - buffer.span.offset);
    }
    return buffer.span;
  }
  fault("queue", "no buffer is free, so the kernel would hang");
}

void enqueue(int index, Local span) {
  Queue& queue = queue_at(index);
  QueueBuffer& buffer = buffer_at(queue, span);
  check(buffer.state == QueueBuffer::kFilling, "queue", "the tensor was not allocated");
  check(queue.waiting.size() < queue.depth, "queue", "it is deeper than its depth");
  buffer.state = QueueBuffer::kQueued;
  buffer.handed_over = when_idle(queue.producer);
  queue.waiting.push_back(&buffer - queue.buffers.data());
}

Local dequeue(int index) {
  Queue& queue = queue_at(index);
  check(!queue.waiting.empty(), "queue", "it is empty");
  QueueBuffer& buffer = queue.buffers[queue.waiting.front()];
  queue.waiting.pop_front();
  buffer.state = QueueBuffer::kDraining;
  merge(core.known[queue.consumer], buffer.handed_over);
  return buffer.span;
}

void release(int index, Local span) {
  Queue& queue = queue_at(index);
  QueueBuffer& buffer = buffer_at(queue, span);
  check(buffer.state == QueueBuffer::kFilling || buffer.state == QueueBuffer::kDraining, "queue",
        "the tensor is free or still queued");
  buffer.state = QueueBuffer::kFree;
  buffer.handed_over = when_idle(queue.consumer);
}

}  // namespace model

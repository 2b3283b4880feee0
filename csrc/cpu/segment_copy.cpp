#include "segment_copy.h"

#include <algorithm>
#include <cstring>

namespace pymmperf::cpu {
namespace {

constexpr int64_t kLongLineBytes = 4096;

template <int64_t kBytes>
void gather_as(const char* from, int64_t step, char* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kBytes, from + i * step * kBytes, kBytes);
}

void gather(const char* from, int64_t step, char* to, int64_t count, int64_t element_bytes) {
  switch (element_bytes) {
    case 1:
      return gather_as<1>(from, step, to, count);
    case 2:
      return gather_as<2>(from, step, to, count);
    case 4:
      return gather_as<4>(from, step, to, count);
    case 8:
      return gather_as<8>(from, step, to, count);
    default:
      return gather_as<16>(from, step, to, count);
  }
}

}  // namespace

StridedIndex::StridedIndex(const int64_t* sizes, const int64_t* strides, int64_t dims) {
  for (int64_t dim = dims - 1; dim >= 0; --dim) {
    if (sizes[dim] == 1) continue;
    if (!dims_.empty() && strides[dim] == dims_.back().size * dims_.back().stride) {
      dims_.back().size *= sizes[dim];
    } else {
      dims_.push_back({sizes[dim], strides[dim]});
    }
  }
  if (dims_.empty()) dims_.push_back({1, 1});
}

int64_t StridedIndex::offset(int64_t position) const {
  int64_t offset = 0;
  for (size_t i = 0; i + 1 < dims_.size(); ++i) {
    offset += position % dims_[i].size * dims_[i].stride;
    position /= dims_[i].size;
  }
  return offset + position * dims_.back().stride;
}

void SegmentCopy::write(int64_t begin, int64_t end) const {
  const int64_t slab_elements = target_rows * row_elements;
  for (int64_t slab = begin / slab_elements, first = slab * slab_elements; first < end;
       ++slab, first += slab_elements) {
    write_slab(source + slabs.offset(slab) * element_bytes, target + first * element_bytes,
               std::max<int64_t>(begin - first, 0), std::min(end - first, slab_elements));
  }
}

void SegmentCopy::write_slab(const char* from, char* to, int64_t begin, int64_t end) const {
  const auto is_before = [&](const Run& run) { return (run.target + run.length) * row_elements <= begin; };
  const Run* const last = runs + run_count;
  int64_t position = begin;
  for (const Run* run = begin ? std::partition_point(runs, last, is_before) : runs;
       run != last && run->target * row_elements < end; ++run) {
    const int64_t start = std::max(run->target * row_elements, position);
    const int64_t stop = std::min((run->target + run->length) * row_elements, end);
    if (start > position) pad(to + position * element_bytes, start - position);
    if (stop > start) {
      copy(from, start + (run->source - run->target) * row_elements, to + start * element_bytes,
           stop - start);
    }
    position = stop;
  }
  if (end > position) pad(to + position * element_bytes, end - position);
}

void SegmentCopy::copy(const char* slab, int64_t position, char* to, int64_t count) const {
  if (within_slab.is_one_line())
    return copy_line(slab + position * within_slab.step() * element_bytes, to, count);
  int64_t left_in_line = within_slab.line_length() - position % within_slab.line_length();
  while (count > 0) {
    const int64_t taken = std::min(count, left_in_line);
    copy_line(slab + within_slab.offset(position) * element_bytes, to, taken);
    position += taken;
    to += taken * element_bytes;
    count -= taken;
    left_in_line = within_slab.line_length();
  }
}

void SegmentCopy::copy_line(const char* from, char* to, int64_t count) const {
  if (within_slab.step() != 1) {
    gather(from, within_slab.step(), to, count, element_bytes);
    if (scale_loop) scale_loop(to, to, count * parts_per_element, scale);
  } else if (scale_loop) {
    scale_loop(from, to, count * parts_per_element, scale);
  } else if (long_copy && count * element_bytes >= kLongLineBytes) {
    long_copy(from, to, count * element_bytes);
  } else {
    std::memcpy(to, from, count * element_bytes);
  }
}

void SegmentCopy::pad(char* to, int64_t count) const {
  int64_t bytes = count * element_bytes;
  if (!fill) {
    std::memset(to, 0, bytes);
    return;
  }
  for (; bytes >= kFillBytes; bytes -= kFillBytes, to += kFillBytes) std::memcpy(to, fill, kFillBytes);
  std::memcpy(to, fill, bytes);
}

}  // namespace pymmperf::cpu

// The segment copy on raw memory. It uses no torch headers, and trusts a table that check_table has passed.
#pragma once

#include <vector>

#include "../core/segments.h"
#include "row_loops.h"

namespace pymmperf::cpu {

// Maps a position in row-major order to an offset in a strided tensor, both in elements.
class StridedIndex {
 public:
  // No size may be 0.
  StridedIndex(const int64_t* sizes, const int64_t* strides, int64_t dims);

  int64_t offset(int64_t position) const;
  // Consecutive positions are `step` elements apart, within a line of `line_length` of them.
  int64_t step() const { return dims_.front().stride; }
  int64_t line_length() const { return dims_.front().size; }
  bool is_one_line() const { return dims_.size() == 1; }

 private:
  struct Dim {
    int64_t size, stride;
  };
  std::vector<Dim> dims_;  // Innermost first, with neighbours merged where their strides allow.
};

// The source is [slabs, source rows, row_elements] with any strides; the target is contiguous.
struct SegmentCopy {
  static constexpr int64_t kFillBytes = 256;

  const char* source;
  char* target;
  StridedIndex slabs;
  StridedIndex within_slab;
  int64_t element_bytes;
  int64_t row_elements;
  int64_t target_rows;
  const Run* runs;
  int64_t run_count;
  const char* fill;  // kFillBytes of repeated fill elements, or null for zeros.
  decltype(InstructionSet::prefetching_copy) long_copy;  // For long lines, or null.
  decltype(RowLoops::scale) scale_loop;                  // Null for a plain copy.
  double scale;
  int64_t parts_per_element;  // 2 for complex numbers.

  // Writes the target's elements [begin, end), each exactly once.
  void write(int64_t begin, int64_t end) const;

 private:
  void write_slab(const char* from, char* to, int64_t begin, int64_t end) const;
  void copy(const char* slab, int64_t position, char* to, int64_t count) const;
  void copy_line(const char* from, char* to, int64_t count) const;
  void pad(char* to, int64_t count) const;
};

}  // namespace pymmperf::cpu

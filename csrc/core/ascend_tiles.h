// What the host tells an AscendC kernel. These are plain data, because they travel as kernel arguments.
#pragma once

#include <cstdint>

namespace pymmperf::ascend {

// Operands in the on-chip buffer start on, and are padded to, a multiple of this.
constexpr int32_t kBlockBytes = 32;
// Of each queue: one is being moved while the other is worked on.
constexpr int32_t kBuffers = 2;
// Cores' shares of a tensor meet on multiples of this, the size of a line of the L2 cache.
constexpr int64_t kLineBytes = 512;

// A plain integer: enumerations are not among the documented types of a kernel's arguments.
using Number = int32_t;
constexpr Number kBytes = 0, kFloat32 = 1, kFloat16 = 2, kBFloat16 = 3;

// A run of one slab, in bytes.
struct Piece {
  int64_t source, target, bytes;
  int64_t copied_before;  // By the pieces that precede it.
};

constexpr int64_t kWordsPerPiece = 4;
// A table this short is part of the arguments, which saves sending it to the device first.
constexpr int64_t kFewPieces = 16;
constexpr int32_t kFillWords = 4;
constexpr int32_t kFillBufferBytes = 16 << 10;

// Both tensors are [slabs, bytes]. Each core takes one of `slab_parts` ranges of slabs and, in all of those,
// one of `byte_parts` ranges of bytes.
struct CopyTiling {
  int64_t slabs, source_stride, source_bytes, target_bytes, copied_bytes, piece_count;
  int32_t slab_parts, byte_parts, buffer_bytes;
  Number number;  // kBytes for a copy without a scale.
  float scale;
  uint32_t fill[kFillWords];  // Repeats of one element.
  Piece few_pieces[kFewPieces];
};

// Of the statistics and of the factors. The entropy has one more of each.
constexpr int32_t kValuesPerRow = 4;
// Statistics are written out for this many rows at a time.
constexpr int32_t kRowsPerWrite = 64;
// A reduction halves its operand down to this many numbers, then needs 2 of work space for every 64.
constexpr int32_t kShortestFold = 256;

struct SoftmaxTiling {
  int64_t rows, columns, row_stride;
  int32_t cores, tile_columns;
  Number number;
  float softcap, inverse_softcap;  // Both 0 for none.
  int32_t values_per_row;
};

}  // namespace pymmperf::ascend

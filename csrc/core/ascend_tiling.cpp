#include "ascend_tiling.h"

#include <algorithm>
#include <limits>

namespace pymmperf::ascend {
namespace {

constexpr int64_t kMaxCores = 1024;
// Below this much traffic, starting another core costs more than it saves.
constexpr int64_t kMinBytesPerCore = 16 << 10;
// Longer transfers are no faster, and the pipeline takes longer to fill.
constexpr int64_t kLongestTransfer = 32 << 10;
// Tiles of whole multiples of this can be halved down to kShortestFold without losing their alignment.
constexpr int64_t kTileGranule = 512;
// For the reductions' work space and results, and the statistics that wait to be written.
constexpr int64_t kSmallBuffersBytes = 4 << 10;
// Leaves room for the kernels to multiply a size by a number of cores.
constexpr int64_t kMaxBytes = int64_t{1} << 50;

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

int64_t size_of(Number number) { return number == kBytes ? 1 : number == kFloat32 ? 4 : 2; }

int64_t checked_bytes(int64_t count, int64_t bytes_each) {
  int64_t bytes;
  require(count >= 0 && bytes_each >= 0 && !__builtin_mul_overflow(count, bytes_each, &bytes) &&
              bytes <= kMaxBytes,
          "a tensor of ", count, " times ", bytes_each, " bytes is beyond the Ascend kernels");
  return bytes;
}

int32_t usable_buffer_bytes(int64_t architecture) {
  // The framework keeps 8 KiB for itself, and on 2201 another 256 bytes.
  if (architecture == 2201) return (192 << 10) - (8 << 10) - 256;
  require(architecture == 3510, "there is no tiling for NPU architecture ", architecture);
  return (256 << 10) - (8 << 10);
}

// Without empty runs, and with neighbours joined where both their ends meet.
std::vector<Piece> pieces_of(const Run* runs, int64_t count, int64_t row_bytes) {
  std::vector<Piece> pieces;
  int64_t copied = 0;
  for (const Run* run = runs; run != runs + count; ++run) {
    const Piece piece{run->source * row_bytes, run->target * row_bytes, run->length * row_bytes, copied};
    if (piece.bytes == 0) continue;
    copied += piece.bytes;
    Piece* last = pieces.empty() ? nullptr : &pieces.back();
    if (last && last->source + last->bytes == piece.source && last->target + last->bytes == piece.target) {
      last->bytes += piece.bytes;
    } else {
      pieces.push_back(piece);
    }
  }
  return pieces;
}

// The grid of cores whose busiest one has the least traffic.
void choose_grid(const Chip& chip, CopyTiling& tiling) {
  const int64_t slab_traffic = tiling.target_bytes + tiling.copied_bytes;
  const int64_t cores = std::clamp<int64_t>(tiling.slabs * slab_traffic / kMinBytesPerCore, 1, chip.cores);
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t slab_parts = 1; slab_parts <= std::min(cores, tiling.slabs); ++slab_parts) {
    const int64_t byte_parts = std::min(cores / slab_parts, divide_up(tiling.target_bytes, kLineBytes));
    const int64_t rounding = byte_parts > 1 ? 2 * kLineBytes : 0;
    const int64_t busiest = divide_up(tiling.slabs, slab_parts) * (slab_traffic / byte_parts + rounding);
    if (busiest < least) {
      least = busiest;
      tiling.slab_parts = slab_parts;
      tiling.byte_parts = byte_parts;
    }
  }
}

int32_t copy_buffer_bytes(const Chip& chip, Number number) {
  // A scaled copy has a queue each way, and the numbers in fp32 between them.
  const int64_t buffers = number == kBytes ? kBuffers : 2 * kBuffers + sizeof(float) / size_of(number);
  const int64_t bytes = std::min((chip.buffer_bytes - kFillBufferBytes) / buffers, kLongestTransfer);
  return bytes / kLineBytes * kLineBytes;
}

// Tiles of about equal length, for a kernel with that many queues and fp32 buffers.
SoftmaxTiling tile_rows(const Chip& chip, const SoftmaxShape& shape, double softcap, int64_t queues,
                        int64_t float_buffers) {
  require(shape.rows > 0 && shape.columns > 0, "logits must not be empty");
  require(shape.number != kBytes, "logits must be floating-point numbers");
  const int64_t size = size_of(shape.number);
  const int64_t row_stride = shape.rows == 1 ? shape.columns : shape.row_stride;
  require(row_stride >= shape.columns, "rows of ", shape.columns, " logits are only ", row_stride, " apart");
  checked_bytes(shape.rows, checked_bytes(row_stride, size));
  const int64_t bytes_per_logit = queues * kBuffers * size + float_buffers * sizeof(float);
  const int64_t fitting = (chip.buffer_bytes - kSmallBuffersBytes) / bytes_per_logit;
  const int64_t longest = std::min(fitting, kLongestTransfer / size) / kTileGranule * kTileGranule;
  const int64_t even = divide_up(shape.columns, divide_up(shape.columns, longest));
  const auto tile = static_cast<int32_t>(divide_up(even, kTileGranule) * kTileGranule);
  return {shape.rows,
          shape.columns,
          row_stride,
          chip.cores,
          tile,
          shape.number,
          float(softcap),
          softcap == 0 ? 0.0f : float(1 / softcap),
          kValuesPerRow + shape.with_entropy};
}

}  // namespace

Chip::Chip(int64_t architecture, int64_t vector_cores)
    : cores(vector_cores), buffer_bytes(usable_buffer_bytes(architecture)) {
  require(vector_cores > 0 && vector_cores <= kMaxCores, "the device reports ", vector_cores,
          " vector cores");
}

CopyPlan plan_copy(const Chip& chip, const CopyShape& shape, const Run* runs, int64_t run_count,
                   Number number, float scale) {
  check_table(runs, run_count, shape.source_rows, shape.target_rows);
  CopyTiling tiling{};
  tiling.slabs = shape.slabs;
  tiling.source_stride = shape.source_stride;
  tiling.source_bytes = checked_bytes(shape.source_rows, shape.row_bytes);
  tiling.target_bytes = checked_bytes(shape.target_rows, shape.row_bytes);
  require(checked_bytes(shape.slabs, tiling.target_bytes) > 0, "the target must not be empty");
  checked_bytes(shape.slabs, shape.source_stride);
  require(shape.row_bytes % size_of(number) == 0, "rows of ", shape.row_bytes,
          " bytes hold no whole numbers");
  tiling.buffer_bytes = copy_buffer_bytes(chip, number);
  tiling.number = number;
  tiling.scale = scale;

  std::vector<Piece> pieces = pieces_of(runs, run_count, shape.row_bytes);
  tiling.piece_count = pieces.size();
  tiling.copied_bytes = pieces.empty() ? 0 : pieces.back().copied_before + pieces.back().bytes;
  choose_grid(chip, tiling);
  if (tiling.piece_count > kFewPieces) return {tiling, std::move(pieces)};
  std::copy(pieces.begin(), pieces.end(), tiling.few_pieces);
  return {tiling, {}};
}

SoftmaxTiling plan_statistics(const Chip& chip, const SoftmaxShape& shape, double softcap) {
  // The logits in fp32, and one buffer to fold them in. The soft cap and the entropy need two.
  SoftmaxTiling tiling = tile_rows(chip, shape, softcap, 1, softcap == 0 && !shape.with_entropy ? 2 : 3);
  tiling.cores = std::min<int64_t>(chip.cores, shape.rows);
  return tiling;
}

SoftmaxTiling plan_gradient(const Chip& chip, const SoftmaxShape& shape, double softcap) {
  SoftmaxTiling tiling = tile_rows(chip, shape, softcap, 2, softcap == 0 ? 1 + shape.with_entropy : 3);
  tiling.cores = std::min<int64_t>(chip.cores, shape.rows * divide_up(shape.columns, tiling.tile_columns));
  return tiling;
}

}  // namespace pymmperf::ascend

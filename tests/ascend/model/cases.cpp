// Runs the kernels on the model against plain loops in double precision, on seeded cases.
// Arguments: copy|softmax, the architecture, the vector cores, the bytes of on-chip buffer. Prints the first
// fault.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>

#include "ascend/kernels/launchers.h"
#include "chip.h"
#include "core/ascend_tiling.h"

using namespace pymmperf;
using namespace pymmperf::ascend;

namespace {

// Of exactly its size, so that the address sanitizer sees any access beyond it.
using Memory = std::vector<uint8_t>;

constexpr Number kFloats[] = {kFloat32, kFloat16, kBFloat16};

std::mt19937_64 generator(0);
int64_t cases_run = 0;

int64_t up_to(int64_t most) { return generator() % (most + 1); }
double normal() { return std::normal_distribution<double>()(generator); }
int64_t size_of(Number number) { return number == kFloat32 ? 4 : 2; }

template <class T>
uint8_t* address(std::vector<T>& values) {
  return reinterpret_cast<uint8_t*>(values.data());
}

float decode(Number number, const uint8_t* bytes) {
  float wide;
  uint16_t bits;
  if (number == kFloat32) return std::memcpy(&wide, bytes, 4), wide;
  std::memcpy(&bits, bytes, 2);
  return number == kFloat16 ? model::from_half(bits) : model::from_bfloat16(bits);
}

void encode(Number number, float value, uint8_t* bytes) {
  const uint16_t bits = number == kFloat16 ? model::to_half(value) : model::to_bfloat16(value);
  std::memcpy(bytes, number == kFloat32 ? static_cast<const void*>(&value) : &bits, size_of(number));
}

struct CopyCase {
  Number number;
  int64_t element_bytes, row_elements, slabs, runs, longest_run, longest_gap;
};

void check_copy(const Chip& chip, const CopyCase& given) {
  const int64_t size = given.element_bytes, row_bytes = size * given.row_elements;
  const int64_t source_rows = given.longest_run * 2 + 1, source_bytes = source_rows * row_bytes;
  std::vector<Run> runs;
  int64_t rows = up_to(given.longest_gap);
  for (int64_t i = 0; i < given.runs; ++i) {
    const int64_t length = up_to(given.longest_run);
    const int64_t continued = i ? runs.back().source + runs.back().length : 0;
    const bool continues = up_to(3) == 0 && continued + length <= source_rows;
    runs.push_back({continues ? continued : up_to(source_rows - length), rows, length});
    rows += length + up_to(1) * up_to(given.longest_gap);
  }
  rows = std::max<int64_t>(rows, 1);
  const int64_t strides[] = {source_bytes, source_bytes + 3 * size, 0};  // Contiguous, sliced and expanded.
  const int64_t stride = strides[up_to(2)];
  Memory source((given.slabs - 1) * stride + source_bytes), fill(size);
  for (Memory* memory : {&source, &fill})
    std::generate(memory->begin(), memory->end(), [] { return generator(); });
  const float scale = given.number == kBytes ? 1 : up_to(1) ? 0.3f : 1.5f;  // The second makes ties.
  if (scale != 1) {
    for (size_t i = 0; i < source.size(); i += size) encode(given.number, normal(), &source[i]);
  }

  Memory expected(given.slabs * rows * row_bytes), target(expected.size(), 0xee);
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = fill[i % size];
  for (int64_t slab = 0; slab < given.slabs; ++slab) {
    for (const Run& run : runs) {
      for (int64_t i = 0; i < run.length * row_bytes; i += size) {
        const uint8_t* from = &source[slab * stride + run.source * row_bytes + i];
        uint8_t* to = &expected[(slab * rows + run.target) * row_bytes + i];
        scale == 1 ? void(std::memcpy(to, from, size))
                   : encode(given.number, decode(given.number, from) * scale, to);
      }
    }
  }

  const CopyShape shape{given.slabs, stride, source_rows, rows, row_bytes};
  CopyPlan plan = plan_copy(chip, shape, runs.data(), runs.size(), given.number, scale);
  for (size_t i = 0; i < sizeof(plan.tiling.fill); ++i)
    reinterpret_cast<uint8_t*>(plan.tiling.fill)[i] = fill[i % size];
  pymmperf_copy_segments(nullptr, source.data(), address(plan.pieces), target.data(), &plan.tiling);
  require(target == expected, "result: copy ", cases_run, " differs");
  ++cases_run;
}

void check_copies(const Chip& chip) {
  const std::pair<Number, int64_t> elements[] = {{kBytes, 1},  {kBytes, 2},   {kBytes, 4},   {kBytes, 8},
                                                 {kBytes, 16}, {kFloat32, 4}, {kFloat16, 2}, {kBFloat16, 2}};
  for (const auto& [number, size] : elements) {
    for (int i = 0; i < 12; ++i) {
      check_copy(chip,
                 {number, size, 1 + up_to(40), 1 + up_to(1) * up_to(6), up_to(40), up_to(30), up_to(9)});
    }
    check_copy(chip, {number, size, 1, 5000, 3, 5, 2});   // More slabs than one transfer takes.
    check_copy(chip, {number, size, 3, 1, 3000, 40, 6});  // A long table, over many cores.
    check_copy(chip, {number, size, 2053 / size, 3, 4, 90, 60});
  }
  // Several full buffers on every core.
  for (const auto& [number, size] : {elements[0], elements[7]}) {
    check_copy(chip, {number, size, 4099 / size, 1, 8, 8 * chip.cores, 2 * chip.cores});
  }
}

void check_close(const char* what, double actual, double expected, double tolerance) {
  const bool is_same = actual == expected || (std::isnan(actual) && std::isnan(expected));
  require(is_same || std::abs(actual - expected) <= tolerance, "result: ", what, " of case ", cases_run,
          " is ", actual, ", not ", expected);
}

enum class Logits { kNormal, kRising, kMasked, kOneNaN };

void check_softmax(const Chip& chip, Number number, int64_t rows, int64_t columns, double cap, Logits kind,
                   bool with_entropy = false) {
  const int64_t values = kValuesPerRow + with_entropy;
  const int64_t size = size_of(number), stride = columns + up_to(1) * up_to(5);
  Memory logits(((rows - 1) * stride + columns) * size, 0x11);
  const auto at = [&](Memory& memory, int64_t row, int64_t column) {
    return &memory[(row * stride + column) * size];
  };
  std::vector<int64_t> labels(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t choices[] = {up_to(columns - 1), 0, columns - 1, -1, columns, int64_t{1} << 32};
    labels[row] = choices[row % 6];
    for (int64_t column = 0; column < columns; ++column) {
      double value = 4 * normal() + (kind == Logits::kRising ? 30.0 * column / columns - 200 : 0);
      if (kind == Logits::kMasked && (row == 1 || column < columns * 3 / 4)) value = -INFINITY;
      if (kind == Logits::kOneNaN && row == 0 && column == columns / 2) value = NAN;
      encode(number, value, at(logits, row, column));
    }
  }
  Memory original = logits;
  const auto squashed = [&](int64_t row, int64_t column) {
    return std::tanh(decode(number, at(original, row, column)) / cap);
  };
  const auto z = [&](int64_t row, int64_t column) -> double {
    return cap ? cap * squashed(row, column) : decode(number, at(original, row, column));
  };

  const SoftmaxShape shape{rows, columns, stride, number, with_entropy};
  std::vector<float> statistics(rows * values), factors(statistics.size());
  SoftmaxTiling tiling = plan_statistics(chip, shape, cap);
  pymmperf_softmax_statistics(nullptr, logits.data(), address(labels), address(statistics), &tiling);
  require(logits == original, "result: the statistics changed the logits");
  std::vector<double> slack(rows);  // Of one z, from rounding to fp32.
  for (int64_t row = 0; row < rows; ++row) {
    const float* found = &statistics[row * values];
    double largest = -3.4028234663852886e38, exps = 0, total = 0, moment = 0, magnitude = 0, reach = 1;
    for (int64_t column = 0; column < columns; ++column) largest = std::fmax(largest, z(row, column));
    for (int64_t column = 0; column < columns; ++column) {
      const double value = z(row, column);
      exps += std::exp(value - largest);
      if (value != -INFINITY) moment += std::exp(value - largest) * (value - largest);
      total += value;
      if (std::isfinite(value)) magnitude += std::abs(value), reach = std::max(reach, std::abs(value));
    }
    slack[row] = cap ? 4e-7 * reach : 0;
    const bool has_label = labels[row] >= 0 && labels[row] < columns;
    if (!std::isnan(exps)) check_close("the largest", found[0], largest, slack[row]);
    check_close("the sum of exps", found[1], exps, (2e-6 + 2 * slack[row]) * exps);
    check_close("the label's logit", found[2], has_label ? z(row, labels[row]) : 0, slack[row]);
    check_close("the sum of logits", found[3], total, 1e-6 * magnitude);
    if (with_entropy) check_close("the moment", found[4], moment, (4e-6 + 4 * slack[row]) * (exps - moment));
    const float chosen[] = {float(largest), float(exps > 0 ? 2 / exps : 0), row % 2 ? 0.2f / columns : 0,
                            1.8f, float(exps > 0 ? -0.7 / exps : 0)};
    std::copy_n(chosen, values, &factors[row * values]);
  }

  tiling = plan_gradient(chip, shape, cap);
  pymmperf_softmax_gradient(nullptr, logits.data(), address(labels), address(factors), &tiling);
  const double half_step = number == kFloat32 ? 0x1p-24 : number == kFloat16 ? 0x1p-11 : 0x1p-8;
  const double smallest = number == kFloat16 ? 0x1p-24 : 1e-37;
  for (int64_t row = 0; row < rows; ++row) {
    const float* factor = &factors[row * values];
    for (int64_t column = 0; column < columns; ++column) {
      const double shifted = z(row, column) - factor[0];
      const double tilt = with_entropy && shifted != -INFINITY ? factor[4] * shifted : 0;
      const double share = (factor[1] + tilt) * std::exp(shifted);
      const double offset = factor[2] + (column == labels[row] ? factor[3] : 0);
      const double expected = (share - offset) * (cap ? 1 - std::pow(squashed(row, column), 2) : 1);
      const double in_float = (6e-6 + slack[row]) * share + 1e-6 * offset;
      check_close("a gradient", decode(number, at(logits, row, column)), expected,
                  half_step * std::abs(expected) + in_float + smallest);
      std::memcpy(at(original, row, column), at(logits, row, column), size);
    }
  }
  require(logits == original, "result: the gradient changed the bytes between rows");
  ++cases_run;
}

void check_softmaxes(const Chip& chip) {
  for (Number number : kFloats) {
    for (double cap : {0.0, 5.0}) {
      for (int64_t columns : {1, 7, 53, 512, 1000, 4099})
        check_softmax(chip, number, 7, columns, cap, Logits::kNormal);
      check_softmax(chip, number, 3, 40001, cap, Logits::kMasked);
      check_softmax(chip, number, 2, 20000, cap, Logits::kOneNaN);
      check_softmax(chip, number, 7, 53, cap, Logits::kNormal, true);
      check_softmax(chip, number, 3, 40001, cap, Logits::kMasked, true);
    }
    check_softmax(chip, number, 2, 70000, 0, Logits::kRising, true);
    check_softmax(chip, number, 2, 152064, 0, Logits::kRising);
    check_softmax(chip, number, 2, 3000, 1e6, Logits::kNormal);
  }
  check_softmax(chip, kFloat32, 65 * chip.cores + 1, 9, 0, Logits::kNormal, true);
  check_softmax(chip, kBFloat16, 1, 262147, 30, Logits::kNormal);
  check_softmax(chip, kBFloat16, chip.cores + 5, 35000, 0,
                Logits::kNormal);  // Cores that change rows.
  check_softmax(chip, kFloat32, 130 * chip.cores + 1, 9, 0,
                Logits::kNormal);  // Several writes of statistics.
}

}  // namespace

int main(int, char** arguments) {
  model::settings = {uint32_t(std::stoul(arguments[3])), uint32_t(std::stoul(arguments[4]))};
  try {
    const Chip chip(std::stol(arguments[2]), model::settings.cores);
    std::string(arguments[1]) == "copy" ? check_copies(chip) : check_softmaxes(chip);
  } catch (const std::exception& error) {
    std::cout << error.what() << "\n";
    return 1;
  }
  std::cout << "passed " << cases_run << "\n";
}

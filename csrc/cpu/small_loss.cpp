// The whole loss of a small problem in one call. The chunk loop's own steps would cost several times its
// arithmetic. pymmperf/ops/cross_entropy/chunks.py is the general form, and has the same arguments.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include <cmath>
#include <cstring>

#include "../core/checks.h"
#include "host.h"

namespace pymmperf::cpu {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

struct LossOptions {
  bool is_mean, is_per_token;
  double label_smoothing, z_loss, softcap;
};

struct CountedToken {
  int64_t index, label;
  double weight, loss;
};

at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

at::Tensor contiguous_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return converted(tensor, dtype).contiguous();
}

at::Tensor zeros(at::IntArrayRef shape, at::ScalarType dtype) {
  const at::Tensor tensor = at::detail::empty_cpu(shape, dtype);
  if (tensor.numel()) std::memset(tensor.data_ptr(), 0, tensor.nbytes());
  return tensor;
}

// Those with a label and a weight other than 0.
template <class Scalar>
std::vector<CountedToken> counted_tokens(const at::Tensor& given_labels, const OptionalTensor& given_weights,
                                         int64_t ignore_index, int64_t vocabulary, bool is_mean) {
  const at::Tensor labels = contiguous_as(given_labels, at::kLong);
  const at::Tensor weights =
      given_weights ? contiguous_as(*given_weights, c10::CppTypeToScalarType<Scalar>()) : at::Tensor();
  const int64_t* label = labels.const_data_ptr<int64_t>();
  const Scalar* weight = given_weights ? weights.const_data_ptr<Scalar>() : nullptr;
  std::vector<CountedToken> tokens;
  double total = 0;
  for (int64_t i = 0; i < labels.numel(); ++i) {
    if (label[i] == ignore_index) continue;
    require<std::out_of_range>(label[i] >= 0 && label[i] < vocabulary, "label ", label[i], " is outside [0, ",
                               vocabulary, ")");
    if (weight && weight[i] == 0) continue;
    tokens.push_back({i, label[i], weight ? weight[i] : 1.0, 0});
    total += tokens.back().weight;
  }
  if (!is_mean) return tokens;
  for (CountedToken& token : tokens) token.weight = total == 0 ? 0 : token.weight / total;
  return tokens;
}

// Sets the token's loss. With a `grad_output`, also overwrites the logits by theirs.
template <class Scalar>
void loss_of_row(Scalar* logits, int64_t count, const LossOptions& options, std::optional<double> grad_output,
                 CountedToken& token) {
  const RowLoops& loops = row_loops(c10::CppTypeToScalarType<Scalar>());
  Scalar statistics[4];
  loops.statistics[0](logits, count, token.label, options.softcap, statistics);
  const double row_max = statistics[0], sum_exp = statistics[1], log_total = std::log(sum_exp);
  const double smoothing = options.label_smoothing, log_sum_exp = row_max + log_total;
  double loss = (row_max - statistics[2]) + log_total;
  if (smoothing)
    loss = (1 - smoothing) * loss + smoothing * ((row_max - double(statistics[3]) / count) + log_total);
  if (options.z_loss) loss += options.z_loss * log_sum_exp * log_sum_exp;
  token.loss = token.weight * loss;
  if (!grad_output) return;
  const double weight = token.weight * *grad_output;
  const double scale = weight / sum_exp * (options.z_loss ? 1 + 2 * options.z_loss * log_sum_exp : 1);
  const Scalar factors[4] = {Scalar(row_max), Scalar(scale), Scalar(weight * smoothing / count),
                             Scalar(weight * (1 - smoothing))};
  loops.gradient[0](logits, count, token.label, options.softcap, factors);
}

template <class Scalar>
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> small_loss_in(
    const at::Tensor& hidden, const OptionalTensor& weight, const OptionalTensor& bias,
    const at::Tensor& labels, const OptionalTensor& token_weights, const OptionalTensor& grad_output,
    std::array<bool, 3> wanted, int64_t ignore_index, at::ScalarType operand_dtype,
    const LossOptions& options) {
  constexpr at::ScalarType dtype = c10::CppTypeToScalarType<Scalar>();
  const auto as_operand = [&](const at::Tensor& tensor) {
    return contiguous_as(converted(tensor, operand_dtype), dtype);
  };
  const int64_t width = hidden.size(-1), vocabulary = weight ? weight->size(0) : width;
  std::vector<CountedToken> tokens =
      counted_tokens<Scalar>(labels, token_weights, ignore_index, vocabulary, options.is_mean);
  const int64_t rows = tokens.size();

  const at::Tensor all_states = as_operand(hidden), states = at::detail::empty_cpu({rows, width}, dtype);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(all_states.const_data_ptr<Scalar>() + tokens[row].index * width, width,
                states.data_ptr<Scalar>() + row * width);
  }
  const at::Tensor matrix = weight ? as_operand(*weight) : at::Tensor();
  const at::Tensor logits = !weight ? states
                            : bias  ? at::addmm(as_operand(*bias), states, matrix.t())
                                    : at::mm(states, matrix.t());
  TORCH_INTERNAL_ASSERT(logits.is_contiguous());

  const at::Tensor grad_outputs = grad_output ? contiguous_as(*grad_output, dtype) : at::Tensor();
  at::parallel_for(0, rows, 1 + kLogitsPerThread / vocabulary, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::optional<double> factor;
      if (wanted[0] || wanted[1] || wanted[2]) {
        factor = grad_output
                     ? grad_outputs.const_data_ptr<Scalar>()[options.is_per_token ? tokens[row].index : 0]
                     : 1;
      }
      loss_of_row(logits.data_ptr<Scalar>() + row * vocabulary, vocabulary, options, factor, tokens[row]);
    }
  });
  const at::Tensor loss = zeros(options.is_per_token ? labels.sizes() : at::IntArrayRef(), dtype);
  double total = 0;
  for (const CountedToken& token : tokens) {
    total += token.loss;
    loss.data_ptr<Scalar>()[options.is_per_token ? token.index : 0] =
        options.is_per_token ? token.loss : total;
  }

  const auto nothing = [&] { return zeros({0}, hidden.scalar_type()); };
  const at::Tensor hidden_gradient = wanted[0] ? zeros(hidden.sizes(), dtype) : nothing();
  if (wanted[0]) {
    const at::Tensor by_row = weight ? at::mm(logits, matrix).contiguous() : logits;
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(by_row.const_data_ptr<Scalar>() + row * width, width,
                  hidden_gradient.data_ptr<Scalar>() + tokens[row].index * width);
    }
  }
  return {loss, converted(hidden_gradient, hidden.scalar_type()),
          wanted[1] ? converted(at::mm(logits.t(), states), weight->scalar_type()) : nothing(),
          wanted[2] ? converted(logits.sum(0), bias->scalar_type()) : nothing()};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> small_loss(
    const at::Tensor& hidden, const OptionalTensor& weight, const OptionalTensor& bias,
    const at::Tensor& labels, const OptionalTensor& token_weights, const OptionalTensor& grad_output,
    std::array<bool, 3> wanted, std::string_view reduction, int64_t ignore_index, double label_smoothing,
    double z_loss, double softcap, at::ScalarType operand_dtype) {
  const LossOptions options{reduction == "mean", reduction == "none", label_smoothing, z_loss, softcap};
  TORCH_CHECK_VALUE(hidden.dim() > 0 && labels.sizes().equals(hidden.sizes().slice(0, hidden.dim() - 1)),
                    "labels must match hidden ", hidden.sizes(), ", got ", labels.sizes());
  TORCH_CHECK_VALUE(weight ? weight->dim() == 2 && weight->size(0) > 0 : hidden.size(-1) > 0,
                    "the vocabulary must not be empty");
  TORCH_CHECK_VALUE(!token_weights || token_weights->numel() == labels.numel(),
                    "token_weights must match labels");
  TORCH_CHECK_VALUE(!grad_output || grad_output->numel() == (options.is_per_token ? labels.numel() : 1),
                    "grad_output must match the loss");
  TORCH_CHECK_VALUE((weight || !wanted[1]) && (bias || !wanted[2]),
                    "a gradient of an absent operand is wanted");
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const auto compute = operand_dtype == at::kDouble ? small_loss_in<double> : small_loss_in<float>;
  return compute(hidden, weight, bias, labels, token_weights, grad_output, wanted, ignore_index,
                 operand_dtype, options);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(pymmperf_native, m) {
  m.def(
      "small_loss(Tensor hidden, Tensor? weight, Tensor? bias, Tensor labels, Tensor? token_weights, "
      "Tensor? grad_output, bool[3] wanted, str reduction, int ignore_index, float label_smoothing, "
      "float z_loss, float softcap, ScalarType operand_dtype) -> (Tensor, Tensor, Tensor, Tensor)");
  m.impl("small_loss", torch::dispatch(c10::DispatchKey::CPU, &small_loss));
}

}  // namespace pymmperf::cpu

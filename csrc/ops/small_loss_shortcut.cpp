// Which losses are small, and a way to a small scalar loss that runs no Python. The argument checks and a
// Python autograd function would together cost half as much as a whole plain step.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace pymmperf {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<at::Tensor>;
using LossAndGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// Counts the values in the operands and the logits. With no `weight`, `hidden` is the logits.
bool is_small_loss(const at::Tensor& hidden, const MaybeTensor& weight, const at::Tensor& labels,
                   int64_t max_values) {
  const double columns = weight ? weight->size(0) : hidden.size(-1);  // As doubles, nothing overflows.
  const double head = columns + (weight ? weight->numel() : 0);
  return columns > 0 && head + hidden.numel() + labels.numel() * (columns + 1) <= max_values;
}

// Without it, a penalty on the gradient would silently become a constant.
struct FirstDerivativeOnly : torch::autograd::Function<FirstDerivativeOnly> {
  static at::Tensor forward(AutogradContext*, const at::Tensor& gradient, const at::Tensor& /*hidden*/,
                            const at::Tensor& /*weight*/, const MaybeTensor& /*bias*/) {
    return gradient.detach();
  }

  static variable_list backward(AutogradContext*, const variable_list&) {
    C10_THROW_ERROR(Error, "linear_cross_entropy does not support double backward");
  }
};

// The gradients are small, so backward scales a copy of them and can be repeated.
struct WithGradients : torch::autograd::Function<WithGradients> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden, const at::Tensor& weight,
                            const MaybeTensor& bias, const at::Tensor& labels,
                            const std::function<LossAndGradients()>& compute) {
    auto [loss, of_hidden, of_weight, of_bias] = compute();
    // What the operator saves, because checkpointing may repeat this call on the other back end.
    context->save_for_backward(
        {hidden, weight, bias.value_or(at::Tensor()), labels, of_hidden, of_weight, of_bias});
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_output) {
    const variable_list saved = context->get_saved_variables();
    const MaybeTensor bias = saved[2].defined() ? MaybeTensor(saved[2]) : std::nullopt;
    variable_list gradients(5);
    for (size_t i = 0; i < (bias ? 3 : 2); ++i) {
      if (!context->needs_input_grad(i)) continue;
      gradients[i] = saved[4 + i].mul(grad_output[0]);
      if (at::GradMode::is_enabled())
        gradients[i] = FirstDerivativeOnly::apply(gradients[i], saved[0], saved[1], bias);
    }
    return gradients;
  }
};

// Null unless it is an ordinary CPU tensor of that dtype, with no tangent.
const at::Tensor* ordinary(py::handle object, std::optional<at::ScalarType> dtype = std::nullopt) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const at::Tensor& x = THPVariable_Unpack(object.ptr());
  const bool is_dense = x.is_cpu() && x.layout() == at::kStrided && x.has_storage() && !x.is_nested();
  const bool has_dtype = !dtype || x.scalar_type() == *dtype;
  return is_dense && has_dtype && !x._fw_grad(0).defined() ? &x : nullptr;
}

// A Python float in [0, most], or -1.
double bounded_float(py::handle object, double most) {
  const double value = PyFloat_CheckExact(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr()) : -1;
  return value >= 0 && value <= most ? value : -1;
}

// Serves the usual arguments, and returns None for all others, valid or not.
MaybeTensor small_loss_shortcut(py::handle given_hidden, py::handle given_weight, py::handle given_bias,
                                py::handle given_labels, bool is_mean, py::handle given_ignore_index,
                                py::handle given_smoothing, py::handle given_z_loss, int64_t max_values) {
  // A dispatch mode has to see the operator that has autograd.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python)) return {};
  const at::Tensor* hidden = ordinary(given_hidden);
  if (!hidden || hidden->dim() == 0 || at::autocast::is_autocast_enabled(at::kCPU)) return {};
  // fp16 waits for its loss scale before it makes gradients.
  const at::ScalarType dtype = hidden->scalar_type();
  if (dtype != at::kFloat && dtype != at::kDouble && dtype != at::kBFloat16) return {};
  const at::Tensor *weight = ordinary(given_weight, dtype), *labels = ordinary(given_labels, at::kLong);
  if (!weight || !labels || weight->dim() != 2 || weight->size(1) != hidden->size(-1) ||
      !labels->sizes().equals(hidden->sizes().slice(0, hidden->dim() - 1))) {
    return {};
  }
  const MaybeTensor head(*weight);
  if (!is_small_loss(*hidden, head, *labels, max_values)) return {};
  const at::Tensor* found_bias = ordinary(given_bias, dtype);
  if (found_bias ? !found_bias->sizes().equals({weight->size(0)}) : !given_bias.is_none()) return {};
  int overflow = 1;
  const int64_t ignore_index = PyLong_CheckExact(given_ignore_index.ptr())
                                   ? PyLong_AsLongLongAndOverflow(given_ignore_index.ptr(), &overflow)
                                   : 0;
  const double smoothing = bounded_float(given_smoothing, 1), z_loss = bounded_float(given_z_loss, 1e30);
  if (overflow || smoothing < 0 || z_loss < 0) return {};

  // Through the dispatcher, so that the profiler sees it.
  static const auto kernel =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("pymmperf_native::small_loss", "")
          .typed<LossAndGradients(const at::Tensor&, const MaybeTensor&, const MaybeTensor&,
                                  const at::Tensor&, const MaybeTensor&, const MaybeTensor&,
                                  std::array<bool, 3>, std::string_view, int64_t, double, double, double,
                                  at::ScalarType)>();
  const MaybeTensor bias = found_bias ? MaybeTensor(*found_bias) : std::nullopt;
  const auto is_wanted = [](const at::Tensor* x) {
    return at::GradMode::is_enabled() && x && x->requires_grad();
  };
  const std::array<bool, 3> wanted{is_wanted(hidden), is_wanted(weight), is_wanted(found_bias)};
  const std::function<LossAndGradients()> compute = [&] {
    const at::AutoDispatchBelowADInplaceOrView without_autograd;
    return kernel.call(*hidden, head, bias, *labels, std::nullopt, std::nullopt, wanted,
                       is_mean ? "mean" : "sum", ignore_index, smoothing, z_loss, 0, dtype);
  };
  try {
    const py::gil_scoped_release without_gil;
    return WithGradients::apply(*hidden, *weight, bias, *labels, compute);
  } catch (const std::out_of_range&) {
    return {};  // The long way says where the bad label is.
  }
}

}  // namespace

void bind_small_loss(py::module_& m) {
  m.def("is_small_loss", &is_small_loss);
  m.def("small_loss_shortcut", &small_loss_shortcut);
}

}  // namespace pymmperf

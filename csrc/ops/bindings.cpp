// The Python module: the planners, and a short way to the run tables and the segment copy.
//
// A copy of a few MiB empties the CPU's caches, after which torch.ops and NumPy conversions each cost a tenth
// of the copy. These functions read tensors and lists directly instead.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "../core/segments.h"

namespace pymmperf {

void bind_rank_table(py::module_& m);
void bind_small_loss(py::module_& m);

namespace {

// Up to kMaxItems integers from a list, a tuple or a contiguous int64 CPU vector; otherwise it is false.
class IntsArgument {
 public:
  explicit IntsArgument(py::handle object) {
    if (THPVariable_CheckExact(object.ptr())) {
      const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
      if (is_plain_int64(tensor) && tensor.dim() == 1 && tensor.size(0) <= kMaxItems)
        ints_ = {tensor.const_data_ptr<int64_t>(), tensor.size(0)};
    } else if (PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr())) {
      if (PySequence_Fast_GET_SIZE(object.ptr()) > kMaxItems) return;
      copy_.resize(PySequence_Fast_GET_SIZE(object.ptr()));
      for (size_t i = 0; i < copy_.size(); ++i) {
        PyObject* item = PySequence_Fast_GET_ITEM(object.ptr(), i);
        int overflow = 1;
        if (PyLong_CheckExact(item)) copy_[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow) return;
      }
      ints_ = {copy_.data(), static_cast<int64_t>(copy_.size())};
    }
  }

  static bool is_plain_int64(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.scalar_type() == at::kLong && tensor.has_storage() &&
           !tensor.is_nested() && !tensor.is_neg() && tensor.is_contiguous();
  }

  explicit operator bool() const { return ints_.has_value(); }
  operator Ints() const { return *ints_; }

 private:
  std::vector<int64_t> copy_;
  std::optional<Ints> ints_;
};

at::Tensor to_tensor(const std::vector<Run>& runs) {
  at::Tensor table = at::detail::empty_cpu({static_cast<int64_t>(runs.size()), 3}, at::kLong);
  std::copy(runs.begin(), runs.end(), static_cast<Run*>(table.data_ptr()));
  return table;
}

py::object to_tuple(const RunTable& table) { return py::make_tuple(to_tensor(table.runs), table.extent); }

// Each returns None if its arrays first need checking and converting.
void bind_run_tables(py::module_& m) {
  m.def("take_table", [](py::handle given_starts, py::handle given_lengths, int64_t rows) {
    const IntsArgument starts(given_starts), lengths(given_lengths);
    return starts && lengths ? to_tuple(take_table(starts, lengths, rows)) : py::none();
  });
  m.def("pad_table", [](py::handle given_lengths, int64_t rows, std::optional<int64_t> length, bool left) {
    const IntsArgument lengths(given_lengths);
    return lengths ? to_tuple(pad_table(lengths, rows, length, left)) : py::none();
  });
  m.def("unpad_table", [](py::handle given_lengths, int64_t items, int64_t length, bool left) {
    const IntsArgument lengths(given_lengths);
    return lengths ? to_tuple(unpad_table(lengths, items, length, left)) : py::none();
  });
}

std::optional<at::Tensor> reverse_tensor_table(const at::Tensor& table) {
  require(IntsArgument::is_plain_int64(table) && table.dim() == 2 && table.size(1) == 3,
          "table must be a contiguous int64 [runs, 3] on the CPU");
  const auto reversed = reverse_table(static_cast<const Run*>(table.const_data_ptr()), table.size(0));
  return reversed ? std::optional(to_tensor(*reversed)) : std::nullopt;
}

// Through the dispatcher, so that it reaches every device's kernel, the profiler and dispatch modes.
// The rows of `source` are its `span` dimensions from `dim` on.
at::Tensor dispatch_copy_segments(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                                  int64_t span, const std::vector<int64_t>& row_shape, py::handle fill,
                                  double scale) {
  static const auto kernel = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("pymmperf_native::copy_segments", "")
                                 .typed<at::Tensor(const at::Tensor&, const at::Tensor&, int64_t,
                                                   at::IntArrayRef, const at::Scalar&, double)>();
  at::Scalar value;
  if (PyLong_Check(fill.ptr())) {
    value = fill.cast<int64_t>();
  } else if (PyFloat_Check(fill.ptr())) {
    value = fill.cast<double>();
  } else {
    value = fill.cast<c10::complex<double>>();
  }
  const py::gil_scoped_release without_gil;
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  return kernel.call(span > 1 ? source.flatten(dim, dim + span - 1) : source, table, dim, row_shape, value,
                     scale);
}

}  // namespace
}  // namespace pymmperf

PYBIND11_MODULE(_native, m) {
  pymmperf::bind_rank_table(m);
  pymmperf::bind_run_tables(m);
  pymmperf::bind_small_loss(m);
  m.def("reverse_table", &pymmperf::reverse_tensor_table);
  m.def("copy_segments", &pymmperf::dispatch_copy_segments);
}

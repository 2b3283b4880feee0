// The host planners as a Python module. They speak NumPy, which keeps torch's slow headers out of this file.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "rank_table.h"
#include "segments.h"

namespace pymmperf {
namespace {

namespace py = pybind11;
using Array = py::array_t<int64_t, py::array::c_style>;

Ints view(const Array& array) { return {array.data(), array.size()}; }

Array to_array(const IntVector& values) { return Array(values.size(), values.data()); }

Array to_array(const std::vector<Run>& runs) {
  return Array({static_cast<py::ssize_t>(runs.size()), py::ssize_t{3}},
               reinterpret_cast<const int64_t*>(runs.data()));
}

py::tuple to_tuple(const RunTable& table) { return py::make_tuple(to_array(table.runs), table.extent); }

void bind_segments(py::module_& m) {
  m.def("take_table", [](const Array& starts, const Array& lengths, int64_t rows) {
    return to_tuple(take_table(view(starts), view(lengths), rows));
  });
  m.def("pad_table", [](const Array& lengths, int64_t rows, std::optional<int64_t> length, bool left) {
    return to_tuple(pad_table(view(lengths), rows, length, left));
  });
  m.def("unpad_table", [](const Array& lengths, int64_t items, int64_t length, bool left) {
    return to_tuple(unpad_table(view(lengths), items, length, left));
  });
  m.def("reverse_table", [](const Array& table) -> py::object {
    require(table.ndim() == 2 && table.shape(1) == 3, "table must be [runs, 3]");
    const auto reversed = reverse_table(reinterpret_cast<const Run*>(table.data()), table.shape(0));
    return reversed ? py::object(to_array(*reversed)) : py::none();
  });
}

void bind_rank_table(py::module_& m) {
  m.def("plan_balance", [](const Array& costs, const Array& sizes, const Array& owners, int64_t ranks,
                           int64_t limit, int64_t slack, const std::optional<Array>& counts) {
    const std::optional<Ints> fixed = counts ? std::optional(view(*counts)) : std::nullopt;
    return to_array(plan_balance(view(costs), view(sizes), view(owners), ranks, limit, slack, fixed));
  });
  m.def("deal_by_squares", [](const Array& lengths, int64_t bucket_count, int64_t places) {
    const Buckets buckets = deal_by_squares(view(lengths), bucket_count, places);
    return py::make_tuple(to_array(buckets.items), to_array(buckets.counts));
  });
  m.def("dist_sort", [](const Array& counts) {
    const Transfers transfers = dist_sort(view(counts));
    return py::make_tuple(Array({counts.size(), counts.size()}, transfers.rows.data()),
                          to_array(transfers.targets));
  });
}

}  // namespace
}  // namespace pymmperf

PYBIND11_MODULE(_native, m) {
  pymmperf::bind_segments(m);
  pymmperf::bind_rank_table(m);
}

// The planners for Python. They speak NumPy, so nothing in csrc/core depends on torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "token_plan.h"

namespace pymmperf {
namespace {

namespace py = pybind11;
using Array = py::array_t<int64_t, py::array::c_style>;

Ints ints(const Array& array) { return {array.data(), array.size()}; }

Array to_array(const IntVector& values) { return Array(values.size(), values.data()); }

}  // namespace

void bind_rank_table(py::module_& m) {
  m.def("plan_balance", [](const Array& costs, const Array& sizes, const Array& owners, int64_t ranks,
                           int64_t limit, int64_t slack, const std::optional<Array>& counts) {
    const std::optional<Ints> fixed = counts ? std::optional(ints(*counts)) : std::nullopt;
    return to_array(plan_balance(ints(costs), ints(sizes), ints(owners), ranks, limit, slack, fixed));
  });
  m.def("plan_tokens", [](const Array& lengths, const Array& owners, const Array& can_cut, const Array& nodes,
                          int64_t linear, int64_t quadratic, int64_t window, int64_t move_cost,
                          int64_t key_cost, int64_t tolerance_ppm) {
    const TokenPlan plan = plan_tokens({ints(lengths), ints(owners), ints(can_cut), ints(nodes), linear,
                                        quadratic, window, move_cost, key_cost, tolerance_ppm});
    return py::make_tuple(to_array(plan.documents), to_array(plan.starts), to_array(plan.stops),
                          to_array(plan.ranks), to_array(plan.loads_before), to_array(plan.loads_after));
  });
  m.def("assign_by_squares", [](const Array& lengths, int64_t bucket_count, int64_t places) {
    const Buckets buckets = assign_by_squares(ints(lengths), bucket_count, places);
    return py::make_tuple(to_array(buckets.items), to_array(buckets.counts));
  });
  m.def("dist_sort", [](const Array& counts) {
    const Transfers transfers = dist_sort(ints(counts));
    return py::make_tuple(to_array(transfers.senders), to_array(transfers.receivers),
                          to_array(transfers.rows), to_array(transfers.targets));
  });
}

}  // namespace pymmperf

// The kernels that a back end provides. They have no autograd: only pymmperf.ops calls them.
#include <torch/library.h>

TORCH_LIBRARY(pymmperf_native, m) {
  // A contiguous tensor shaped like `source` with `row_shape` in place of `dim`. For each row (from, to,
  // length) of the int64 host `table` it holds those source rows times `scale`; all other rows hold `fill`.
  m.def(
      "copy_segments(Tensor source, Tensor table, int dim, int[] row_shape, Scalar fill, float scale) -> "
      "Tensor");
  // The same into a contiguous `target` that is shaped like `source` but for `dim`, and apart from it.
  m.def(
      "copy_segments_into(Tensor source, Tensor table, int dim, Tensor(a!) target, Scalar fill, float scale) "
      "-> ()");

  // Both softmax kernels first replace each logit z by softcap * tanh(z / softcap), unless softcap is 0, and
  // compute in fp32 (fp64 for fp64). A label outside [0, columns) belongs to another vocabulary shard.
  //
  // [rows, 4]: the largest z, the sum of exp(d) where d = z - largest, the label's z (or 0), and the sum of
  // z. `with_entropy` adds a fifth column, the sum of exp(d) * d.
  m.def("softmax_statistics(Tensor logits, Tensor labels, float softcap, bool with_entropy=False) -> Tensor");
  // A row's `factors` are (shift, scale, uniform, hit) and, in an optional fifth column, tilt. With
  // d = min(z - shift, 0), this overwrites each logit by
  // ((scale + tilt * d) * exp(d) - uniform - hit * [it is the label]) * (the slope of the soft cap).
  // The minimum is for recomputed logits, which a matrix product may have rounded above the saved shift.
  m.def("softmax_gradient_(Tensor(a!) logits, Tensor labels, Tensor factors, float softcap) -> ()");
}

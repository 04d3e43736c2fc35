// Direct calls: a whole NMS op on the CPU in one call from Python, since checking and allocating there takes
// several times as long as a small kernel. A direct call takes only what is plainly valid and unobserved. For
// anything else it gives None, and the op goes its usual way, which has every check and message.
#pragma once

#include "bindings/nms.h"

namespace yf::nms::direct {

namespace py = pybind11;
using dlpack::Result;

// What backends/native.py hands over. It is kept for good.
struct Hooks {
  py::handle interception_tests, profiler, profiler_flag, is_neg, thread_count;
};

inline Hooks hooks;

// Whether a new reference is to anything but False or 0.
inline bool holds(PyObject* made) {
  if (!made) throw py::error_already_set();
  return PyObject_IsTrue(py::reinterpret_steal<py::object>(made).ptr());
}

// This and read() make the tests of is_plain() in yolo_fast/torch_internals.py.
inline bool is_intercepted() {
  for (const py::handle test : py::reinterpret_borrow<py::tuple>(hooks.interception_tests)) {
    if (holds(PyObject_CallNoArgs(test.ptr()))) return true;
  }
  return holds(PyObject_GetAttr(hooks.profiler.ptr(), hooks.profiler_flag.ptr()));
}

inline bool read(py::handle source, Tensor& tensor) {
  if (Py_TYPE(source.ptr()) != dlpack::torch.tensor_type) return false;
  dlpack::View view;
  if (dlpack::torch.functions->view_from_python(source.ptr(), &view)) return PyErr_Clear(), false;
  return view.device_type == dlpack::kCpu && dlpack::to_tensor(view, tensor) && dlpack::has_memory(tensor) &&
         !holds(PyObject_CallOneArg(hooks.is_neg.ptr(), source.ptr()));
}

inline bool read_floats(py::handle source, Tensor& tensor) {
  const DType& type = tensor.data.type;
  return read(source, tensor) &&
         (type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBFloat16);
}

// NaN unless it is a float from `low` to `high`.
inline double read_number(py::handle source, double low, double high) {
  const double number = PyFloat_Check(source.ptr()) ? PyFloat_AS_DOUBLE(source.ptr()) : NAN;
  return number >= low && number <= high ? number : NAN;
}

inline bool is_text(py::handle source, const char* text) {
  return PyUnicode_Check(source.ptr()) && PyUnicode_CompareWithASCIIString(source.ptr(), text) == 0;
}

// kernel(context), on torch's threads and without the GIL unless it is over in microseconds.
template <class Kernel>
auto run(bool is_small, const Kernel& kernel) {
  Context context;
  if (is_small) return kernel(context);
  context.threads = py::cast<int>(hooks.thread_count());
  py::gil_scoped_release released;
  return kernel(context);
}

// The first arguments of each op on a list: boxes, scores, idxs or None, and the IoU threshold.
struct List {
  Tensor boxes, scores;
  std::optional<Tensor> groups;
  float threshold;

  bool read(PyObject* const* arguments, int columns) {
    const double given = read_number(arguments[3], 0, 1);
    threshold = round_iou_threshold(given);
    if (std::isnan(given) || is_intercepted() || !read_floats(arguments[0], boxes) ||
        !read_floats(arguments[1], scores) || boxes.dims != 2 || scores.dims != 1) {
      return false;
    }
    if (boxes.size[0] != count() || boxes.size[1] != columns || count() > INT32_MAX) return false;
    if (arguments[2] == Py_None) return true;
    return direct::read(arguments[2], groups.emplace()) && groups->dims == 1 && groups->size[0] == count() &&
           (groups->data.type == DType::kInt64 || groups->data.type == DType::kInt32);
  }

  int64_t count() const { return scores.size[0]; }
  bool is_small() const { return count() <= 128; }

  py::object keep(OverlapKind overlap, bool greedy) const {
    Result kept(DType::kInt64, {count()});
    kept.shorten(run(is_small(), [&](const Context& context) {
      return keep_list(context, boxes, scores, groups, {overlap, threshold}, greedy, kept.tensor());
    }));
    return kept.to_python();
  }
};

inline py::object nms(PyObject* const* arguments) {
  List list;
  return list.read(arguments, 4) ? list.keep(OverlapKind::kIou, true) : py::none();
}

// Then the overlap, and whether it is greedy.
inline py::object nms_rotated(PyObject* const* arguments) {
  List list;
  const bool exact = is_text(arguments[4], "iou");
  if (!(exact || is_text(arguments[4], "probiou")) || !list.read(arguments, 5)) return py::none();
  return list.keep(exact ? OverlapKind::kIou : OverlapKind::kProbIou, arguments[5] == Py_True);
}

// Then the method, sigma and the score threshold.
inline py::object soft_nms(PyObject* const* arguments) {
  List list;
  const bool gaussian = is_text(arguments[4], "gaussian");
  const float sigma = read_number(arguments[5], 1e-30, 1e30), least = read_number(arguments[6], 0, 1e30);
  if (!(gaussian || is_text(arguments[4], "linear")) || std::isnan(sigma + least) || !list.read(arguments, 4))
    return py::none();
  Result kept(DType::kInt64, {list.count()}), decayed(DType::kFloat32, {list.count()});
  const int64_t count = run(list.is_small(), [&](const Context& context) {
    return soft_list(context, list.boxes, list.scores, list.groups, {list.threshold, gaussian, sigma, least},
                     kept.tensor(), decayed.tensor());
  });
  kept.shorten(count), decayed.shorten(count);
  return py::make_tuple(kept.to_python(), decayed.to_python());
}

// The tuple of results that kernel(context, found) fills.
template <class Kernel>
py::object run_batch(int64_t batch, int64_t limit, int64_t columns, bool is_small, const Kernel& kernel) {
  if (1.0 * batch * (limit + 1) > 1 << 24) return py::none();  // torch says more if memory runs out
  Result boxes(DType::kFloat32, {batch, limit, columns}), scores(DType::kFloat32, {batch, limit}),
      labels(DType::kInt64, {batch, limit}), indices(DType::kInt64, {batch, limit}),
      counts(DType::kInt64, {batch});
  const Detections found =
      read_outputs({boxes.tensor(), scores.tensor(), labels.tensor(), indices.tensor(), counts.tensor()});
  run(is_small, [&](const Context& context) { kernel(context, found); });
  return py::make_tuple(boxes.to_python(), scores.to_python(), labels.to_python(), indices.to_python(),
                        counts.to_python());
}

// Python has checked the options, except that the overlap suits the boxes.
inline py::object multiclass_nms(py::handle given_boxes, py::handle given_scores,
                                 const PackedOptions& options, int64_t limit) {
  Tensor boxes, scores;
  if (is_intercepted() || !read_floats(given_boxes, boxes) || !read_floats(given_scores, scores) ||
      boxes.dims != 3 || scores.dims != 3 || boxes.size[0] != scores.size[0] ||
      boxes.size[1] != scores.size[1] || scores.size[2] == 0 ||
      1.0 * scores.size[1] * scores.size[2] > INT32_MAX) {
    return py::none();
  }
  const Options chosen = read_options(options);
  const bool upright = boxes.size[2] == 4 && chosen.rule.overlap != OverlapKind::kProbIou;
  if (!upright && !(is_rotated(boxes) && chosen.rule.overlap != OverlapKind::kDiou)) return py::none();
  return run_batch(boxes.size[0], limit, boxes.size[2],
                   1.0 * scores.size[0] * scores.size[1] * scores.size[2] <= 1024,
                   [&](const Context& context, const Detections& found) {
                     multiclass(context, boxes, scores, chosen, found);
                   });
}

// Python has checked the options, and made the plan from the shapes of `given`.
inline py::object detect(const py::list& given, const PlanArgument& plan, const PackedOptions& options,
                         int64_t limit, int64_t columns) {
  Tensors pred(given.size());
  for (size_t i = 0; i < pred.size(); ++i) {
    if (!read_floats(given[i], pred[i])) return py::none();
  }
  return run_batch(pred[0].size[0], limit, columns, false,
                   [&](const Context& context, const Detections& found) {
                     yf::nms::detect(context, plan, pred, read_options(options), found);
                   });
}

// Binds without pybind11's dispatcher, which would be a tenth of a call on ten boxes.
template <py::object (*kFunction)(PyObject* const*), int kArguments>
void bind_bare(py::module_& module, const char* name) {
  const auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      if (count == kArguments) return kFunction(arguments).release().ptr();
      PyErr_Format(PyExc_TypeError, "expected %d arguments", kArguments);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definitions[] = {
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), definitions)) throw py::error_already_set();
}

inline void bind(py::module_& parent) {
  py::module_ module = parent.def_submodule("direct");
  module.def("set_hooks", [](py::tuple tests, py::object profiler, py::str flag, py::object is_neg,
                             py::object thread_count) {
    hooks = {tests.release(), profiler.release(), flag.release(), is_neg.release(), thread_count.release()};
  });
  bind_bare<nms, 4>(module, "nms");
  bind_bare<nms_rotated, 6>(module, "nms_rotated");
  bind_bare<soft_nms, 7>(module, "soft_nms");
  module.def("multiclass_nms", &multiclass_nms);
  module.def("detect", &detect);
}

}  // namespace yf::nms::direct

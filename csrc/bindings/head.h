// Reads a yolo_fast.ops.plan.Plan as a Head. The first use leaves the Head's bytes in the plan for the next.
#pragma once

#include <cstring>
#include <string>

#include "bindings/casters.h"
#include "heads/head.h"

namespace yf {

inline Head read_head(pybind11::handle plan) {
  namespace py = pybind11;
  const py::object source = plan.attr("head"), geometry = plan.attr("geometry");
  const auto field = [&](const char* name) { return py::getattr(source, name, py::none()); };
  const auto read = [&](const char* name, auto& value) {
    if (!field(name).is_none()) value = field(name).cast<std::decay_t<decltype(value)>>();
  };

  Head head{};
  const py::tuple kinds = py::make_tuple("YOLOv1", "YOLOv2", "YOLOv3", "YOLOv5", "YOLOv8", "YOLOX");
  head.kind = static_cast<Kind>(kinds.attr("index")(field("kind")).cast<int>());
  head.batch = geometry.attr("batch").cast<int32_t>();
  std::tie(head.height, head.width) = geometry.attr("image_size").cast<std::pair<float, float>>();
  head.scale = plan.attr("scale").cast<double>();
  head.encoded = plan.attr("encoded").cast<bool>();
  head.table = reinterpret_cast<const void*>(plan.attr("table_address").cast<uintptr_t>());
  head.darknet_layout = field("layout").equal(py::str("darknet"));

  std::vector<std::pair<float, float>> anchors;
  std::vector<std::vector<uint8_t>> masks;
  std::vector<float> strides, balance;
  std::pair<float, float> widening;
  read("anchors", anchors), read("masks", masks), read("strides", strides);
  read("level_weights", balance), read("widening", widening);
  std::tie(head.widen_below, head.widen_to) = widening;
  for (const auto& [w, h] : anchors) {
    head.anchors[head.anchor_count][0] = w;
    head.anchors[head.anchor_count++][1] = h;
  }
  for (const py::handle grid : geometry.attr("levels")) {
    const size_t i = head.level_count++;
    Level& level = head.levels[i];
    std::tie(level.anchors, level.rows, level.columns) = grid.cast<std::tuple<int32_t, int32_t, int32_t>>();
    level.first_box = head.boxes;
    head.boxes += level.anchors * level.rows * level.columns;
    if (i < strides.size()) level.stride = strides[i];
    if (i < balance.size()) level.balance = balance[i];
    if (i < masks.size()) std::copy(masks[i].begin(), masks[i].end(), level.mask);
  }

#define YF_READ(name) read(#name, head.name)
  YF_READ(num_classes), YF_READ(rescore), YF_READ(predicts_sqrt), YF_READ(softmax), YF_READ(use_l1);
  YF_READ(reg_max), YF_READ(top_k), YF_READ(top_k2), YF_READ(prior_images);
  YF_READ(lambda_coord), YF_READ(lambda_box), YF_READ(lambda_obj), YF_READ(lambda_noobj);
  YF_READ(lambda_class), YF_READ(lambda_distance), YF_READ(lambda_prior);
  YF_READ(ignore_threshold), YF_READ(truth_threshold), YF_READ(tree_threshold), YF_READ(anchor_threshold);
  YF_READ(iou_ratio), YF_READ(label_smoothing), YF_READ(obj_pos_weight), YF_READ(class_pos_weight);
  YF_READ(focal_gamma), YF_READ(focal_alpha), YF_READ(alpha), YF_READ(beta);
  YF_READ(center_radius), YF_READ(iou_cost);
#undef YF_READ
  return head;
}

}  // namespace yf

template <>
struct pybind11::detail::type_caster<yf::Head> {
  PYBIND11_TYPE_CASTER(yf::Head, const_name("Plan"));

  bool load(handle plan, bool) {
    static const handle name = PyUnicode_InternFromString("packed");
    const object packed = plan.attr(name);
    if (packed.is_none()) {
      value = yf::read_head(plan);
      plan.attr(name) = bytes(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      memcpy(&value, PyBytes_AsString(packed.ptr()), sizeof value);
    }
    return true;
  }
};

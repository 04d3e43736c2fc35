// Task-aligned assignment (TOOD's, as YOLOv8 uses it). Each object claims the top_k points inside it by
//   align_metric = score ^ alpha * overlap ^ beta,
// a contested point goes to the object that it overlaps most, and a point's weight is its metric, scaled so
// that the object's best equals its best overlap.
//
// No tensor of objects by points exists: a block ranks the points inside one object. Everything
// is in pixels. A Rule says what "inside" and "overlap" mean (overlap_rule.h has the plain one).
#pragma once

#include "assign/points.h"
#include "heads/v8/head.h"

namespace yf {

// By point of the batch.
struct Matches {
  int32_t* matched_gt;  // links
  float* weights;       // they follow the links in memory

  // By row, as the bits of floats. While these are set, `weights` holds the metrics.
  const int32_t *best_overlaps = nullptr, *best_metrics = nullptr;

  static Matches in(int32_t* memory, const Head& head) {
    return {memory, reinterpret_cast<float*>(memory + int64_t{head.batch} * head.boxes)};
  }

  YF_INLINE Floats weight(Floats stored, Ints rows, Mask mask) const {
    if (!best_metrics) return stored;
    return stored * (from_bits(gather(best_overlaps, rows, mask)) /
                     (from_bits(gather(best_metrics, rows, mask)) + 1e-9f));
  }
};

YF_INLINE Floats align_metric(const V8& head, Floats logit, Floats overlap) {
  return power(sigmoid(logit), head.alpha) * power(overlap, head.beta);
}

// Starts to fetch the class logits that choose_aligned reads for a row.
template <class Rule>
YF_INLINE void prefetch_logits(const Rule& rule, int32_t row) {
  const V8& head = rule.head;
  const Object object = rule.objects.at(row);
  if (object.image < 0) return;
  const Rectangle<float> bounds = of_first_lane(
      rule.bounds(rule.region(splat(row), in_pixels(head, in_every_lane(object)), first_lanes(kLanes))));
  for (int level = head.level_count - 1; level >= 0; --level) {
    const CellRange columns = cells_covering(bounds.x, head.levels[level].stride, head.levels[level].columns);
    const CellRange rows = cells_covering(bounds.y, head.levels[level].stride, head.levels[level].rows);
    const Cursor first =
        rule.pred.at(head, Part::kClasses, {object.image, level, 0, rows.first, columns.first});
    for (int32_t i = 0; i <= rows.last - rows.first; ++i) {
      const Cursor logits = first.moved(int64_t{i} * head.levels[level].columns, object.label);
      prefetch(logits.data, logits.offset, logits.step, columns.last + 1 - columns.first);
    }
  }
}

// Starts to fetch the class logit of each of a span's matched points. No two are near each other.
YF_INLINE void prefetch_matched(const Cursor& scores, const Objects& objects, const int32_t* links,
                                int32_t count) {
  if constexpr (kPrefetches) {
    const auto is_matched = [&](int32_t i, Mask mask) { return objects.checked(load(links + i, mask)) > 0; };
    each_passing(count, is_matched, [&](Ints places, Mask mask) {
      each_lane(mask, [&](int lane) {
        const int32_t place = own(places, lane);
        prefetch(scores.data, scores.moved(place, objects.label[links[place] - 1]).offset, 1, 1);
      });
    });
  }
}

// Calls take(mask, metrics, points) with the `count` best points inside an object. The whole block calls it.
// `lift` is added to each metric; with one above 0, points that do not overlap can be chosen too.
template <class Rule, class Take>
YF_INLINE void choose_aligned(const Rule& rule, int32_t row, const Object& object, int32_t count, Take take,
                              float lift = 0.0f) {
  const V8& head = rule.head;
  const Mask all = first_lanes(kLanes);
  const Centred box = in_pixels(head, in_every_lane(object));
  const auto region = rule.region(splat(row), box, all);
  const auto truth = rule.truth(splat(row), box, all);
  const Rectangle<float> bounds = of_first_lane(rule.bounds(region));
  if (kPrefetches && row + 1 < rule.objects.count) prefetch_logits(rule, row + 1);
  const auto scan = [&](TopK& top) {
    for (int level = head.level_count - 1; level >= 0; --level) {  // coarse levels raise the floor cheaply
      scan_region(head, object.image, level, bounds, [&](const Strip& strip, Mask mask) YF_INLINE_LAMBDA {
        mask = mask & rule.contains(region, level, strip.cells);
        if (kPrefetches && top.can_skip(mask)) return;
        const auto predicted = rule.predicted(strip, 1, mask);
        const Floats most = rule.overlap_at_most(predicted, truth);  // the metric is at most its power
        const Mask hopeful =
            mask & (most + lift != 0.0f) & !(power(most, head.beta) + lift < top.floor().value);
        if (top.can_skip(hopeful)) return;
        if (!kPrefetches) mask = hopeful;  // a CPU has fetched them all, and would only wait for the mask
        const Floats logit = rule.pred.at(head, Part::kClasses, strip.place).load(object.label, mask);
        top.offer(hopeful, align_metric(head, logit, rule.overlap(predicted, truth, mask)) + lift,
                  lane_index() + strip.point);
      });
    }
  };
  choose_top_k(count, 0.0f, scan, take);
}

template <class Rule>
struct TaskAligned {
  Rule rule;
  Groups groups;
  Claims claims;
  Matches matches;
  int32_t *best_overlaps, *best_metrics;

  // Only for top_k2: each object's points form a chain. A link is a point's number in its image plus 1.
  int32_t* chains;  // by row
  int32_t* nexts;   // by point
  float* overlaps;  // by point

  YF_INLINE void claim_best(int32_t row) const {
    const Object object = rule.objects.at(row);
    if (object.image < 0) return;
    choose_aligned(rule, row, object, rule.head.top_k,
                   [&](Mask mask, Floats, Ints points) { claims.claim(object.image, row, mask, points); });
  }

  // For Claims::resolve: a point's value is its overlap with an object that it is inside.
  static constexpr float kLeastValue = 0.0f;

  YF_INLINE Mask may_win(Place place, const Centred& box) const {
    const Rectangles reach = rule.reach(box);
    const float stride = rule.head.levels[place.level].stride;
    const float x = point_centre(to_float(place.column), stride),
                y = point_centre(to_float(place.row), stride);
    return (reach.x.low <= x) & (reach.x.high >= x) & (reach.y.low <= y) & (reach.y.high >= y);
  }

  YF_INLINE auto values_at(Place place) const {
    const Strip strip{place, in_every_lane(place), rule.head.box_in_image(place)};
    return [this, strip, predicted = rule.predicted(strip, 0, first_lanes(kLanes))](
               Ints rows, const Centred& box, Mask mask, float floor) {
      mask = mask & rule.contains(rule.region(rows, box, mask), strip.place.level, strip.cells);
      const auto truth = rule.truth(rows, box, mask);
      if (floor > 0.0f) mask = mask & !(rule.overlap_at_most(predicted, truth) < floor);
      return any(mask) ? select(mask, rule.overlap(predicted, truth, mask), 0.0f) : splat(0.0f);
    };
  }

  // Stores each matched point's metric, and finds each object's best.
  YF_INLINE void measure(const Span& span) const {
    const V8& head = rule.head;
    prefetch_matched(rule.pred.at(head, Part::kClasses, span.place), rule.objects,
                     matches.matched_gt + span.box, span.count);
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const int64_t point = span.box + i;
      const Ints rows = load(matches.matched_gt + point, first_lanes(span.count - i)) - 1;
      const Mask matched = rows >= 0;
      if (!any(matched)) continue;
      Strip strip{span.place, cells_from(head, span.place, lane_index() + i),
                  head.box_in_image(span.place) + i};
      strip.place.column += i;
      const Floats logits = rule.pred.at(head, Part::kClasses, strip.place)
                                .picked(lane_index(), gather(rule.objects.label, rows, matched))
                                .load(0, matched);
      const auto truth = rule.truth(rows, in_pixels(head, rule.objects.boxes(rows, matched)), matched);
      const Floats overlap = rule.overlap(rule.predicted(strip, 1, matched), truth, matched);
      const Floats metric = align_metric(head, logits, overlap);
      store(matches.weights + point, matched, metric);
      if (head.top_k2) store(overlaps + point, matched, overlap);
      each_lane(matched, [&](int lane) {
        const int32_t row = own(rows, lane);
        if (head.top_k2) {
          nexts[point + lane] = atomic_exchange(chains + row, strip.point + lane + 1);
        } else {
          note_best(row, own(overlap, lane), own(metric, lane));
        }
      });
    }
  }

  // Floats of 0 or more are in the order of their bits.
  YF_INLINE void note_best(int32_t row, float overlap, float metric) const {
    atomic_max(best_overlaps + row, to_bits(max(0.0f, overlap)));
    atomic_max(best_metrics + row, to_bits(with_nan_first(metric)));
  }

  // On one lane: releases all but the top_k2 best of an object's points.
  YF_INLINE void apply_second_limit(int32_t row) const {
    if (!chains[row]) return;
    const int64_t image_first = int64_t{rule.objects.image[row]} * rule.head.boxes;
    const auto each_point = [&](auto visit) {
      for (int32_t link = chains[row]; link; link = nexts[image_first + link - 1]) {
        visit(Ranked{with_nan_first(matches.weights[image_first + link - 1]), link - 1});
      }
    };
    const auto before = [](Ranked a, Ranked b) { return comes_before(a.value, a.point, b.value, b.point); };

    Ranked last{kInfinity, -1};  // of the points that stay
    for (int32_t kept = 0; kept < rule.head.top_k2; ++kept) {
      Ranked next{0.0f, -1};
      each_point([&](Ranked point) { next = before(last, point) && before(point, next) ? point : next; });
      if (next.point < 0) break;
      last = next;
    }
    each_point([&](Ranked point) {
      if (before(last, point)) {
        matches.matched_gt[image_first + point.point] = 0;
      } else {
        note_best(row, overlaps[image_first + point.point], point.value);
      }
    });
  }
};

// Writes all of `memory`, 2 words for each point of the batch. rule_of(objects, groups) gives the Rule, ready
// for use, and is called only if there are rows.
template <class RuleOf, class More = NothingMore>
std::pair<Objects, Matches> assign_task_aligned(Device& device, const V8& head, const Views& pred,
                                                const Tensor& rows, int32_t* memory, RuleOf rule_of,
                                                const More& more = {}) {
  const int64_t points = int64_t{head.batch} * head.boxes, count = rows.size[0];
  const auto [status, counts, contested, best_overlaps, best_metrics, chains] =
      zeroed(device, int{kStatusSize}, ImageCounts::size(head), 1, count, count, count);
  device.fill(memory, 0, 2 * points * sizeof(int32_t));
  Matches matches = Matches::in(memory, head);
  const auto [objects, groups] = read_groups(device, head, rows, status, counts, more);
  if (count == 0) return {objects, matches};

  matches.best_overlaps = best_overlaps, matches.best_metrics = best_metrics;
  const int64_t chained = head.top_k2 ? points : 0;
  run_task_aligned(
      device, Spans(head, {&pred}),
      TaskAligned<decltype(rule_of(objects, groups))>{
          rule_of(objects, groups), groups, Claims(device, head, memory, contested, count, head.top_k),
          matches, best_overlaps, best_metrics, chains, device.scratch<int32_t>(chained),
          device.scratch<float>(chained)});
  return {objects, matches};
}

template <class Rule>
void run_task_aligned(Device& device, const Spans& spans, const TaskAligned<Rule>& assigner) {
  const V8& head = assigner.rule.head;
  const int64_t objects = assigner.rule.objects.count;
  device.blocks<Rule::kResidentBlocks>(
      objects, 500 + head.boxes / 4,
      YF_TASK(int64_t row) { assigner.claim_best(static_cast<int32_t>(row)); });
  assigner.claims.resolve(device, head, assigner.groups, 100 + objects / 2 / max(head.batch, 1), assigner);
  device.teams(
      spans.count(), spans.cost(0.2) + spans.share_of(500 * objects),
      YF_TASK(int64_t task) { assigner.measure(spans.at(assigner.rule.head, task)); });
  if (head.top_k2) {
    device.each(
        objects, 100, YF_TASK(int64_t row) { assigner.apply_second_limit(static_cast<int32_t>(row)); });
  }
}

inline void write_all_matches(Device& device, const Head& head, const Spans& spans, const Matches& matches,
                              AssignResults results) {
  device.teams(
      spans.count(), spans.cost(1), YF_TASK(int64_t task) {
        const Span span = spans.at(head, task);
        write_matches(span, matches.matched_gt, results, [&](int32_t i, Ints rows, Mask mask) {
          return matches.weight(load(matches.weights + span.box + i, mask), rows, mask);
        });
      });
}

// A head's `assign`, given match(memory), which calls assign_task_aligned.
template <class Match>
const int32_t* export_matches(Device& device, const Head& head, const Views& pred, AssignResults results,
                              Match match) {
  const auto [objects, matches] = match(device.scratch<int32_t>(2 * int64_t{head.batch} * head.boxes));
  write_all_matches(device, head, Spans(head, {&pred}), matches, results);
  return objects.status;
}

}  // namespace yf

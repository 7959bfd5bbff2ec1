// Walking a matrix by the groups that share a scale.
#pragma once

#include <vector>

#include "common/ops.h"
#include "cpu/runtime.h"

namespace qc {

// An [m,k] matrix under scales that each cover `rows` by `columns`.
struct Groups {
  int64_t m, k, rows, columns;

  Groups(int64_t m, int64_t k, Granularity granularity, int64_t size)
      : m(m),
        k(k),
        rows(granularity == Granularity::Tensor  ? m
             : granularity == Granularity::Block ? std::min(size, m)
                                                 : 1),
        columns(granularity == Granularity::Group || granularity == Granularity::Block ? std::min(size, k) : k) {}

  int64_t per_row() const { return ceil_div(k, columns); }
  bool single() const { return rows == m && columns == k; }
  int64_t width() const { return single() ? m * k : columns; }

  // Calls `f(flat offset, count, scale index)` for each part under one scale of `count` columns of a row.
  template <class F>
  void spans(int64_t row, int64_t first, int64_t count, const F& f) const {
    int64_t index = row / rows * per_row() + first / columns, stop = first / columns * columns + columns;
    for (const int64_t last = first + count; first < last; first = stop, stop += columns, ++index) {
      f(row * k + first, std::min(stop, last) - first, index);
    }
  }
};

// Calls `f(flat offset, count, index of the first scale)` in parallel, on segments that cover the matrix. A segment is
// a row, or under a single scale any run of elements; its scale changes every `groups.width()` elements.
template <class F>
void for_each_segment(const Context& context, const Groups& groups, const F& f) {
  if (groups.single()) {
    const int64_t count = groups.m * groups.k;
    return parallel_for(context, count, grain_for(1), [&](int64_t begin, int64_t end) { f(begin, end - begin, 0); });
  }
  parallel_for(context, groups.m, grain_for(groups.k), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) f(row * groups.k, groups.k, row / groups.rows * groups.per_row());
  });
}

// The same, for each part of a segment that lies under one scale.
template <class F>
void for_each_span(const Context& context, const Groups& groups, const F& f) {
  for_each_segment(context, groups, [&, width = groups.width()](int64_t offset, int64_t count, int64_t index) {
    for (int64_t at = 0; at < count; at += width) f(offset + at, std::min(width, count - at), index++);
  });
}

// Dynamic quantization. `measure(offset, count)` gives a Summary of a span, which `merged` joins with others;
// `set_scale(summary, index)` stores a group's scale; and `encode` is then called as by `for_each_segment`. The groups
// of a row are measured and encoded together, while they are in the cache.
template <class Summary, class Measure, class SetScale, class Encode>
void quantize_groups(const Context& context, const Groups& groups, const Measure& measure, const SetScale& set_scale,
                     const Encode& encode) {
  if (groups.single()) {
    std::vector<Summary> by_thread(context.threads);
    for_each_segment(context, groups, [&](int64_t offset, int64_t count, int64_t) {
      by_thread[thread_index()] = by_thread[thread_index()].merged(measure(offset, count));
    });
    Summary whole;
    for (const Summary& part : by_thread) whole = whole.merged(part);
    set_scale(whole, 0);
    return for_each_segment(context, groups, encode);
  }
  const int64_t bands = ceil_div(groups.m, groups.rows);
  parallel_for(context, bands, grain_for(groups.rows * groups.k), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const int64_t top = band * groups.rows, height = std::min(groups.rows, groups.m - top);
      groups.spans(top, 0, groups.k, [&](int64_t offset, int64_t count, int64_t index) {
        Summary summary = measure(offset, count);
        for (int64_t row = 1; row < height; ++row) summary = summary.merged(measure(offset + row * groups.k, count));
        set_scale(summary, index);
      });
      for (int64_t row = top; row < top + height; ++row) encode(row * groups.k, groups.k, band * groups.per_row());
    }
  });
}

// The greatest magnitude, which NaN overrides.
struct Amax {
  float value = 0;
  Amax merged(Amax other) const { return other.value > value || other.value != other.value ? other : *this; }
};

// How far ahead of a span that is being encoded to fetch, in bytes: to the same place in the rows that come next.
inline int64_t fetch_distance(const Groups& groups, int64_t item_bytes) {
  const int64_t band = groups.single() ? 0 : groups.rows * groups.k * item_bytes;
  return std::clamp<int64_t>(band, 4096, 1 << 20);
}

}  // namespace qc

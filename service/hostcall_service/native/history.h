// A kernel's live bytes over time, in bounded memory: when there are too many points, each comes to
// stand for twice as long.
#pragma once

#include <hostcall/layout.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace hostcall {

// The points of one kernel's plot.
struct History {
  // One span of time.
  struct Point {
    u64 time, live_bytes;  // after the last change in its span
    u64 peak_bytes;        // within its span
  };

  static constexpr size_t most_points = 512;

  u64 shift = 10;  // a span is 2^shift nanoseconds
  std::vector<Point> points;

  // Warps read the clock before they have their place in the ring, so time can step back.
  void add(Point point) {
    if (!points.empty() && point.time >> shift <= points.back().time >> shift) {
      Point& last = points.back();
      last = {std::max(last.time, point.time), point.live_bytes,
              std::max(last.peak_bytes, point.peak_bytes)};
      return;
    }
    points.push_back(point);
    if (points.size() <= most_points) return;
    shift++;
    for (Point old : std::exchange(points, {})) add(old);
  }
};

}  // namespace hostcall

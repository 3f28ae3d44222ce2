// The twin of record/order.py, whose docstrings hold here too.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <unordered_map>
#include <utility>

#include "constants.h"

namespace rankwatch {

struct Launch {
    uint64_t index, communicator;
    std::array<uint64_t, MOST_AFTER> after;  // the unused ones are 0
};

class StreamOrder {
public:
    Launch launch(uint64_t index, uint64_t stream, uint64_t communicator) {
        Launch made{index, communicator, {}};
        size_t count = 0;
        for (Entry entry : find(points_, stream)) {
            if (entry.index && (!entry.communicator || entry.communicator != communicator)) made.after[count++] = entry.index;
        }
        if (communicator) made.after[count] = std::exchange(last_[communicator], index);
        return made;
    }

    void hold(uint64_t stream, const Launch& launch) { merge(point_of(stream), {launch.index, launch.communicator}); }

    void record_event(uint64_t event, uint64_t stream) {
        if (events_.size() >= MOST_KEPT) events_.clear();
        events_[event] = find(points_, stream);
    }

    void wait_event(uint64_t event, uint64_t stream) {
        Point& point = point_of(stream);
        for (Entry entry : find(events_, event)) merge(point, entry);
    }

private:
    static constexpr size_t MOST_KEPT = 4096;

    struct Entry {
        uint64_t index, communicator;
    };
    using Point = std::array<Entry, MOST_AFTER - 1>;  // the latest first
    using Points = std::unordered_map<uint64_t, Point>;

    static Point find(const Points& points, uint64_t key) {
        auto found = points.find(key);
        return found == points.end() ? Point{} : found->second;
    }

    Point& point_of(uint64_t stream) {
        if (points_.size() >= MOST_KEPT) points_.clear();
        return points_[stream];
    }

    static void merge(Point& point, Entry added) {
        auto is_same = [&](Entry one) { return added.communicator ? one.communicator == added.communicator : one.index == added.index; };
        auto place = std::find_if(point.begin(), point.end() - 1, is_same);  // or else the oldest gives way
        if (place->index >= added.index) return;
        for (; place != point.begin() && place[-1].index < added.index; place--) *place = place[-1];
        *place = added;
    }

    Points points_, events_;
    std::unordered_map<uint64_t, uint64_t> last_;
};

}  // namespace rankwatch

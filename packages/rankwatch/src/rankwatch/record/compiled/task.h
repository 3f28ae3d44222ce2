// A task as the compiled recorder holds it, and the writes that change its state.
#pragma once

#include <atomic>
#include <mutex>

#include "cuda.h"
#include "order.h"
#include "pool.h"
#include "ring.h"

namespace rankwatch {

// layout.EncodedCall, as far as the ring needs it.
struct EncodedCall {
    std::string arguments, channel, signature, splits;
    uint32_t group;
    bool is_tagged, is_teardown, is_measurable;
    uint64_t communicator;
};

// Says, without blocking and without the GIL, how a launch or a group has ended. STARTED means that it has not.
struct Probe {
    virtual State poll() noexcept = 0;
    virtual ~Probe() = default;
};

struct Task;
using TaskRef = std::shared_ptr<Task>;

struct Task : Entry {
    Launch launch;
    unsigned long waiter;
    size_t waiting_at;  // its place among those that are waited for, from 1
    bool is_followed;
    TaskRef first;  // of its launch, if that is another task

    // What follows is the launch's, and only its first task has it.
    std::vector<TaskRef> others;
    std::atomic<Event> start, before_wait, end;
    std::atomic<Probe*> result;
    bool is_timed, is_retired;

    Task& leader() { return first ? *first : *this; }
    State state() const { return State(__atomic_load_n(reinterpret_cast<const uint8_t*>(&slot.state), __ATOMIC_RELAXED)); }
    bool needs_end_event() const { return !end && (is_timed || !result); }
    bool is_over() const { return !is_open() && slot.state != UNOBSERVED; }

    // The polling thread finds a task in another core's cache.
    void prefetch() const {
        for (size_t line = 0; line < sizeof *this; line += 64) __builtin_prefetch(reinterpret_cast<const char*>(this) + line, 1);
    }

    template <class Visit>
    void each_of_launch(const Visit& visit) {
        visit(*this);
        for (const TaskRef& other : others) visit(*other);
    }
};

// What the job's threads and the polling thread share. Whoever holds the mutex runs no Python and waits for nothing.
struct Tasks {
    std::mutex mutex;
    Ring ring;
    StreamOrder order;
    std::vector<TaskRef> waiting;

    explicit Tasks(void* map) : ring(map) {}

    void update(Task& task) { ring.write(task), ring.publish(); }

    // The caller holds the task, and updates it afterwards.
    void change(Task& task, State state, uint64_t fence, double time) {
        Slot& slot = task.slot;
        if (fence && slot.stream) {
            order.hold(fence, task.launch);
            slot.flags |= HOLDS_STREAM;
            if (!slot.awaited_at) slot.awaited_at = time;
        }
        if (slot.state == ISSUED) ring.accept(task);
        if (state != slot.state) slot.state = state, slot.changed_at = time;
        slot.flags &= ~BLOCKED;
        if (size_t place = task.waiting_at) {
            waiting.back()->waiting_at = place;
            std::swap(waiting[place - 1], waiting.back());
            task.waiting_at = 0;
            waiting.pop_back();
        }
    }

    // `seconds` is negative where they were not measured.
    static void reached(Task& task, double seconds, double time) {
        Slot& slot = task.slot;
        if (seconds >= 0) slot.flags |= MEASURED;
        if (seconds >= 0 || !slot.delay) {
            double at = seconds >= 0 ? slot.changed_at - seconds : task.is_open() ? time : slot.changed_at;
            slot.delay = std::max(at - slot.issued_at, 1e-9);
        }
        slot.flags &= ~QUEUED;
    }
};

using Lock = std::lock_guard<std::mutex>;

}  // namespace rankwatch

// The twin of record/events.py, whose docstrings hold here too. It polls on a thread of its own, without the GIL.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "task.h"

namespace rankwatch {

class EventTracker {
public:
    const Runtime runtime;

    EventTracker(const Runtime& given, Tasks& tasks, double (*clock)(void*), void* clock_state)
        : runtime(given), tasks_(tasks), clock_(clock), clock_state_(clock_state) {}

    CudaError error() const { return has_failed_ ? error_ : CudaError{"", 0}; }

    // On the job's threads. Those that take no lock themselves need it held.

    bool is_current(int device) {
        bool found = false;
        return guarded([&] { found = runtime.current_device() == device; }), found;
    }

    bool add(const TaskRef& task, const TaskRef& first, bool is_timed) {
        if (first) {
            Task& leader = first->leader();
            if (!leader.is_followed || leader.is_retired) return false;
            task->first = first->first ? first->first : first;
            return leader.others.push_back(task), true;
        }
        task->is_timed = is_timed;
        queues_[task->launch.communicator ? task->launch.communicator : -task->launch.index].push_back(task);
        if (++added_ == MOST_UNPOLLED) wake_.notify_one();  // or the ring would fill with tasks that have ended
        return true;
    }

    bool is_last(const Task& leader) {
        auto queue = queues_.find(leader.launch.communicator);
        return queue == queues_.end() || queue->second.empty() || queue->second.back().get() == &leader;
    }

    Event take(const Task& leader) {
        std::vector<Event>& pool = pool_of(leader);
        if (pool.empty()) return nullptr;
        Event event = pool.back();
        return pool.pop_back(), event;
    }

    // Without the lock, as a full queue blocks it. A null event is made here.
    Event place(Event event, const Task& leader, uint64_t stream) {
        bool is_placed = guarded([&] {
            if (!event) runtime.check("EventCreateWithFlags", runtime.EventCreateWithFlags(&event, leader.is_timed ? 0 : DISABLE_TIMING));
            runtime.check("EventRecord", runtime.EventRecord(event, handle_of(stream)));
        });
        return is_placed ? event : nullptr;
    }

    void check_device(Task& task) {
        Event event = task.leader().start;
        if (!event || pauses_ || !is_current(device_of(task.slot.stream))) return;
        guarded([&] { RelaxedCapture relaxed(runtime); runtime.has_passed(event); });
        Lock lock(tasks_.mutex);
        pulse(task.slot.changed_at);
    }

    void end_group(uint32_t group, State state, double time) {
        for (auto& [_, queue] : queues_) {
            for (const TaskRef& leader : queue) {
                leader->each_of_launch([&](Task& task) {
                    if (task.slot.group == group && task.slot.state == STARTED) tasks_.change(task, state, 0, time), tasks_.update(task);
                });
            }
        }
    }

    void watch_group(uint32_t group, std::unique_ptr<Probe>& probe) { groups_.try_emplace(group, std::move(probe)); }

    // The polling thread

    bool is_running() const { return pid_; }

    void start() {
        static EventTracker* latest;
        static int at_exit = std::atexit([] { latest->stop(); });  // before the runtime's own teardown
        latest = this, pid_ = getpid();
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);  // the job's signals are for its own threads
        pthread_t thread;
        bool is_started = !pthread_create(&thread, nullptr, [](void* self) -> void* { return static_cast<EventTracker*>(self)->run(), nullptr; }, this);
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
        if (is_started) pthread_setname_np(thread, "rankwatch poll"), pthread_detach(thread);
        else pid_ = 0;
    }

    void stop() {
        if (pid_ != getpid() || is_stopping_.exchange(true)) return;
        if (polling_.try_lock_for(std::chrono::seconds(2))) polling_.unlock();
    }

    void pause(int change) {
        std::lock_guard turn(polling_);
        pauses_ += change;
    }

    void poll() {
        std::lock_guard turn(polling_);
        if (pauses_ || is_stopping_) return;
        spent_.clear();
        std::vector<Queue*> busy;
        {
            Lock lock(tasks_.mutex);
            added_ = 0;
            for (auto queue = queues_.begin(); queue != queues_.end();) {
                if (queue->second.empty() && int64_t(queue->first) < 0) {
                    queue = queues_.erase(queue);
                } else {
                    if (!queue->second.empty()) busy.push_back(&queue->second);
                    ++queue;
                }
            }
        }
        for (Queue* queue : busy) guarded([&] { poll(*queue); });
        double time = clock_(clock_state_);
        bool is_lost = has_failed_ && !error_.is_sticky();
        Lock lock(tasks_.mutex);
        for (Queue* queue : busy) {
            while (!queue->empty() && (is_lost || queue->size() > SLOTS || !is_open(*queue->front())) && retire(*queue, UNOBSERVED, -1, time)) {
                tasks_.ring.publish();
            }
        }
        pulse(time);
    }

private:
    using Queue = std::deque<TaskRef>;
    static constexpr size_t MOST_UNPOLLED = SLOTS / 4, RETIRED_AT_ONCE = 64;
    static constexpr double LEAST_WAIT = 20e-6, MOST_HIDDEN = 0.001;

    template <class Action>
    bool guarded(const Action& action) {
        if (has_failed_) return false;
        try {
            return action(), true;
        } catch (const CudaError& error) {
            std::call_once(first_error_, [&] { error_ = error, has_failed_ = true; });
            return false;
        }
    }

    std::vector<Event>& pool_of(const Task& leader) { return pools_[device_of(leader.slot.stream) * 2 + leader.is_timed]; }

    void pulse(double time) { tasks_.ring.pulse(polled_at_ = std::max(polled_at_, time), error().is_sticky() ? error_.code : 0); }

    void run() try {
        std::mutex own;
        std::unique_lock lock(own);
        while (!is_stopping_) wake_.wait_for(lock, std::chrono::milliseconds(50)), poll();
    } catch (const std::exception&) {  // out of memory. A pulse that has stopped makes its tasks unknown
    }

    static bool is_open(Task& leader) {
        bool found = false;
        return leader.each_of_launch([&](Task& task) { found |= task.is_open(); }), found;
    }

    // Only this thread takes a task off a queue, so plain pointers stay valid.
    void poll(Queue& queue) {
        Probe* group = nullptr;
        {
            Lock lock(tasks_.mutex);
            leaders_.clear();
            for (const TaskRef& leader : queue) leaders_.push_back(leader.get());
            if (auto found = groups_.find(leaders_[0]->slot.group); found != groups_.end()) group = found->second.get();
        }
        if (int device = device_of(leaders_[0]->slot.stream); device != runtime.current_device()) runtime.check("SetDevice", runtime.SetDevice(device));
        RelaxedCapture relaxed(runtime);
        Task* failed = nullptr;
        size_t ended = count_ended(failed);
        // A device that has faulted fails here, and so is known before any call is said to have failed.
        if (Event event = leaders_.back()->start; event && ended < leaders_.size()) runtime.has_passed(event);
        // After the queries: an abort frees the kernels, whose events then pass.
        if ((group && group->poll() == FAILED) || failed) {
            double time = clock_(clock_state_);
            Lock lock(tasks_.mutex);
            return end_group((failed ? failed : leaders_[0])->slot.group, FAILED, time);
        }
        if (!retire_ended(queue, ended) || ended == leaders_.size()) return;
        Task& next = *leaders_[ended];
        if (!next.start || is_reached(next) || !runtime.has_passed(next.start)) return;
        double time = clock_(clock_state_);
        Lock lock(tasks_.mutex);
        next.each_of_launch([&](Task& task) {
            if (task.slot.flags & QUEUED) Tasks::reached(task, -1, time), tasks_.update(task);
        });
    }

    bool is_reached(Task& leader) {
        Lock lock(tasks_.mutex);
        return !((leader.others.empty() ? leader : *leader.others.back()).slot.flags & QUEUED);
    }

    size_t count_ended(Task*& failed) {
        size_t count = 0;
        for (size_t stride : {64, 8, 1}) {
            for (size_t place = count + stride - 1; place < leaders_.size(); place += stride) {
                Task& leader = *leaders_[place];
                Event end = leader.end;
                Probe* result = leader.result;
                State state = result && leader.state() == STARTED ? result->poll() : leader.state();
                if (state == FAILED && leader.state() == STARTED) return failed = &leader, count;
                if (state == FINISHED || (end && runtime.has_passed(end))) count = place + 1;
                else if (end || result) break;
            }
        }
        return count;
    }

    double seconds(const Task& leader) {
        Event start = leader.start, before_wait = leader.before_wait, end = leader.end;
        if (!(leader.is_timed && start && before_wait && end)) return -1;
        double whole = runtime.seconds(start, end);
        if (whole < 0 || before_wait == start) return whole;
        double waited = std::max(runtime.seconds(before_wait, end), 0.0);
        return waited >= LEAST_WAIT || whole - waited < MOST_HIDDEN ? whole : -1;
    }

    // A few at a time, so that no call of the job's waits long for the lock.
    bool retire_ended(Queue& queue, size_t ended) {
        for (size_t place = 0; place < ended; place += RETIRED_AT_ONCE) {
            size_t count = std::min(ended - place, RETIRED_AT_ONCE), retired = 0;
            double measured[RETIRED_AT_ONCE], time = clock_(clock_state_);
            for (size_t one = 0; one < count; one++) leaders_[place + one]->prefetch();
            for (size_t one = 0; one < count; one++) measured[one] = seconds(*leaders_[place + one]);
            std::unique_lock lock(tasks_.mutex);
            while (retired < count && retire(queue, FINISHED, measured[retired], time)) retired++;
            if (retired) tasks_.ring.publish();
            lock.unlock();
            spent_.clear();
            if (retired < count) return false;
        }
        return true;
    }

    bool retire(Queue& queue, State state, double seconds, double time) {
        Task& leader = *queue.front();
        bool is_issuing = false;
        leader.each_of_launch([&](Task& task) { is_issuing |= task.slot.state == ISSUED; });
        if (is_issuing) return false;
        leader.each_of_launch([&](Task& task) {
            if (task.is_open()) tasks_.change(task, state, 0, time);
            if (state == FINISHED) Tasks::reached(task, seconds, time);
            tasks_.ring.write(task);
        });
        std::vector<Event>& pool = pool_of(leader);
        Event start = leader.start, before_wait = leader.before_wait;
        for (Event event : {start, before_wait == start ? nullptr : before_wait, leader.end.load()}) {
            if (event) pool.push_back(event);
        }
        if (Probe* result = leader.result.exchange(nullptr)) spent_.emplace_back(result);
        leader.is_retired = true;
        leader.others.clear();
        return queue.pop_front(), true;
    }

    Tasks& tasks_;
    double (*clock_)(void*);
    void* clock_state_;
    std::unordered_map<uint64_t, Queue> queues_;
    std::unordered_map<int, std::vector<Event>> pools_;
    std::unordered_map<uint32_t, std::unique_ptr<Probe>> groups_;
    size_t added_ = 0;
    double polled_at_ = 0;

    std::atomic<bool> has_failed_{false}, is_stopping_{false};
    std::atomic<int> pauses_{0};
    std::once_flag first_error_;
    CudaError error_{"", 0};

    std::timed_mutex polling_;
    std::condition_variable wake_;
    std::vector<Task*> leaders_;
    std::vector<std::unique_ptr<Probe>> spent_;  // freed without the lock, as that runs the framework's code
    pid_t pid_ = 0;
};

}  // namespace rankwatch

// The twin of the core's tracking/works.py and inflight.py, whose docstrings hold here too.
#pragma once

#include <list>

#include "plans.h"

namespace {

using Work = c10::intrusive_ptr<c10d::Work>;
using Future = c10::intrusive_ptr<c10::ivalue::Future>;

struct InFlight;
using InFlightRef = std::shared_ptr<InFlight>;

struct InFlight {
    PlanRef plan;
    c10::SmallVector<TaskRef, 1> tasks;
    Numbers outputs;
    int pass = -1;
    bool has_result = false, is_listed = false;
    std::atomic<bool> has_unseen_wait = false;
    const c10d::Work* address = nullptr;
    std::list<InFlightRef>::iterator place;

    // The GIL guards these. Only a call on the host holds its Work, as nothing else shows its end.
    Work work;
    Future future;
    int ticks = 0;
    bool is_dropped = false;

    bool is_open() const {
        return std::any_of(tasks.begin(), tasks.end(), [](const TaskRef& task) { return task->is_open(); });
    }

    bool is_over() const {
        return std::all_of(tasks.begin(), tasks.end(), [](const TaskRef& task) { return task->is_over(); });
    }

    void expect_unseen_wait() {
        if (plan->is_on_host || has_result) {
            for (const TaskRef& task : tasks) writer().expect_unseen_wait(task);
        }
    }

    // It needs the GIL.
    void fail(py::handle error) {
        for (const TaskRef& task : tasks) ask("fail", as_record(task), error);
    }

    // It needs the GIL. Whoever holds a Work there can wait through it, and is seen doing so.
    bool is_held_by_python() const {
        static const py::detail::type_info* type = py::detail::get_type_info(typeid(c10d::Work));
        return address && py::detail::get_object_handle(address, type);
    }

    // It needs the GIL. gloo's messages have none.
    bool has_future() {
        if (!future && work && plan->has_future) {
            try {
                future = work->getFuture();
            } catch (const std::exception&) {
                plan->has_future = false;
            }
        }
        return bool(future);
    }

    void poll_future() {
        if (has_future() && future->completed()) writer().finish(tasks[0], future->hasError() ? rw::FAILED : rw::FINISHED);
    }
};

// What NCCL's watchdog says of a call. Its future holds no tensor.
class Result final : public rw::Probe {
public:
    explicit Result(Future future) : future_(std::move(future)) {}

    static void* operator new(size_t) { return rw::Pooled<Result>().allocate(1); }
    static void operator delete(void* block) { rw::Pooled<Result>().deallocate(static_cast<Result*>(block), 1); }

    rw::State poll() noexcept override try {
        if (!future_->completed()) return rw::STARTED;
        return future_->hasError() || future_->constValue().toInt() ? rw::FAILED : rw::FINISHED;
    } catch (const std::exception&) {
        return rw::STARTED;
    }

private:
    Future future_;
};

// One wait for one call, in two halves. Each may block in CUDA, so neither is for a thread that holds the GIL.
class Wait {
public:
    Wait(InFlightRef call, bool blocks, bool is_timed) : call_(std::move(call)), blocks_(blocks || is_timed), is_timed_(is_timed) {}

    InFlight& call() const { return *call_; }
    bool begins_with_an_event() const { return call_->tasks[0]->is_timed && !call_->tasks[0]->end; }
    bool ends_with_an_event() const { return stream_ && call_->tasks[0]->needs_end_event(); }

    void begin() {
        OnDevice device(*call_->plan);
        stream_ = call_->is_open() && !device.is_capturing() ? device.stream : 0;
        for (const TaskRef& task : call_->tasks) {
            if (stream_) writer().ordering(task, stream_);
            if (blocks_) writer().waiting(task, is_timed_ ? rw::TIMED : 0);
        }
    }

    void end() {
        std::optional<OnDevice> device;
        if (ends_with_an_event()) device.emplace(*call_->plan);
        for (const TaskRef& task : call_->tasks) call_->plan->is_on_host ? void(writer().finish(task, rw::FINISHED)) : writer().waited(task, stream_);
    }

    // It needs the GIL.
    void fail(py::handle error) {
        if (call_->plan->is_on_host && is_timed_) writer().waited(call_->tasks[0], 0);
        else call_->fail(error);
    }

private:
    InFlightRef call_;
    bool blocks_, is_timed_;
    uint64_t stream_ = 0;
};

// A call leaves the table while someone else holds it, so that no Work or plan is freed under the lock.
class Works {
public:
    void launched(const InFlightRef& call, Work work, bool is_synchronous) {
        const Plan& plan = *call->plan;
        std::unique_ptr<rw::Probe> result = work && plan.has_result ? result_of(*work, *call->plan) : nullptr;
        call->has_result = bool(result);
        std::optional<OnDevice> device;
        if (is_synchronous && plan.is_on_nccl) device.emplace(plan);
        for (const TaskRef& task : call->tasks) {
            bool is_awaited = is_synchronous || (call->has_result && !plan.is_message);
            writer().start(task, plan.is_on_host, !is_awaited, device ? device->stream : 0, std::move(result));
        }
        if (!work && is_synchronous) return;
        if (is_synchronous) call->outputs.clear();
        call->address = work.get();
        if (plan.is_on_host) call->work = std::move(work);
        add(call);
    }

    InFlightRef find(const c10d::Work* work) {
        Lock lock(mutex_);
        auto found = by_work_.find(work);
        return found == by_work_.end() ? nullptr : *found->second->place;
    }

    // A Work that is not followed may lie where one that was has been freed.
    void disown(const c10d::Work* work) {
        Lock lock(mutex_);
        by_work_.erase(work);
    }

    template <class Test>
    std::vector<InFlightRef> select(const Test& test) {
        std::vector<InFlightRef> found;
        Lock lock(mutex_);
        std::copy_if(calls_.begin(), calls_.end(), std::back_inserter(found), [&](const InFlightRef& call) { return test(*call); });
        return found;
    }

    std::vector<InFlightRef> all() { return select([](const InFlight&) { return true; }); }

    void remove(InFlight& call) {
        Lock lock(mutex_);
        if (!std::exchange(call.is_listed, false)) return;
        if (auto found = by_work_.find(call.address); found != by_work_.end() && found->second == &call) by_work_.erase(found);
        calls_.erase(call.place);
    }

    // It needs the GIL. A Work reaches Python a moment after its call returns, so only a second tick finds it dropped.
    void tidy() {
        std::vector<InFlightRef> calls = all();
        for (size_t place = 0; place < calls.size(); place++) {
            InFlight& call = *calls[place];
            if (call.plan->is_on_host) call.poll_future();
            if (call.is_open() && call.ticks++ && !call.is_dropped && !call.is_held_by_python()) drop(call);
            // A task whose end cannot be seen stays for the wait that may still come.
            if (call.is_over() || (!call.is_open() && calls.size() - place > MOST_CLOSED)) remove(call);
        }
    }

private:
    static constexpr size_t MOST_CLOSED = 1024;

    static std::unique_ptr<rw::Probe> result_of(c10d::Work& work, Plan& plan) {
        try {
            if (Future future = plan.has_future ? work.getFutureResult() : Future()) return std::make_unique<Result>(std::move(future));
        } catch (const std::exception&) {
            plan.has_future = false;
        }
        return nullptr;
    }

    void add(const InFlightRef& call) {
        std::unique_lock lock(mutex_);
        call->place = calls_.insert(calls_.end(), call), call->is_listed = true;
        if (call->address) by_work_[call->address] = call.get();
        if (calls_.size() < most_) return;
        lock.unlock();  // ticks need the GIL, and may not come
        for (const InFlightRef& over : select([](const InFlight& one) { return !one.is_open() && one.plan->is_on_nccl; })) remove(*over);
        lock.lock();
        most_ = 2 * calls_.size() + MOST_CLOSED;
    }

    void drop(InFlight& call) {
        call.is_dropped = true;
        call.expect_unseen_wait();
        const TaskRef& task = call.tasks[0];
        if (call.plan->is_on_host && !call.has_future() && !(task->slot.flags & rw::BLOCKED)) writer().finish(task, rw::UNOBSERVED);
        {
            Lock lock(mutex_);
            if (auto found = by_work_.find(call.address); found != by_work_.end() && found->second == &call) by_work_.erase(found);
        }
        call.work.reset();
    }

    std::mutex mutex_;
    std::list<InFlightRef> calls_;
    std::unordered_map<const c10d::Work*, InFlight*> by_work_;
    size_t most_ = MOST_CLOSED;
};
Works* works;

// The twin of inflight.Batches.
struct Batch {
    int depth = 0;
    TaskRef first;
    InFlightRef call;

    // The batch that is about to be launched, if it holds a call.
    InFlightRef end() {
        if (!depth || --depth) return nullptr;
        first = nullptr;
        if (call) {
            for (const TaskRef& task : call->tasks) writer().waiting(task, 0);
        }
        return std::exchange(call, nullptr);
    }
};
thread_local Batch batch;

}  // namespace

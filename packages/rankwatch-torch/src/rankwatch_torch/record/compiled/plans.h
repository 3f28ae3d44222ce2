// What Python has said of each kind of call, and of each stream.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "arguments.h"

namespace {

// tracking.CallPlan
struct Plan {
    Shared python, python_encoded;
    rw::EncodedCall encoded;
    c10::Device device{c10::kCPU};
    bool is_on_host, is_timed, is_on_nccl, is_synchronous, has_result, wait_blocks, is_message;
    std::atomic<bool> has_future = true;
};
using PlanRef = std::shared_ptr<Plan>;
using Replayed = std::shared_ptr<const std::vector<PlanRef>>;

// The twin of tracking.GroupFailures. A weak reference to a backend would put off its destructor; one to a group does not.
class GroupFailure final : public rw::Probe {
public:
    GroupFailure(const Group& group, c10::DeviceType device) : group_(group), device_(device) {}

    rw::State poll() noexcept override try {
        Group group = is_over_ ? Group() : group_.lock();
        c10d::ErrorType error = group ? group->getBackend(device_)->getError() : c10d::ErrorType::SUCCESS;
        bool has_failed = error == c10d::ErrorType::TIMEOUT || error == c10d::ErrorType::COMM_ERROR;
        is_over_ |= has_failed;
        return has_failed ? rw::FAILED : rw::STARTED;
    } catch (const std::exception&) {  // it has no such flag
        return is_over_ = true, rw::STARTED;
    }

private:
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
    c10::DeviceType device_;
    bool is_over_ = false;
};

class Plans {
public:
    // Null for a call that is not recorded. `connect` is set for one that creates its group's communicator.
    PlanRef get(const Arguments& given, const Group& group, std::optional<rw::EncodedCall>& connect) {
        std::unique_lock lock(mutex_);
        if (auto found = plans_.find(given); found != plans_.end()) return found->second.plan;
        uint64_t generation = generation_;
        lock.unlock();
        bool is_lasting = false;
        Cached cached{make(given, group, connect, is_lasting), c10::weak_intrusive_ptr(group)};
        Map dropped;
        lock.lock();
        if (is_lasting && generation == generation_) {
            if (plans_.size() >= MOST_PLANS || splits_ >= MOST_SPLITS) dropped.swap(plans_), splits_ = 0;
            splits_ += given.send_splits.size() + given.recv_splits.size();
            plans_.emplace(given, cached);
        }
        lock.unlock();  // before a plan is freed, which takes the GIL
        return cached.plan;
    }

    // The calls that a replay of this graph sends. It needs the GIL.
    Replayed of_graph(py::handle graph) {
        if (auto found = graphs_.find(graph.ptr()); found != graphs_.end()) return found->second;
        std::vector<PlanRef> calls;
        py::object answer = ask("replayed", graph);
        for (py::handle call : answer.is_none() ? py::list() : py::list(answer)) calls.push_back(from_python(call[py::int_(0)], call[py::int_(1)], false));
        return graphs_[graph.ptr()] = std::make_shared<const std::vector<PlanRef>>(std::move(calls));
    }

    // It needs the GIL.
    void forget() {
        std::exchange(graphs_, {});
        Map dropped;
        Lock lock(mutex_);
        dropped.swap(plans_), splits_ = 0, generation_++;
    }

    // The recorder's number for one of torch's streams.
    uint64_t stream_number(c10::StreamId id, c10::DeviceIndex device) {
        static thread_local struct { c10::StreamId id; c10::DeviceIndex device; uint64_t number; } last;
        if (last.number && last.id == id && last.device == device) return last.number;
        std::unique_lock lock(mutex_);
        auto found = streams_.find({id, device});
        uint64_t number = found == streams_.end() ? 0 : found->second;
        if (!number) {
            lock.unlock();
            {
                rw::Gil gil;
                number = ask("stream_number", id, int(device)).cast<uint64_t>();
            }
            lock.lock();
            if (streams_.size() >= MOST_PLANS) streams_.clear();
            streams_[{id, device}] = number;
        }
        return last = {id, device, number}, number;
    }

    uint64_t current_stream(c10::Device device) {
        c10::impl::VirtualGuardImpl runtime(device.type());
        c10::Stream stream = runtime.getStream(device.has_index() ? device : runtime.getDevice());
        return stream_number(stream.id(), stream.device_index());
    }

private:
    static constexpr size_t MOST_PLANS = 1024, MOST_SPLITS = 16384;

    struct Cached {
        PlanRef plan;
        c10::weak_intrusive_ptr<c10d::ProcessGroup> group;  // so that no other group takes its address
    };
    using Map = std::unordered_map<Arguments, Cached, Arguments::Hash>;

    static py::tuple as_tuple(const Numbers& numbers) {
        py::tuple made(numbers.size());
        for (size_t place = 0; place < numbers.size(); place++) made[place] = numbers[place];
        return made;
    }

    static PlanRef from_python(py::object said, py::object encoded, bool is_message) {
        auto is = [&](const char* name) { return said.attr(name).cast<bool>(); };
        return PlanRef(new Plan{share(said), share(encoded), rw::TaskWriter::read(encoded.ptr()), said.attr("device").cast<c10::Device>(), is("is_on_host"),
                                is("is_timed"), is("is_on_nccl"), is("is_synchronous"), is("has_result"), is("wait_blocks"), is_message});
    }

    static PlanRef make(const Arguments& given, const Group& group, std::optional<rw::EncodedCall>& connect, bool& is_lasting) {
        rw::Gil gil;
        const Arguments::Fixed& fixed = given.fixed;
        py::object dtype = fixed.dtype < 0 ? py::none() : py::cast(at::ScalarType(fixed.dtype));
        c10::Device device(c10::DeviceType(fixed.device_type), fixed.device_index);
        py::object answer = ask("plan", fixed.schema->python, group, bool(fixed.is_batched), device, dtype, fixed.count, fixed.reduce_op,
                                fixed.root, fixed.peer, fixed.tag, bool(fixed.is_async), as_tuple(given.send_splits), as_tuple(given.recv_splits));
        if (answer.is_none()) return {};
        py::tuple parts = answer;
        py::object said = parts[0], encoded = parts[1], connecting = parts[2];
        if (said.is_none()) return {};  // it may be recorded later, once its world is known
        if (!connecting.is_none()) connect = rw::TaskWriter::read(connecting.ptr());
        PlanRef plan = from_python(said, encoded, fixed.peer >= 0);
        if (plan->is_on_nccl && plan->encoded.group) writer().watch_group(plan->encoded.group, std::make_unique<GroupFailure>(group, device.type()));
        writer().count_notes();
        return is_lasting = true, plan;
    }

    std::mutex mutex_;
    Map plans_;
    std::unordered_map<PyObject*, Replayed> graphs_;  // the GIL guards it. A graph at an old address is captured first
    std::map<std::pair<c10::StreamId, c10::DeviceIndex>, uint64_t> streams_;
    uint64_t generation_ = 0;
    size_t splits_ = 0;  // in the plans: each list is as long as its group, and may never come again
};
Plans* plans;

// The twin of streams.on_device, with the current stream there.
class OnDevice {
public:
    uint64_t stream = 0;

    explicit OnDevice(const Plan& plan) {
        if (!plan.is_on_nccl) return;
        rw::EventTracker* events = writer().events();
        if (!events || !events->is_current(plan.device.index())) guard_.reset_device(plan.device);
        stream = plans->current_stream(plan.device);
    }

    // CUDA's default stream is never captured.
    bool is_capturing() const {
        if (!stream || !rw::handle_of(stream)) return false;
        rw::EventTracker* events = writer().events();
        if (!events) {
            rw::Gil gil;
            return ask("is_capturing").ptr() == Py_True;
        }
        int status = 0;
        if (events->runtime.StreamIsCapturing(rw::handle_of(stream), &status)) events->runtime.GetLastError();
        return status;
    }

private:
    c10::OptionalDeviceGuard guard_;
};

}  // namespace

// The twin of record/writer.py, whose docstrings hold here too. An adapter's compiled module includes this file.
// No method needs the GIL. One that meets a new call site or new labels takes it, and may throw Raised.
#pragma once

#include "sites.h"
//
#include <sys/syscall.h>

#include "events.h"

namespace rankwatch {

// Where a call is made on behalf of another thread: the key of that thread's stack, and a way to get its frame.
struct OnBehalfOf {
    uint64_t key = 0;
    PyObject* (*frame)(void*) = nullptr;  // a new reference, or null with an exception set
    void* argument = nullptr;
};

class TaskWriter {
public:
    // Borrowed from the Python object that owns the writer. Without a clock it reads CLOCK_MONOTONIC.
    struct Python {
        PyObject *notes, *clock, *site_of, *labels;
        const uint64_t* label_changes;
    };

    Tasks tasks;
    uint64_t last_call = 0;
    PyObject* (*as_record)(TaskWriter&, const TaskRef&, PyObject* encoded) = nullptr;

    TaskWriter(void* map, Python python, unsigned long main_thread) : tasks(map), python_(python), main_thread_(main_thread) {}
    ~TaskWriter() { delete events_.load(); }

    EventTracker* events() const { return events_; }

    double now() const {
        if (python_.clock) {
            Gil gil;
            double time = PyFloat_AsDouble(Owned(PyObject_CallNoArgs(python_.clock)).object);
            return PyErr_Occurred() ? throw Raised() : time;
        }
        timespec time;
        return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec + time.tv_nsec * 1e-9;
    }

    // Tasks

    TaskRef begin(const EncodedCall& call, uint8_t flags, uint64_t stream, const sites::Here& here, const OnBehalfOf& other, const TaskRef& first) {
        double time = now();
        if (*python_.label_changes != labels_read_) read_labels();
        EventTracker* events = stream ? events_.load() : nullptr;
        bool can_follow = events && (first || (device_of(stream) >= 0 && events->is_current(device_of(stream))));
        TaskRef task = std::allocate_shared<Task>(Pooled<Task>());
        Slot& slot = task->slot;
        call.arguments.copy(slot.arguments, ARGUMENTS_SIZE);
        slot.group = call.group, slot.stream = stream, slot.flags = flags;
        slot.issued_at = slot.awaited_at = slot.changed_at = time;

        std::unique_lock lock(tasks.mutex);
        uint64_t key = sites::mix(here.key, nullptr) ^ other.key;
        if (auto found = sites_.find(key); found != sites_.end() && !here.is_handling_an_exception) {
            slot.site = found->second;
        } else {
            lock.unlock();
            slot.site = new_site(other);
            lock.lock();
            if (slot.site && !here.is_handling_an_exception) sites_[key] = slot.site;
        }
        tasks.ring.add(*task, call.channel, call.is_tagged, call.signature, labels_.empty() ? std::string_view(call.splits) : with_labels(call.splits));
        if (!call.is_teardown) last_call = slot.index;
        block(task);
        if (stream) {
            const TaskRef& leader = first && first->slot.stream ? first : no_task_;
            set_launch(*task, leader ? leader->launch : tasks.order.launch(slot.index, stream, call.communicator));
            task->is_followed = can_follow && (leader || !first) && events->add(task, leader, call.is_measurable && is_sampled(slot.seq));
            if (task->is_followed) slot.flags |= QUEUED;
        }
        tasks.update(*task);
        if (task->is_followed && !task->first) place(*task, task->start, stream, lock);
        return task;
    }

    // `result` shows when its launch has ended.
    bool start(const TaskRef& task, bool is_observed, bool waits_seen, uint64_t fence, std::unique_ptr<Probe> result = {}) {
        double time = now();
        std::unique_lock lock(tasks.mutex);
        if (!task->is_open()) return false;
        if (waits_seen) task->slot.awaited_at = 0;
        tasks.change(*task, is_observed || task->is_followed ? STARTED : UNOBSERVED, fence, time);
        tasks.update(*task);
        Task& leader = task->leader();
        if (result && is_tracked(leader) && !leader.result) leader.result = result.release();
        if (fence && can_mark(leader, fence)) leader.before_wait = leader.start.load(), place(leader, leader.end, fence, lock);
        return true;
    }

    void expect_unseen_wait(const TaskRef& task) {
        double time = now();
        Lock lock(tasks.mutex);
        if (!task->slot.awaited_at) task->slot.awaited_at = time, tasks.update(*task);
    }

    void waiting(const TaskRef& task, uint8_t flags) {
        double time = now();
        Lock lock(tasks.mutex);
        if (Slot& slot = task->slot; !task->is_over()) {
            slot.flags = (slot.flags & ~(TIMED | MAIN_THREAD)) | flags;
            block(task);
            if (!slot.awaited_at) slot.awaited_at = time;
            tasks.update(*task);
        }
    }

    void ordering(const TaskRef& task, uint64_t stream) {
        Task& leader = task->leader();
        if (!leader.is_timed) return;
        std::unique_lock lock(tasks.mutex);
        if (!leader.before_wait && can_mark(leader, stream) && events()->is_last(leader)) place(leader, leader.before_wait, stream, lock);
    }

    void waited(const TaskRef& task, uint64_t fence) {
        double time = now();
        std::unique_lock lock(tasks.mutex);
        if (task->waiting_at || (fence && !task->is_over())) tasks.change(*task, task->slot.state, fence, time), tasks.update(*task);
        Task& leader = task->leader();
        if (fence && leader.needs_end_event() && can_mark(leader, fence)) place(leader, leader.end, fence, lock);
    }

    bool finish(const TaskRef& task, State state) {
        if (state == FAILED && task->is_followed) events()->check_device(*task);
        double time = now();
        Lock lock(tasks.mutex);
        bool was_open = task->is_open();
        if (!task->is_over()) tasks.change(*task, state, 0, time), tasks.update(*task);
        return was_open;
    }

    // It needs the GIL.
    void count_notes() {
        uint64_t size = PyLong_AsUnsignedLongLong(Owned(PyObject_GetAttrString(python_.notes, "size")).object);
        if (PyErr_Occurred()) throw Raised();
        Lock lock(tasks.mutex);
        tasks.ring.progress.notes = size;
    }

    // The device

    void record_event(uint64_t event, uint64_t stream) {
        Lock lock(tasks.mutex);
        tasks.order.record_event(event, stream);
    }

    void wait_event(uint64_t event, uint64_t stream) {
        Lock lock(tasks.mutex);
        tasks.order.wait_event(event, stream);
    }

    // It needs the GIL. With a clock of Python's, it is for whoever calls `poll`.
    void use_runtime(const Runtime& runtime) {
        if (events_) return;
        events_ = new EventTracker(runtime, tasks, [](void* self) { return static_cast<TaskWriter*>(self)->now(); }, this);
        if (!python_.clock) events()->start();
    }

    // The probe says FAILED once, when the group's launches have.
    void watch_group(uint32_t group, std::unique_ptr<Probe> probe) {
        Lock lock(tasks.mutex);
        if (events_) events()->watch_group(group, probe);
    }

    // It needs the GIL.
    static EncodedCall read(PyObject* encoded) {
        enum Field { ARGUMENTS = 4, CHANNEL, SIGNATURE, SPLITS, IS_TAGGED, IS_TEARDOWN, IS_MEASURABLE, COMMUNICATOR, FIELDS, GROUP = 2 };
        if (!PyTuple_Check(encoded) || PyTuple_GET_SIZE(encoded) != FIELDS) PyErr_SetString(PyExc_TypeError, "expected an EncodedCall"), throw Raised();
        auto field = [&](Field name) { return PyTuple_GET_ITEM(encoded, name); };
        EncodedCall call{bytes(field(ARGUMENTS)), bytes(field(CHANNEL)), bytes(field(SIGNATURE)), bytes(field(SPLITS)),
                         uint32_t(PyLong_AsUnsignedLong(field(GROUP))), field(IS_TAGGED) == Py_True, field(IS_TEARDOWN) == Py_True,
                         field(IS_MEASURABLE) == Py_True, PyLong_AsUnsignedLongLong(field(COMMUNICATOR))};
        return PyErr_Occurred() ? throw Raised() : std::move(call);
    }

    struct Owned {
        PyObject* object;
        explicit Owned(PyObject* made) : object(made ? made : throw Raised()) {}
        Owned(const Owned&) = delete;
        ~Owned() { Py_DECREF(object); }
    };

private:
    static std::string bytes(PyObject* object) {
        if (!object || !PyBytes_Check(object)) PyErr_SetString(PyExc_TypeError, "expected bytes"), throw Raised();
        return {PyBytes_AS_STRING(object), size_t(PyBytes_GET_SIZE(object))};
    }

    static bool is_sampled(uint64_t seq) { return seq && (seq <= SAMPLED_FIRST || seq % SAMPLE_PERIOD < SAMPLED_RUN); }
    static bool is_tracked(const Task& leader) { return leader.is_followed && !leader.is_retired; }

    static void set_launch(Task& task, const Launch& launch) {
        auto back = [&](uint64_t index) { return index && task.slot.index - index <= FARTHEST ? task.slot.index - index : 0; };
        task.launch = launch, task.slot.launch = back(launch.index);
        for (size_t place = 0; place < MOST_AFTER; place++) task.slot.after[place] = back(launch.after[place]);
    }

    bool can_mark(const Task& leader, uint64_t stream) {
        return is_tracked(leader) && !leader.end && device_of(stream) == device_of(leader.slot.stream) && events()->is_current(device_of(stream));
    }

    // It gives up the lock.
    void place(Task& leader, std::atomic<Event>& where, uint64_t stream, std::unique_lock<std::mutex>& lock) {
        Event event = events()->take(leader);
        lock.unlock();
        where.store(events()->place(event, leader, stream), std::memory_order_release);
    }

    void block(const TaskRef& task) {
        // A forked child has a writer of its own.
        static thread_local struct { const TaskWriter* writer; uint32_t id; } thread;
        if (thread.writer != this) thread = {this, uint32_t(syscall(SYS_gettid))};
        task->waiter = (unsigned long)pthread_self();
        task->slot.thread = thread.id;
        task->slot.flags |= BLOCKED | (task->waiter == main_thread_ ? MAIN_THREAD : 0);
        if (!task->waiting_at) tasks.waiting.push_back(task), task->waiting_at = tasks.waiting.size();
    }

    uint32_t new_site(const OnBehalfOf& other) {
        Gil gil;
        Owned behalf(other.frame ? other.frame(other.argument) : Py_NewRef(Py_None));
        PyFrameObject* frame = PyEval_GetFrame();
        Owned answer(PyObject_CallFunctionObjArgs(python_.site_of, frame ? (PyObject*)frame : Py_None, behalf.object, nullptr));
        count_notes();
        return PyLong_Check(answer.object) ? PyLong_AsUnsignedLong(answer.object) : 0;
    }

    void read_labels() {
        Gil gil;
        uint64_t changes = *python_.label_changes;
        std::string labels = bytes(PyTuple_GetItem(Owned(PyObject_GetAttrString(python_.labels, "current")).object, 1));
        if (int64_t negated = -int64_t(labels.size())) labels.insert(0, reinterpret_cast<char*>(&negated), sizeof negated);
        Lock lock(tasks.mutex);
        labels_.swap(labels), labels_read_ = changes;
    }

    std::string_view with_labels(const std::string& splits) { return extras_.assign(labels_).append(splits); }

    const Python python_;
    const unsigned long main_thread_;
    const TaskRef no_task_;
    std::atomic<EventTracker*> events_{nullptr};
    std::unordered_map<uint64_t, uint32_t> sites_;
    std::string labels_, extras_;
    std::atomic<uint64_t> labels_read_{UINT64_MAX};
};

// The name of the capsule in which a TaskWriter passes from the core's module to an adapter's.
inline const char* capsule_name() {
    static const std::string name = "rankwatch.TaskWriter " + std::to_string(sizeof(TaskWriter)) + " " + std::to_string(sizeof(Task));
    return name.c_str();
}

}  // namespace rankwatch

// Python's view of writer.h, with the methods of record/writer.py.
#define PY_SSIZE_T_CLEAN
#include "writer.h"
//
#include "terminate.h"

namespace rankwatch {
namespace {

using Owned = TaskWriter::Owned;
using Arguments = PyObject* const*;

struct Record {
    PyObject_HEAD
    PyObject* encoded;  // None for a task that Python never asks its call
    TaskRef task;
    uint64_t writer;
};

struct Writer {
    PyObject_HEAD
    TaskWriter* core;
    Py_buffer map, label_changes;
    PyObject *notes, *clock, *site_of, *labels;
    uint64_t serial;
};

PyTypeObject* record_type;
PyObject* states;
std::unordered_map<const TaskWriter*, uint64_t> serials;

void require(bool condition, const char* message) {
    if (!condition) PyErr_SetString(PyExc_TypeError, message), throw Raised();
}

uint64_t number(PyObject* object) {
    uint64_t value = PyLong_AsUnsignedLongLong(object);
    if (value == UINT64_MAX && PyErr_Occurred()) throw Raised();
    return value;
}

State state_of(PyObject* object) {
    uint8_t state = ISSUED;
    while (state <= UNOBSERVED && PyTuple_GET_ITEM(states, state) != object) state++;
    return require(state <= UNOBSERVED, "expected a State"), State(state);
}

// Null for another writer's: the job may still hold those of the one that this has taken over from.
TaskRef task_of(Writer& self, PyObject* object) {
    return Py_IS_TYPE(object, record_type) && ((Record*)object)->writer == self.serial ? ((Record*)object)->task : nullptr;
}

PyObject* as_record(TaskWriter& writer, const TaskRef& task, PyObject* encoded) {
    auto* record = (Record*)PyType_GenericAlloc(record_type, 0);
    if (record) record->encoded = Py_NewRef(encoded), record->writer = serials[&writer], new (&record->task) TaskRef(task);
    return (PyObject*)record;
}

// For what may call CUDA, which blocks while a stream's queue is full.
class WithoutGil {
public:
    explicit WithoutGil(bool is_needed) : thread_(is_needed ? PyEval_SaveThread() : nullptr) {}
    ~WithoutGil() noexcept(false) {  // which ends a daemon thread while the interpreter exits
        if (thread_) PyEval_RestoreThread(thread_);
    }

private:
    PyThreadState* thread_;
};

PyObject* none() { return Py_NewRef(Py_None); }

PyObject* begin(Writer& self, Arguments args) {
    EncodedCall call = TaskWriter::read(args[0]);
    uint64_t flags = number(args[1]), stream = number(args[2]);
    OnBehalfOf other;
    if (PyFrame_Check(args[3])) other = {sites::of_frame((PyFrameObject*)args[3]), [](void* frame) { return Py_NewRef((PyObject*)frame); }, args[3]};
    TaskRef task = task_of(self, args[4]);
    sites::Here here = sites::here();
    {
        WithoutGil released(stream && self.core->events());
        task = self.core->begin(call, flags, stream, here, other, task);
    }
    return as_record(*self.core, task, args[0]);
}

// A step in a task's life. It returns whether the task was open, where Python's twin does.
template <bool (*step)(TaskWriter&, const TaskRef&, Arguments)>
PyObject* on_task(Writer& self, Arguments args) {
    TaskRef task = task_of(self, args[0]);
    return PyBool_FromLong(task && step(*self.core, task, args));
}

bool start(TaskWriter& core, const TaskRef& task, Arguments args) {
    bool is_observed = PyObject_IsTrue(args[1]) > 0, waits_seen = PyObject_IsTrue(args[2]) > 0;
    uint64_t fence = number(args[3]);
    WithoutGil released(task->is_followed && fence);
    return core.start(task, is_observed, waits_seen, fence);
}

template <void (TaskWriter::*method)(const TaskRef&, uint64_t)>
bool with_stream(TaskWriter& core, const TaskRef& task, Arguments args) {
    uint64_t stream = number(args[1]);
    WithoutGil released(task->is_followed && stream);
    return (core.*method)(task, stream), true;
}

bool finish(TaskWriter& core, const TaskRef& task, Arguments args) {
    State state = state_of(args[1]);
    WithoutGil released(task->is_followed && state == FAILED);
    return core.finish(task, state);
}

bool expect_unseen_wait(TaskWriter& core, const TaskRef& task, Arguments) { return core.expect_unseen_wait(task), true; }
bool waiting(TaskWriter& core, const TaskRef& task, Arguments args) { return core.waiting(task, number(args[1])), true; }

bool retract(TaskWriter& core, const TaskRef& task, Arguments) {
    Lock lock(core.tasks.mutex);
    return core.tasks.ring.retract(*task);
}

bool note_wait_site(TaskWriter& core, const TaskRef& task, Arguments args) {
    uint32_t site = number(args[1]);
    core.count_notes();
    Lock lock(core.tasks.mutex);
    if (task->waiting_at) task->slot.wait_site = site, core.tasks.update(*task);
    return true;
}

PyObject* waits(Writer& self, Arguments) {
    std::vector<std::pair<TaskRef, unsigned long>> waiting;
    {
        Lock lock(self.core->tasks.mutex);
        for (const TaskRef& task : self.core->tasks.waiting) waiting.emplace_back(task, task->waiter);
    }
    Owned found(PyList_New(0));
    for (auto& [task, thread] : waiting) {
        Owned record(as_record(*self.core, task, Py_None));
        if (PyList_Append(found.object, Owned(Py_BuildValue("Ok", record.object, thread)).object)) throw Raised();
    }
    return Py_NewRef(found.object);
}

template <uint32_t flags>
PyObject* publish(Writer& self, Arguments) {
    self.core->count_notes();
    Lock lock(self.core->tasks.mutex);
    self.core->tasks.ring.progress.flags |= flags;
    return self.core->tasks.ring.publish(), none();
}

PyObject* record_event(Writer& self, Arguments args) { return self.core->record_event(number(args[0]), number(args[1])), none(); }
PyObject* wait_event(Writer& self, Arguments args) { return self.core->wait_event(number(args[0]), number(args[1])), none(); }

PyObject* use_runtime(Writer& self, Arguments args) {
    Owned given(PyObject_GetAttrString(args[0], "addresses"));
    uint64_t addresses[sizeof(Runtime) / sizeof(void*)];
    require(PyTuple_Check(given.object) && PyTuple_GET_SIZE(given.object) == std::size(addresses), "expected a Runtime");
    for (size_t place = 0; place < std::size(addresses); place++) addresses[place] = number(PyTuple_GET_ITEM(given.object, place));
    Runtime runtime;
    std::memcpy(&runtime, addresses, sizeof runtime);
    return self.core->use_runtime(runtime), none();
}

PyObject* end_group(Writer& self, Arguments args) {
    uint32_t group = number(args[0]);
    State state = state_of(args[1]);
    double time = self.core->now();
    Lock lock(self.core->tasks.mutex);
    if (self.core->events()) self.core->events()->end_group(group, state, time);
    return none();
}

PyObject* poll(Writer& self, Arguments) {
    EventTracker* events = self.core->events();
    if (events && !events->is_running()) WithoutGil(true), events->poll();
    return events && events->error().code ? Py_BuildValue("si", events->error().function, events->error().code) : none();
}

PyObject* pause(Writer& self, Arguments args) {
    int change = PyLong_AsLong(args[0]);
    if (PyErr_Occurred()) throw Raised();
    if (self.core->events()) WithoutGil(true), self.core->events()->pause(change);
    return none();
}

PyObject* stop(Writer& self, Arguments) {
    if (self.core->events()) WithoutGil(true), self.core->events()->stop();
    return none();
}

PyObject* note_terminate(Writer&, Arguments args) {
    require(PyBytes_Check(args[0]), "expected bytes");
    return terminate::install(PyBytes_AS_STRING(args[0])), none();
}

// The types

template <PyObject* (*function)(Writer&, Arguments), Py_ssize_t count>
PyMethodDef method(const char* name) {
    auto guarded = +[](PyObject* self, Arguments args, Py_ssize_t given) -> PyObject* {
        try {
            require(given == count, "wrong number of arguments");
            return function(*(Writer*)self, args);
        } catch (const Raised&) {
            return nullptr;
        } catch (const std::bad_alloc&) {
            return PyErr_NoMemory();
        }
    };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(guarded)), METH_FASTCALL, nullptr};
}

#define GETTER(Type, name, value) \
    {#name, [](PyObject* object, void*) -> PyObject* { Type& self = *(Type*)object; return value; }, nullptr, nullptr, nullptr}
#define OF_ENCODED(name) GETTER(Record, name, PyObject_GetAttrString(self.encoded, #name))
#define NUMBER(name) GETTER(Record, name, PyLong_FromUnsignedLongLong(self.task->slot.name))
#define TIME(name) GETTER(Record, name, PyFloat_FromDouble(self.task->slot.name))

PyGetSetDef record_getters[] = {
    OF_ENCODED(call), OF_ENCODED(backend), OF_ENCODED(world),
    NUMBER(group), NUMBER(index), NUMBER(seq), NUMBER(digest), NUMBER(site), NUMBER(flags), NUMBER(thread), NUMBER(stream),
    NUMBER(wait_site), TIME(issued_at), TIME(awaited_at), TIME(changed_at),
    GETTER(Record, state, Py_NewRef(PyTuple_GET_ITEM(states, self.task->state()))),
    GETTER(Record, is_open, PyBool_FromLong(self.task->is_open())),
    GETTER(Record, is_over, PyBool_FromLong(self.task->is_over())),
    GETTER(Record, is_followed, PyBool_FromLong(self.task->is_followed)),
    GETTER(Record, blocked, PyBool_FromLong(self.task->slot.flags & BLOCKED)),
    {},
};

PyObject* pack(PyObject* self, PyObject*) {
    Entry copy = *((Record*)self)->task;
    copy.seal();
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(&copy.slot), sizeof copy.slot);
}

void free_object(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

void free_record(PyObject* self) {
    Py_XDECREF(((Record*)self)->encoded);
    ((Record*)self)->task.~TaskRef();
    free_object(self);
}

PyMethodDef record_methods[] = {{"pack", pack, METH_NOARGS, nullptr}, {}};
PyType_Slot record_slots[] = {
    {Py_tp_getset, record_getters}, {Py_tp_methods, record_methods}, {Py_tp_dealloc, (void*)free_record}, {}};
PyType_Spec record_spec = {
    "rankwatch_writer.Record", sizeof(Record), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, record_slots};

PyObject* new_writer(PyTypeObject* type, PyObject* args, PyObject*) {
    static uint64_t made;
    Writer given{};
    PyObject* all_states;
    unsigned long main_thread;
    unsigned long long last_call, next_slot, next_split;
    if (!PyArg_ParseTuple(args, "w*OOOkOy*O!(KKK)", &given.map, &given.notes, &given.clock, &given.site_of, &main_thread, &given.labels,
                          &given.label_changes, &PyTuple_Type, &all_states, &last_call, &next_slot, &next_split)) {
        return nullptr;
    }
    bool fits = given.map.len == SPLITS_AT + SPLITS_SIZE && PyTuple_GET_SIZE(all_states) == UNOBSERVED + 1;
    auto* self = (Writer*)(fits ? type->tp_alloc(type, 0) : PyErr_Format(PyExc_ValueError, "built for another layout"));
    if (!self) return PyBuffer_Release(&given.map), PyBuffer_Release(&given.label_changes), nullptr;
    Py_XSETREF(states, Py_NewRef(all_states));
    self->map = given.map, self->label_changes = given.label_changes;
    self->notes = Py_NewRef(given.notes), self->clock = Py_NewRef(given.clock);
    self->site_of = Py_NewRef(given.site_of), self->labels = Py_NewRef(given.labels);
    TaskWriter::Python python{self->notes, self->clock == Py_None ? nullptr : self->clock, self->site_of, self->labels,
                              static_cast<uint64_t*>(given.label_changes.buf)};
    self->core = new TaskWriter(given.map.buf, python, main_thread);
    self->core->as_record = as_record, self->core->last_call = last_call;
    self->core->tasks.ring.resume(next_slot, next_split);
    self->serial = serials[self->core] = ++made;
    return (PyObject*)self;
}

int traverse_writer(PyObject* object, visitproc visit, void* arg) {
    Writer& self = *(Writer*)object;
    for (PyObject* held : {self.notes, self.clock, self.site_of, self.labels, (PyObject*)Py_TYPE(object)}) Py_VISIT(held);
    return 0;
}

void free_writer(PyObject* object) {
    Writer& self = *(Writer*)object;
    PyObject_GC_UnTrack(object);
    for (PyObject* held : {self.notes, self.clock, self.site_of, self.labels}) Py_DECREF(held);
    if (!self.core->events() || !self.core->events()->is_running()) {  // or else its thread still writes to the ring
        serials.erase(self.core);
        delete self.core;
        PyBuffer_Release(&self.map), PyBuffer_Release(&self.label_changes);
    }
    free_object(object);
}

PyMethodDef writer_methods[] = {
    method<begin, 5>("begin"),
    method<on_task<start>, 4>("start"),
    method<on_task<expect_unseen_wait>, 1>("expect_unseen_wait"),
    method<on_task<waiting>, 2>("waiting"),
    method<on_task<with_stream<&TaskWriter::ordering>>, 2>("ordering"),
    method<on_task<with_stream<&TaskWriter::waited>>, 2>("waited"),
    method<on_task<finish>, 2>("finish"),
    method<on_task<retract>, 1>("retract"),
    method<on_task<note_wait_site>, 2>("note_wait_site"),
    method<waits, 0>("waits"),
    method<publish<0>, 0>("publish"),
    method<publish<GAVE_UP>, 0>("give_up"),
    method<record_event, 2>("record_event"),
    method<wait_event, 2>("wait_event"),
    method<use_runtime, 1>("use_runtime"),
    method<end_group, 2>("end_group"),
    method<poll, 0>("poll"),
    method<pause, 1>("pause"),
    method<stop, 0>("stop"),
    method<note_terminate, 1>("note_terminate"),
    {},
};
PyGetSetDef writer_getters[] = {
    GETTER(Writer, revision, PyLong_FromUnsignedLongLong(self.core->tasks.ring.progress.revision)),
    GETTER(Writer, issued, PyLong_FromUnsignedLongLong(self.core->tasks.ring.progress.issued)),
    GETTER(Writer, last_call, PyLong_FromUnsignedLongLong(self.core->last_call)),
    GETTER(Writer, capsule, PyCapsule_New(self.core, capsule_name(), nullptr)),
    {},
};
PyType_Slot writer_slots[] = {
    {Py_tp_new, (void*)new_writer},  {Py_tp_dealloc, (void*)free_writer}, {Py_tp_traverse, (void*)traverse_writer},
    {Py_tp_methods, writer_methods}, {Py_tp_getset, writer_getters},      {},
};
PyType_Spec writer_spec = {"rankwatch_writer.TaskWriter", sizeof(Writer), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, writer_slots};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rankwatch_writer", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace rankwatch

PyMODINIT_FUNC PyInit_rankwatch_writer() try {
    using namespace rankwatch;
    record_type = (PyTypeObject*)Py_NewRef(Owned(PyType_FromSpec(&record_spec)).object);
    Owned module(PyModule_Create(&definition)), writer_type(PyType_FromSpec(&writer_spec));
    return PyModule_AddObjectRef(module.object, "TaskWriter", writer_type.object) ? nullptr : Py_NewRef(module.object);
} catch (const rankwatch::Raised&) {
    return nullptr;
}

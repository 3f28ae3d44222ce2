// The twin of record/ledger.py, whose docstrings hold here too. The GIL is its lock: once a method has begun to
// change anything, it runs no Python until it is done.
#define PY_SSIZE_T_CLEAN
#include "sites.h"
//
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ring.h"

namespace rankwatch {
namespace {

enum FormField { CALL, BACKEND, GROUP, WORLD, ARGUMENTS, CHANNEL, SIGNATURE, SPLITS, IS_TAGGED, IS_TEARDOWN, FIELDS };

struct Record {
    PyObject_HEAD
    PyObject* form;
    Task task;
    uint64_t ledger;
    unsigned long waiter;
    size_t waiting_at;  // its place among those that are waited for, from 1
};

struct Books {
    Ring ring;
    Sites sites{};
    std::vector<Record*> waiting{};
};

struct Ledger {
    PyObject_HEAD
    Books* books;
    Py_buffer map;
    PyObject *notes, *clock, *site_of, *labels;
    unsigned long main_thread;
    uint64_t serial, last_call;
};

struct Raised {};  // Python's exception is set

PyTypeObject* record_type;
PyObject *states, *size_name, *current_name;
uint64_t ledgers;
thread_local uint32_t native_id;

template <class T>
T* checked(T* object) {
    if (!object) throw Raised();
    return object;
}

void require(bool condition, const char* message) {
    if (!condition) PyErr_SetString(PyExc_TypeError, message), throw Raised();
}

uint64_t number(PyObject* object) {
    uint64_t value = PyLong_AsUnsignedLongLong(object);
    if (value == UINT64_MAX && PyErr_Occurred()) throw Raised();
    return value;
}

std::string_view bytes(PyObject* object) {
    require(PyBytes_Check(object), "expected bytes");
    return {PyBytes_AS_STRING(object), size_t(PyBytes_GET_SIZE(object))};
}

struct Owned {
    PyObject* object;
    explicit Owned(PyObject* made) : object(checked(made)) {}
    Owned(const Owned&) = delete;
    ~Owned() { Py_DECREF(object); }
};

double now(Ledger& self) {
    double time = PyFloat_AsDouble(Owned(PyObject_CallNoArgs(self.clock)).object);
    if (time == -1 && PyErr_Occurred()) throw Raised();
    return time;
}

Record& record_of(Ledger& self, PyObject* object) {
    require(Py_IS_TYPE(object, record_type) && ((Record*)object)->ledger == self.serial, "not a record of this ledger");
    return *(Record*)object;
}

void publish(Ledger& self) { self.books->ring.publish(number(Owned(PyObject_GetAttr(self.notes, size_name)).object)); }

void update(Ledger& self, Record& record) {
    self.books->ring.write(record.task);
    publish(self);
}

void block(Ledger& self, Record& record, uint8_t flags) {
    if (!native_id) native_id = syscall(SYS_gettid);
    record.waiter = PyThread_get_thread_ident();
    record.task.slot.thread = native_id;
    record.task.slot.flags = flags | BLOCKED | (record.waiter == self.main_thread ? MAIN_THREAD : 0);
    if (!record.waiting_at) {
        self.books->waiting.push_back(&record);
        record.waiting_at = self.books->waiting.size();
        Py_INCREF(&record);
    }
}

void change(Ledger& self, Record& record, State state, uint64_t fence, double time) {
    auto& [ring, _, waiting] = *self.books;
    Slot& slot = record.task.slot;
    if (fence && !slot.fence_stream) slot.fence_stream = fence, slot.fence_index = ring.progress.issued + 1;
    if (slot.state == ISSUED) ring.accept(record.task);
    if (state != slot.state) slot.state = state, slot.changed_at = time;
    slot.flags &= ~BLOCKED;
    if (size_t place = record.waiting_at) {
        (waiting[place - 1] = waiting.back())->waiting_at = place;
        waiting.pop_back();
        record.waiting_at = 0;
        Py_DECREF(&record);  // the caller still holds it
    }
    update(self, record);
}

bool can_be_waited_for(const Record& record) { return record.task.is_open() || record.task.slot.state == UNOBSERVED; }

PyObject* none() { return Py_NewRef(Py_None); }

using Arguments = PyObject* const*;

PyObject* begin(Ledger& self, Arguments args) {
    PyObject* form = args[0];
    require(PyTuple_Check(form) && PyTuple_GET_SIZE(form) == FIELDS, "expected a Form");
    auto field = [&](FormField name) { return PyTuple_GET_ITEM(form, name); };
    double time = now(self);
    long site = self.books->sites.here(self.site_of, args[3]);
    if (PyErr_Occurred()) throw Raised();

    Owned current(PyObject_GetAttr(self.labels, current_name));
    std::string_view labels = bytes(checked(PyTuple_GetItem(current.object, 1))), extras = bytes(field(SPLITS));
    std::string joined;
    if (int64_t negated = -int64_t(labels.size())) {
        extras = joined.append(reinterpret_cast<char*>(&negated), sizeof negated).append(labels).append(extras);
    }

    Owned made(PyType_GenericAlloc(record_type, 0));
    Record& record = *(Record*)made.object;
    Slot& slot = record.task.slot;
    record.form = Py_NewRef(form), record.ledger = self.serial;
    bytes(field(ARGUMENTS)).copy(slot.arguments, ARGUMENTS_SIZE);
    slot.group = number(field(GROUP)), slot.site = site, slot.stream = number(args[2]);
    slot.issued_at = slot.awaited_at = slot.changed_at = time;
    uint8_t flags = number(args[1]);
    self.books->ring.add(record.task, bytes(field(CHANNEL)), field(IS_TAGGED) == Py_True, bytes(field(SIGNATURE)), extras);
    block(self, record, flags);
    if (field(IS_TEARDOWN) != Py_True) self.last_call = slot.index;
    update(self, record);
    return Py_NewRef(made.object);
}

PyObject* start(Ledger& self, Arguments args) {
    Record& record = record_of(self, args[0]);
    bool is_observed = PyObject_IsTrue(args[1]) > 0, waits_seen = PyObject_IsTrue(args[2]) > 0;
    double time = now(self);
    if (!record.task.is_open()) Py_RETURN_FALSE;
    if (waits_seen) record.task.slot.awaited_at = 0;
    change(self, record, is_observed ? STARTED : UNOBSERVED, number(args[3]), time);
    Py_RETURN_TRUE;
}

PyObject* expect_unseen_wait(Ledger& self, Arguments args) {
    Record& record = record_of(self, args[0]);
    double time = now(self);
    if (!record.task.slot.awaited_at) record.task.slot.awaited_at = time, update(self, record);
    return none();
}

PyObject* waiting(Ledger& self, Arguments args) {
    Record& record = record_of(self, args[0]);
    double time = now(self);
    if (Slot& slot = record.task.slot; can_be_waited_for(record)) {
        block(self, record, (slot.flags & BATCHED) | number(args[1]));
        if (!slot.awaited_at) slot.awaited_at = time;
        update(self, record);
    }
    return none();
}

PyObject* waited(Ledger& self, Arguments args) {
    if (Record& record = record_of(self, args[0]); record.waiting_at) change(self, record, record.task.slot.state, number(args[1]), 0);
    return none();
}

PyObject* finish(Ledger& self, Arguments args) {
    Record& record = record_of(self, args[0]);
    uint8_t state = ISSUED;
    while (state <= UNOBSERVED && PyTuple_GET_ITEM(states, state) != args[1]) state++;
    require(state <= UNOBSERVED, "expected a State");
    double time = now(self);
    bool was_open = record.task.is_open();
    if (can_be_waited_for(record)) change(self, record, State(state), 0, time);
    return PyBool_FromLong(was_open);
}

PyObject* waits(Ledger& self, Arguments) {
    Owned found(PyList_New(0));
    auto& waiting = self.books->waiting;
    for (size_t place = 0; place < waiting.size(); place++) {  // which may change: a new tuple can run the collector
        Owned record(Py_NewRef((PyObject*)waiting[place]));
        if (PyList_Append(found.object, Owned(Py_BuildValue("Ok", record.object, waiting[place]->waiter)).object)) throw Raised();
    }
    return Py_NewRef(found.object);
}

PyObject* note_wait_site(Ledger& self, Arguments args) {
    if (Record& record = record_of(self, args[0]); record.waiting_at) record.task.slot.wait_site = number(args[1]), update(self, record);
    return none();
}

PyObject* retract(Ledger& self, Arguments args) { return PyBool_FromLong(self.books->ring.retract(record_of(self, args[0]).task)); }

PyObject* republish(Ledger& self, Arguments) { return publish(self), none(); }

PyObject* give_up(Ledger& self, Arguments) {
    self.books->ring.progress.flags |= GAVE_UP;
    return publish(self), none();
}

// Python's view of the above.

template <PyObject* (*function)(Ledger&, Arguments), Py_ssize_t count>
PyMethodDef method(const char* name) {
    auto guarded = +[](PyObject* self, Arguments args, Py_ssize_t given) -> PyObject* {
        try {
            require(given == count, "wrong number of arguments");
            return function(*(Ledger*)self, args);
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
#define OF_FORM(name, field) GETTER(Record, name, Py_NewRef(PyTuple_GET_ITEM(self.form, field)))
#define NUMBER(name) GETTER(Record, name, PyLong_FromUnsignedLongLong(self.task.slot.name))
#define TIME(name) GETTER(Record, name, PyFloat_FromDouble(self.task.slot.name))

PyGetSetDef record_getters[] = {
    OF_FORM(call, CALL), OF_FORM(backend, BACKEND), OF_FORM(group, GROUP), OF_FORM(world, WORLD),
    NUMBER(index), NUMBER(seq), NUMBER(digest), NUMBER(site), NUMBER(flags), NUMBER(thread), NUMBER(stream),
    NUMBER(fence_stream), NUMBER(fence_index), NUMBER(wait_site), TIME(issued_at), TIME(awaited_at), TIME(changed_at),
    GETTER(Record, state, Py_NewRef(PyTuple_GET_ITEM(states, self.task.slot.state))),
    GETTER(Record, is_open, PyBool_FromLong(self.task.is_open())),
    GETTER(Record, is_over, PyBool_FromLong(!can_be_waited_for(self))),
    GETTER(Record, blocked, PyBool_FromLong(self.task.slot.flags & BLOCKED)),
    {},
};

PyObject* pack(PyObject* self, PyObject*) {
    Task& task = ((Record*)self)->task;
    task.seal();
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(&task.slot), sizeof task.slot);
}

void free_object(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

void free_record(PyObject* self) {
    Py_XDECREF(((Record*)self)->form);
    free_object(self);
}

PyMethodDef record_methods[] = {{"pack", pack, METH_NOARGS, nullptr}, {}};
PyType_Slot record_slots[] = {
    {Py_tp_getset, record_getters}, {Py_tp_methods, record_methods}, {Py_tp_dealloc, (void*)free_record}, {}};
PyType_Spec record_spec = {
    "rankwatch_ledger.Record", sizeof(Record), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, record_slots};

PyObject* new_ledger(PyTypeObject* type, PyObject* args, PyObject*) {
    Ledger given{};
    PyObject* all_states;
    if (!PyArg_ParseTuple(args, "w*OOOkOO!", &given.map, &given.notes, &given.clock, &given.site_of, &given.main_thread,
                          &given.labels, &PyTuple_Type, &all_states)) {
        return nullptr;
    }
    bool fits = given.map.len == SPLITS_AT + SPLITS_SIZE && PyTuple_GET_SIZE(all_states) == UNOBSERVED + 1;
    auto* self = (Ledger*)(fits ? type->tp_alloc(type, 0) : PyErr_Format(PyExc_ValueError, "built for another layout"));
    if (!self) return PyBuffer_Release(&given.map), nullptr;
    Py_XSETREF(states, Py_NewRef(all_states));
    self->books = new Books{Ring(given.map.buf)};
    self->map = given.map, self->main_thread = given.main_thread, self->serial = ++ledgers;
    self->notes = Py_NewRef(given.notes), self->clock = Py_NewRef(given.clock);
    self->site_of = Py_NewRef(given.site_of), self->labels = Py_NewRef(given.labels);
    return (PyObject*)self;
}

int traverse_ledger(PyObject* object, visitproc visit, void* arg) {
    Ledger& self = *(Ledger*)object;
    for (PyObject* held : {self.notes, self.clock, self.site_of, self.labels, (PyObject*)Py_TYPE(object)}) Py_VISIT(held);
    return 0;
}

void free_ledger(PyObject* object) {
    Ledger& self = *(Ledger*)object;
    PyObject_GC_UnTrack(object);
    for (Record* record : self.books->waiting) Py_DECREF(record);
    for (PyObject* held : {self.notes, self.clock, self.site_of, self.labels}) Py_DECREF(held);
    delete self.books;
    PyBuffer_Release(&self.map);
    free_object(object);
}

PyMethodDef ledger_methods[] = {
    method<begin, 4>("begin"),     method<start, 4>("start"),       method<expect_unseen_wait, 1>("expect_unseen_wait"),
    method<waiting, 2>("waiting"), method<waited, 2>("waited"),     method<note_wait_site, 2>("note_wait_site"),
    method<finish, 2>("finish"),   method<waits, 0>("waits"),       method<retract, 1>("retract"),
    method<give_up, 0>("give_up"), method<republish, 0>("publish"), {},
};
PyGetSetDef ledger_getters[] = {
    GETTER(Ledger, revision, PyLong_FromUnsignedLongLong(self.books->ring.progress.revision)),
    GETTER(Ledger, issued, PyLong_FromUnsignedLongLong(self.books->ring.progress.issued)),
    GETTER(Ledger, last_call, PyLong_FromUnsignedLongLong(self.last_call)),
    {},
};
PyType_Slot ledger_slots[] = {
    {Py_tp_new, (void*)new_ledger},  {Py_tp_dealloc, (void*)free_ledger}, {Py_tp_traverse, (void*)traverse_ledger},
    {Py_tp_methods, ledger_methods}, {Py_tp_getset, ledger_getters},      {},
};
PyType_Spec ledger_spec = {"rankwatch_ledger.Ledger", sizeof(Ledger), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, ledger_slots};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rankwatch_ledger", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace rankwatch

PyMODINIT_FUNC PyInit_rankwatch_ledger() try {
    using namespace rankwatch;
    pthread_atfork(nullptr, nullptr, [] { native_id = 0; });
    size_name = checked(PyUnicode_InternFromString("size"));
    current_name = checked(PyUnicode_InternFromString("current"));
    record_type = (PyTypeObject*)checked(PyType_FromSpec(&record_spec));
    Owned module(PyModule_Create(&definition)), ledger_type(PyType_FromSpec(&ledger_spec));
    return PyModule_AddObjectRef(module.object, "Ledger", ledger_type.object) ? nullptr : Py_NewRef(module.object);
} catch (const rankwatch::Raised&) {
    return nullptr;
}

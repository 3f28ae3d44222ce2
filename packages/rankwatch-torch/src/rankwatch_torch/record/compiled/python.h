// Calling Python, and keeping a fault of the recorder's from the job.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "writer.h"

namespace {

namespace rw = rankwatch;
using rw::TaskRef;
using Lock = std::lock_guard<std::mutex>;

// What bridge.py has handed over. It is never freed, as the interpreter may be gone by then.
struct Python {
    py::object answers, claims, estimating, writer_object;
    uint64_t foreign_stream;
    std::atomic<rw::TaskWriter*> writer = nullptr;
    std::atomic<unsigned long> main_thread = 0;
    std::atomic<bool> is_enabled = false;
};
Python* python;

rw::TaskWriter& writer() { return *python->writer; }
bool is_recording() { return python->is_enabled && Py_IsInitialized(); }

// It needs the GIL.
template <class... Given>
py::object ask(const char* name, Given&&... given) {
    return python->answers.attr(name)(std::forward<Given>(given)...);
}

// An object that any thread may drop, with or without the GIL.
using Shared = std::shared_ptr<PyObject>;

Shared share(py::handle object) {
    return Shared(object.inc_ref().ptr(), [](PyObject* held) {
        if (!Py_IsInitialized()) return;
        rw::Gil gil;
        Py_DECREF(held);
    });
}

py::object as_record(const TaskRef& task, py::handle encoded = Py_None) {
    PyObject* record = writer().as_record(writer(), task, encoded.ptr());
    return record ? py::reinterpret_steal<py::object>(record) : throw py::error_already_set();
}

// The exception that is being handled, as Python will see it. It stays fit to be thrown on. It needs the GIL.
py::object as_python_error() {
    try {
        throw;
    } catch (const py::error_already_set& error) {
        if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());  // it shows whose it is
        return error.value();
    } catch (const python_error& error) {
        return error.value ? py::reinterpret_borrow<py::object>(error.value) : py::handle(PyExc_BaseException)();
    } catch (const std::exception&) {
        py::error_scope untouched;
        torch::translate_exception_to_python(std::current_exception());
        return py::error_already_set().value();
    }
}

// A fault of ours stops the recording, and never the job. What a signal handler raises is the job's.
template <class Step>
void harmlessly(const Step& step) {
    try {
        try {
            if (is_recording()) step();
        } catch (const rw::Raised&) {
            rw::Gil gil;
            throw py::error_already_set();
        }
    } catch (const std::exception&) {
        rw::Gil gil;
        bool is_the_jobs = ask("broke", as_python_error()).ptr() == Py_True;
        if (is_the_jobs) throw;
    }
}

// Runs the job's own call, and shows `failed` what it raises.
template <class Call, class Failed>
auto observed(const Call& call, const Failed& failed) {
    try {
        return call();
    } catch (const std::exception&) {
        harmlessly([&] {
            rw::Gil gil;
            py::error_scope untouched;
            failed(as_python_error());
        });
        throw;
    }
}

}  // namespace

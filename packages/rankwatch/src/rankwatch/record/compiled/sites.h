// A cache in front of record/sites.py, which keeps the code of every site alive, so that an address stays its own.
#pragma once

#include <Python.h>
#include <frameobject.h>

#include <cstdint>
#include <unordered_map>

namespace rankwatch {

class Sites {
public:
    // The number of the calling thread's site, or -1 with an exception set.
    long here(PyObject* site_of, PyObject* on_behalf_of) {
        PyFrameObject* frame = PyEval_GetFrame();
        uint64_t key = fold(frame, 1);
        if (PyFrame_Check(on_behalf_of)) key = fold(reinterpret_cast<PyFrameObject*>(on_behalf_of), key);
        bool is_plain = !is_handling_an_exception();
        if (auto found = numbers_.find(key); is_plain && found != numbers_.end()) return found->second;

        PyObject* answer = PyObject_CallFunctionObjArgs(site_of, frame ? (PyObject*)frame : Py_None, on_behalf_of, nullptr);
        if (!answer) return -1;
        long number = answer == Py_None ? 0 : PyLong_AsLong(answer);
        Py_DECREF(answer);
        if (number > 0 && is_plain) numbers_[key] = number;
        return number;
    }

private:
    static uint64_t fold(PyFrameObject* frame, uint64_t key) {
        Py_XINCREF(frame);
        while (frame) {
            PyCodeObject* code = PyFrame_GetCode(frame);
#if PY_VERSION_HEX >= 0x030B0000
            uint64_t instruction = PyFrame_GetLasti(frame);
#else
            uint64_t instruction = frame->f_lasti;
#endif
            key = (key ^ reinterpret_cast<uintptr_t>(code) ^ instruction << 44) * 0x9E3779B97F4A7C15;
            key ^= key >> 29;
            PyFrameObject* back = PyFrame_GetBack(frame);
            Py_DECREF(code);
            Py_DECREF(frame);
            frame = back;
        }
        return key;
    }

    static bool is_handling_an_exception() {
        PyObject *type, *value, *traceback;
        PyErr_GetExcInfo(&type, &value, &traceback);
        bool is_handling = value && value != Py_None;
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
        return is_handling;
    }

    std::unordered_map<uint64_t, long> numbers_;
};

}  // namespace rankwatch

// A cache in front of record/sites.py, which keeps the code of every site alive, so that an address stays its own.
#pragma once

#include <Python.h>
#include <frameobject.h>

// The public way up the stack makes an object of each frame, which would be a third of a call's cost.
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030E0000 && __has_include(<internal/pycore_frame.h>)
#define READS_BARE_FRAMES
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

#include <cstdint>
#include <unordered_map>

namespace rankwatch {

class Sites {
public:
    // The number of the calling thread's site, or -1 with an exception set.
    long here(PyObject* site_of, PyObject* on_behalf_of) {
        uint64_t key = own_stack();
        if (PyFrame_Check(on_behalf_of)) key = fold(reinterpret_cast<PyFrameObject*>(on_behalf_of), key);
        bool is_plain = !is_handling_an_exception();
        if (auto found = numbers_.find(key); is_plain && found != numbers_.end()) return found->second;

        PyFrameObject* frame = PyEval_GetFrame();
        PyObject* answer = PyObject_CallFunctionObjArgs(site_of, frame ? (PyObject*)frame : Py_None, on_behalf_of, nullptr);
        if (!answer) return -1;
        long number = answer == Py_None ? 0 : PyLong_AsLong(answer);
        Py_DECREF(answer);
        if (number > 0 && is_plain) numbers_[key] = number;
        return number;
    }

private:
    static uint64_t mix(uint64_t key, const void* address, uint64_t offset = 0) {
        key = (key ^ reinterpret_cast<uintptr_t>(address) ^ offset << 44) * 0x9E3779B97F4A7C15;
        return key ^ key >> 29;
    }

    static uint64_t own_stack() {
        uint64_t key = 1;
#ifndef READS_BARE_FRAMES
        key = fold(PyEval_GetFrame(), key);
#elif PY_VERSION_HEX >= 0x030D0000
        for (auto* frame = PyThreadState_Get()->current_frame; frame; frame = frame->previous) key = mix(key, frame->instr_ptr);
#else
        for (auto* frame = PyThreadState_Get()->cframe->current_frame; frame; frame = frame->previous) key = mix(key, frame->prev_instr);
#endif
        return key;
    }

    static uint64_t fold(PyFrameObject* frame, uint64_t key) {
        Py_XINCREF(frame);
        while (frame) {
            PyCodeObject* code = PyFrame_GetCode(frame);
#if PY_VERSION_HEX >= 0x030B0000
            key = mix(key, code, PyFrame_GetLasti(frame));
#else
            key = mix(key, code, frame->f_lasti);
#endif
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

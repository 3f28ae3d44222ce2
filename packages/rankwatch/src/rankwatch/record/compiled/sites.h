// A cache in front of record/sites.py, which keeps the code of every site alive, so that an address stays its own.
#pragma once

#include <Python.h>
#include <frameobject.h>

// The public way up the stack needs the GIL, and makes an object of each frame, which would be a third of a call's cost.
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030E0000 && __has_include(<internal/pycore_frame.h>)
#define READS_BARE_FRAMES
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

#include <cstdint>

namespace rankwatch {

struct Raised {};  // Python's exception is set

class Gil {
public:
    Gil() : state_(PyGILState_Ensure()) {}
    Gil(const Gil&) = delete;
    ~Gil() { PyGILState_Release(state_); }

private:
    PyGILState_STATE state_;
};

// Numbers that stand for stacks.
namespace sites {

constexpr uint64_t NO_FRAMES = 1;

inline uint64_t mix(uint64_t key, const void* address, uint64_t offset = 0) {
    key = (key ^ reinterpret_cast<uintptr_t>(address) ^ offset << 44) * 0x9E3779B97F4A7C15;
    return key ^ key >> 29;
}

// It needs the GIL.
inline uint64_t of_frame(PyFrameObject* frame) {
    uint64_t key = NO_FRAMES;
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

struct Here {
    uint64_t key = NO_FRAMES;
    bool is_handling_an_exception = false;
};

// A thread's own frames stand still while it is in native code, so it reads them without the GIL.
inline Here here() {
    Here found;
    PyThreadState* thread = PyGILState_GetThisThreadState();
    if (!thread) return found;
    for (auto* handled = thread->exc_info; handled; handled = handled->previous_item) {
        found.is_handling_an_exception |= handled->exc_value && handled->exc_value != Py_None;
    }
#ifndef READS_BARE_FRAMES
    Gil gil;
    found.key = of_frame(PyEval_GetFrame());
#elif PY_VERSION_HEX >= 0x030D0000
    for (auto* frame = thread->current_frame; frame; frame = frame->previous) found.key = mix(found.key, frame->instr_ptr);
#else
    for (auto* frame = thread->cframe->current_frame; frame; frame = frame->previous) found.key = mix(found.key, frame->prev_instr);
#endif
    return found;
}

}  // namespace sites
}  // namespace rankwatch

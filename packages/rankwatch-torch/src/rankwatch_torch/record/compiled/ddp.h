// The twin of ddp.py, whose docstrings hold here too. It takes the GIL once in a backward pass, and runs no Python.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "works.h"

namespace {

// The backward pass that this thread works on.
struct Pass {
    int id = -1;
    bool is_outermost = false;  // and on a thread of autograd's
    uint64_t caller = 0;        // the key of the stack that waits for it

    rw::OnBehalfOf on_behalf_of() const {
        auto frame = +[](void*) { return PyObject_CallMethod(python->answers.ptr(), "caller", nullptr); };
        return caller ? rw::OnBehalfOf{caller, frame} : rw::OnBehalfOf{};
    }
};

// The last pass in which a communication hook of DDP's ran. The GIL guards it.
int hooked_pass = -1;

bool runs_backward(PyFrameObject* frame) {
    static PyObject* code = nullptr;  // no initializer that runs Python: another thread could wait for it with the GIL
    if (!code) code = ask("backward_code").release().ptr();
    return py::reinterpret_steal<py::object>((PyObject*)PyFrame_GetCode(frame)).ptr() == code;
}

Pass look_at_threads(int id) {
    rw::Gil gil;
    Pass pass{id, true};
    auto own = py::reinterpret_borrow<py::object>((PyObject*)PyEval_GetFrame());
    for (; own; own = py::reinterpret_steal<py::object>((PyObject*)PyFrame_GetBack((PyFrameObject*)own.ptr()))) {
        pass.is_outermost &= !runs_backward((PyFrameObject*)own.ptr());
    }
    if (PyThread_get_thread_ident() == python->main_thread) return pass;
    // A collection could run Python, and another thread end meanwhile.
    std::vector<py::object> frames;
    bool collects = PyGC_Disable();
    for (auto* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread; thread = PyThreadState_Next(thread)) {
        if (auto* frame = PyThreadState_GetFrame(thread)) frames.push_back(py::reinterpret_steal<py::object>((PyObject*)frame));
    }
    if (collects) PyGC_Enable();
    std::erase_if(frames, [](const py::object& frame) { return !runs_backward((PyFrameObject*)frame.ptr()); });
    if (frames.size() == 1) pass.caller = rw::sites::of_frame((PyFrameObject*)frames[0].ptr());
    return pass;
}

template <class Step>
void at_end_of_backward(Step step) {
    torch::autograd::Engine::get_default_engine().queue_callback([step]() mutable { harmlessly([&] { step(); }); });
}

void before_callbacks(int pass) {
    std::vector<InFlightRef> on_host = works->select([&](const InFlight& call) { return call.pass == pass && call.plan->is_on_host; });
    if (!on_host.empty()) {
        rw::Gil gil;
        std::erase_if(on_host, [](const InFlightRef& call) { return call->is_held_by_python() || !call->has_future(); });
        for (const InFlightRef& call : on_host) writer().waiting(call->tasks[0], 0);
    }
    auto waits = std::make_shared<std::vector<Wait>>();
    for (InFlightRef& call : works->select([&](const InFlight& call) { return call.pass == pass && call.plan->is_on_nccl && call.has_unseen_wait; })) {
        works->remove(*call);
        waits->emplace_back(call, false, false).begin();
    }
    at_end_of_backward([on_host, waits]() mutable {
        for (Wait& wait : *waits) wait.end();
        if (on_host.empty()) return;
        rw::Gil gil;
        for (const InFlightRef& call : std::exchange(on_host, {})) {
            writer().waited(call->tasks[0], 0), call->poll_future();
            if (call->is_over()) works->remove(*call);
        }
    });
}

const Pass& enter_backward() {
    static thread_local Pass current;
    int id = torch::autograd::get_current_graph_task_id();
    if (id != current.id) {
        current = id < 0 ? Pass() : look_at_threads(id);
        if (id >= 0) at_end_of_backward([id] { before_callbacks(id); });
    }
    return current;
}

}  // namespace

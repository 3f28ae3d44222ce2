// The twin of intercept.py. It decides nothing: it asks Python once what a kind of call means, and repeats the answer.
// A call whose kind and line are known runs no Python, and does not take the GIL.
#include "calls.h"

namespace {

// The functional ops

void wait_for_outputs(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    std::vector<Wait> waits;
    harmlessly([&] {
        Numbers outputs;
        add_addresses(Value(stack->back()), outputs);
        auto writes_one = [&](const InFlight& call) {
            return std::find_first_of(call.outputs.begin(), call.outputs.end(), outputs.begin(), outputs.end()) != call.outputs.end();
        };
        for (InFlightRef& call : works->select(writes_one)) works->remove(*call), waits.emplace_back(call, call->plan->wait_blocks, false).begin();
    });
    observed([&] { redispatch(op, keys, stack); }, [&](py::handle error) {
        for (Wait& wait : waits) wait.fail(error);
    });
    harmlessly([&] {
        for (Wait& wait : waits) wait.end();
    });
}

void whole_batch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    batch.depth++;
    observed([&] { redispatch(op, keys, stack); }, [&](py::handle error) {
        if (InFlightRef call = batch.end()) call->fail(error);
    });
    harmlessly([&] {
        if (InFlightRef call = batch.end()) works->launched(call, {}, false);
    });
}

// torch's methods. These are called with the GIL.

struct Method {
    PyObject *original, *const *args;
    Py_ssize_t count;
    PyObject* names;

    py::object call() const {
        PyObject* result = PyObject_Vectorcall(original, args, count, names);
        return result ? py::reinterpret_steal<py::object>(result) : throw py::error_already_set();
    }

    // Each of these methods has one argument after self, which may be passed by its name.
    py::handle argument() const { return count + (names ? PyTuple_GET_SIZE(names) : 0) > 1 ? args[1] : Py_None; }

    InFlightRef in_flight() const {
        py::detail::make_caster<c10d::Work> caster;
        return count && caster.load(args[0], false) ? works->find(static_cast<c10d::Work*>(caster.value)) : nullptr;
    }
};

template <class Step>
void without_gil_if(bool may_block, const Step& step) {
    std::optional<py::gil_scoped_release> released;
    if (may_block) released.emplace();
    step();
}

py::object wait(const Method& method) {
    std::optional<Wait> wait;
    harmlessly([&] {
        if (InFlightRef call = method.in_flight()) {
            wait.emplace(call, call->plan->wait_blocks, PyObject_IsTrue(method.argument().ptr()) > 0);
            without_gil_if(wait->begins_with_an_event(), [&] { wait->begin(); });
        }
    });
    if (!wait) return method.call();
    py::object result = observed([&] { return method.call(); }, [&](py::handle error) { wait->fail(error); });
    harmlessly([&] { without_gil_if(wait->ends_with_an_event(), [&] { wait->end(); }), works->remove(wait->call()); });
    return result;
}

template <bool takes_future>
py::object look(const Method& method) {
    harmlessly([&] {
        if (InFlightRef call = method.in_flight()) {
            if (takes_future && call->pass == hooked_pass) call->has_unseen_wait = true;
            call->expect_unseen_wait();
        }
    });
    return method.call();
}

py::object read_bucket(const Method& method) { return hooked_pass = torch::autograd::get_current_graph_task_id(), method.call(); }

py::object start_batch(const Method& method) {
    py::object result = method.call();
    return batch.depth++, result;
}

template <bool has_work>
py::object end_batch(const Method& method) {
    InFlightRef call;
    harmlessly([&] { call = batch.end(); });
    if (!call) return method.call();
    py::object result = observed([&] { return method.call(); }, [&](py::handle error) { call->fail(error); });
    harmlessly([&] {
        Work work = has_work && !result.is_none() ? result.cast<Work>() : Work();
        py::gil_scoped_release released;
        works->launched(call, work, has_work && !work);
    });
    return result;
}

template <void (rw::TaskWriter::*tell)(uint64_t, uint64_t)>
py::object on_event(const Method& method) {
    py::object result = method.call();
    harmlessly([&] {
        if (!python->writer || !method.count) return;
        static PyObject *id = PyUnicode_InternFromString("stream_id"), *index = PyUnicode_InternFromString("device_index");
        static PyObject* handle = PyUnicode_InternFromString("cuda_event");
        uint64_t event = py::handle(method.args[0]).attr(handle).cast<uint64_t>();  // 0 until it is first recorded
        if (!event) return;
        py::handle given = method.argument();
        uint64_t stream = given.is_none() ? plans->current_stream(c10::Device(c10::kCUDA))
                                          : plans->stream_number(given.attr(id).cast<c10::StreamId>(), given.attr(index).cast<int>());
        (writer().*tell)(event, stream);
    });
    return result;
}

// The twin of Graphs.replay.
py::object replay(const Method& method) {
    Replayed calls;
    InFlightRef launch;
    uint64_t stream = 0;
    rw::sites::Here here{};
    auto begin = [&](const PlanRef& plan) {
        TaskRef first = launch->tasks.empty() ? nullptr : launch->tasks[0];
        launch->tasks.push_back(writer().begin(plan->encoded, rw::BATCHED, stream, here, {}, first));
    };
    harmlessly([&] {
        if (!method.count || !python->writer || (calls = plans->of_graph(method.args[0]))->empty()) return;
        py::gil_scoped_release released;
        OnDevice device(*calls->front());
        if (device.is_capturing()) return;
        stream = device.stream, here = rw::sites::here();
        (launch = std::make_shared<InFlight>())->plan = calls->front();
        begin(calls->front());
    });
    if (!calls || calls->empty()) return method.call();
    py::object result = observed([&] { return method.call(); }, [&](py::handle error) {
        if (launch) launch->fail(error);
    });
    harmlessly([&] {
        if (!launch) {
            for (const PlanRef& plan : *calls) ask("capture", py::handle(plan->python.get()));
            return;
        }
        py::gil_scoped_release released;
        OnDevice device(*calls->front());
        std::for_each(calls->begin() + 1, calls->end(), begin);
        works->launched(launch, {}, true);
    });
    return result;
}

template <py::object (*wrapper)(const Method&)>
PyObject* entry(PyObject* original, PyObject* const* args, Py_ssize_t count, PyObject* names) try {
    return wrapper({original, args, count, names}).release().ptr();
} catch (py::error_already_set& error) {
    return error.restore(), nullptr;
} catch (const std::exception&) {
    return torch::translate_exception_to_python(std::current_exception()), nullptr;
}

// What bridge.py calls

py::object wrap(const std::string& kind, py::object original, const std::string& name, const std::string& doc) {
    static const std::map<std::string, decltype(&entry<wait>)> entries = {
        {"wait", entry<wait>},
        {"get_future", entry<look<true>>},
        {"is_completed", entry<look<false>>},
        {"read_bucket", entry<read_bucket>},
        {"start_batch", entry<start_batch>},
        {"end_batch", entry<end_batch<true>>},
        {"end_group", entry<end_batch<false>>},
        {"replay", entry<replay>},
        {"record_event", entry<on_event<&rw::TaskWriter::record_event>>},
        {"wait_event", entry<on_event<&rw::TaskWriter::wait_event>>},
    };
    auto* definition = new PyMethodDef{strdup(name.c_str()), reinterpret_cast<PyCFunction>(entries.at(kind)), METH_FASTCALL | METH_KEYWORDS, strdup(doc.c_str())};
    auto function = py::reinterpret_steal<py::object>(PyCFunction_New(definition, original.ptr()));
    return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

// In a forked child the old tables are the parent's, and their locks may be held by threads that are no more.
void start_afresh() { plans = new Plans, works = new Works; }

void install(py::object answers, py::dict claims, py::set estimating, uint64_t foreign_stream) {
    python = new Python{answers, claims, estimating, py::none(), foreign_stream};
    start_afresh();
    pthread_atfork(nullptr, nullptr, [] { python->is_enabled = false, python->writer = nullptr, start_afresh(); });
}

std::vector<torch::Library>& libraries = *new std::vector<torch::Library>;

void register_kernels(py::dict schemas, std::vector<std::string> waits, std::vector<std::string> batches) {
    struct : c10::WarningHandler {
        void process(const c10::Warning&) override {}
    } silent;  // the dispatcher warns of a kernel that takes a Python one's place
    c10::WarningUtils::WarningHandlerGuard guard(&silent);
    for (const char* name : {"c10d", "_c10d_functional"}) libraries.emplace_back(torch::Library::IMPL, name, c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    for (auto [name, said] : schemas) {
        auto get = [&said = said](const char* field) { return said.attr(field).cast<int>(); };
        auto* schema = new OpSchema{py::reinterpret_borrow<py::object>(said), bool(get("is_known")), bool(get("has_splits")), get("group"), get("data"),
                                    get("reduce_op"), get("root"), get("peer"), get("tag"), get("async_op")};
        libraries[0].impl(name.cast<std::string>().c_str(), kernel_for(name.cast<std::string>(), *schema));
    }
    for (const std::string& name : waits) libraries[1].impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<wait_for_outputs>());
    for (const std::string& name : batches) libraries[1].impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<whole_batch>());
}

// The world, a group or the writer has changed, or recording has stopped.
void forget(py::object given, unsigned long main_thread, bool is_enabled) {
    if (!given.is(python->writer_object) && !given.is_none()) {
        python->writer_object.release();  // calls on other threads may still use it
        python->writer_object = given;
        void* found = PyCapsule_GetPointer(given.attr("capsule").ptr(), rw::capsule_name());
        python->writer = found ? static_cast<rw::TaskWriter*>(found) : throw py::error_already_set();
    }
    python->main_thread = main_thread, python->is_enabled = is_enabled;
    plans->forget();
    if (is_enabled) return;
    for (const InFlightRef& call : works->all()) works->remove(*call);  // or their tensors would live for ever
}

}  // namespace

PYBIND11_MODULE(rankwatch_kernels, module) {
    module.def("install", install);
    module.def("register", register_kernels);
    module.def("wrap", wrap);
    module.def("forget", forget);
    module.def("tidy", [] { harmlessly([] { works->tidy(); }); });
    module.def("uninstall", [] { python->is_enabled = false, libraries.clear(); });
}

// The compiled twin of the Python kernel. It decides nothing: it reads a call's arguments, asks Python once what
// such a call means, and repeats the answer. It follows a call only while that is on the host, and is waited for in
// the plainest way. All else it hands to Python; see compiled.py. The GIL guards all that is shared here.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Work = c10::intrusive_ptr<c10d::Work>;
using Numbers = c10::SmallVector<int64_t, 4>;
using Arguments = c10::ArrayRef<c10::IValue>;

constexpr size_t MOST_PLANS = 1024, MOST_SPLITS = 16384, MOST_YOUNG = 256;

// calls.Spelling, with -1 for None.
struct Spelling {
    py::object python;
    int group, data, reduce_op, root, peer, tag;
    bool has_splits;
};

// calls.Facts, and whose they are.
struct Key {
    const Spelling* spelling;
    const c10d::ProcessGroup* group;
    int64_t device_type, device_index, dtype, count, reduce_op, root, peer, tag;

    bool operator==(const Key&) const = default;
};

struct Facts {
    Key key;
    Numbers send_splits, recv_splits;

    bool operator==(const Facts& other) const {
        return key == other.key && send_splits == other.send_splits && recv_splits == other.recv_splits;
    }
};

struct Hash {
    size_t operator()(const Facts& facts) const {
        size_t hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(&facts.key), sizeof facts.key});
        for (int64_t split : facts.send_splits) hash = hash * 31 + split;
        for (int64_t split : facts.recv_splits) hash = hash * 31 + split;
        return hash;
    }
};

struct Plan {
    py::object python, form;                            // the form is None where only Python may begin the call
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group;  // so that no other group takes its address
};

// A call that has returned and that Python has not heard of.
struct Young {
    Work work;
    py::object record;
    Numbers outputs;
    unsigned long thread;
    int pass;
};

struct Shared {
    py::object seam, python_wait, original_wait, finished, zero = py::int_(0);
    py::object ledger, begin, start, waiting, finish;
    std::vector<py::object> detours;
    std::unordered_map<Facts, Plan, Hash> plans;
    std::vector<Young> young;
    std::optional<torch::Library> library;
    unsigned long main_thread = 0;
    uint64_t generation = 0;
    size_t splits = 0;  // in the plans: each list is as long as its group, and may never come again
    int pass = -1;
    bool is_enabled = true;
};
Shared* shared;  // never freed, as the interpreter may be gone by then

template <class... Given>
py::object call(py::handle function, const Given&... given) {
    PyObject* arguments[] = {nullptr, py::handle(given).ptr()...};
    PyObject* result = PyObject_Vectorcall(function.ptr(), arguments + 1, sizeof...(given) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
}

template <class... Given>
py::object ask(const char* name, Given&&... given) {
    return shared->seam.attr(name)(std::forward<Given>(given)...);
}

py::tuple as_tuple(const Numbers& numbers) {
    py::tuple made(numbers.size());
    for (size_t place = 0; place < numbers.size(); place++) made[place] = numbers[place];
    return made;
}

// Reading the arguments

template <class Visit>
void each_tensor(const c10::IValue& argument, const Visit& visit) {
    if (argument.isTensor()) return visit(argument.toTensor());
    for (const c10::IValue& item : argument.toListRef()) each_tensor(item, visit);
}

Numbers splits(const c10::IValue& data, Arguments args, size_t rows_at, int64_t size) {
    Numbers found;
    if (!data.isTensor()) return each_tensor(data, [&](const at::Tensor& part) { found.push_back(part.numel()); }), found;
    auto sizes = data.toTensor().sizes();
    int64_t row = sizes.empty() ? 1 : c10::multiply_integers(sizes.slice(1));
    for (const c10::IValue& rows : args[rows_at].toListRef()) found.push_back(rows.toInt() * row);
    return found.empty() ? Numbers{data.toTensor().numel() / size} : found;
}

Facts read(const Spelling& spelling, Arguments args, const c10d::ProcessGroup& group, c10::Device device) {
    auto number = [&](int place, int64_t otherwise) { return place < 0 ? otherwise : args[place].toInt(); };
    Facts facts{{&spelling, &group, int64_t(device.type()), device.index(), -1, 0, -1, number(spelling.root, -1),
                 number(spelling.peer, -1), number(spelling.tag, 0)}};
    Key& key = facts.key;
    if (spelling.data >= 0) {
        each_tensor(args[spelling.data], [&](const at::Tensor& tensor) {
            if (key.dtype < 0) key.dtype = int64_t(tensor.scalar_type());
            key.count += tensor.numel();
        });
    }
    if (spelling.reduce_op >= 0) key.reduce_op = args[spelling.reduce_op].toCustomClass<c10d::ReduceOp>()->op_;
    if (spelling.has_splits) {
        facts.send_splits = splits(args[1], args, 4, group.getSize());
        facts.recv_splits = splits(args[0], args, 3, group.getSize());
    }
    return facts;
}

Numbers addresses(const c10::IValue& outputs) {
    Numbers found;
    each_tensor(outputs, [&](const at::Tensor& tensor) {
        if (!tensor.key_set().has(c10::DispatchKey::Python) && tensor.layout() == at::kStrided && tensor.has_storage()) {
            found.push_back(reinterpret_cast<intptr_t>(tensor.storage().data()));
        }
    });
    return found;
}

std::optional<Plan> plan_for(const Facts& facts, const Group& group) {
    if (auto found = shared->plans.find(facts); found != shared->plans.end()) return found->second;
    const Key& key = facts.key;
    uint64_t generation = shared->generation;
    py::object dtype = key.dtype < 0 ? py::none() : py::cast(at::ScalarType(key.dtype));
    c10::Device device(c10::DeviceType(key.device_type), key.device_index);
    py::object answer = ask("plan", key.spelling->python, group, device, dtype, key.count, key.reduce_op, key.root, key.peer,
                            key.tag, as_tuple(facts.send_splits), as_tuple(facts.recv_splits));
    if (answer.is_none()) return {};
    py::tuple parts = answer;
    Plan plan{parts[0], parts[1], c10::weak_intrusive_ptr(group)};
    if (parts[2].cast<bool>() && generation == shared->generation) {
        if (shared->plans.size() >= MOST_PLANS || shared->splits >= MOST_SPLITS) std::exchange(shared->plans, {});
        if (shared->plans.empty()) shared->splits = 0;
        shared->splits += facts.send_splits.size() + facts.recv_splits.size();
        shared->plans.emplace(facts, plan);
    }
    return plan;
}

// One call

// The exception that is being handled, as Python will see it. It stays fit to be thrown on.
py::object as_python_error() {
    try {
        throw;
    } catch (const py::error_already_set& error) {
        if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());  // it shows whose it is
        return error.value();
    } catch (const python_error& error) {
        return py::reinterpret_borrow<py::object>(error.value ? error.value : Py_None);
    } catch (const std::exception&) {
        torch::translate_exception_to_python(std::current_exception());
        return py::error_already_set().value();
    }
}

// Its references are dropped by hand, while the GIL is held.
struct Begun {
    py::handle record, ledger, after;  // a record and its ledger, or else what Python wants to be told
    Numbers outputs;
    int pass = -1;

    explicit operator bool() const { return record || after; }
};

py::object take(py::handle& held) { return py::reinterpret_steal<py::object>(std::exchange(held, py::handle())); }

bool may_follow(int pass) {
    for (const py::object& detour : shared->detours) {
        if (PyObject_Length(detour.ptr())) return false;
    }
    return pass < 0 || PyThread_get_thread_ident() == shared->main_thread;  // or the user's frames are on another thread
}

// A Work keeps its tensors alive, so it goes to Python as soon as no one else holds it.
void release_the_dropped() {
    auto& young = shared->young;
    auto is_dropped = [](const Young& one) { return one.work.use_count() == 1; };
    if (young.size() >= MOST_YOUNG || std::any_of(young.begin(), young.end(), is_dropped)) ask("collect");
}

Begun begin(const Spelling& spelling, Arguments args) {
    const at::Tensor* first = nullptr;
    for (int place = 0; place < spelling.group; place++) {
        each_tensor(args[place], [&](const at::Tensor& tensor) { first = first ? first : &tensor; });
    }
    if (!first || !first->defined() || first->is_meta()) return {};
    py::gil_scoped_acquire gil;
    if (!shared->is_enabled) return {};
    if (first->key_set().has(c10::DispatchKey::Python) && ask("is_real", *first).ptr() != Py_True) return {};
    Group group = args[spelling.group].toCustomClass<c10d::ProcessGroup>();
    Begun begun{{}, {}, {}, addresses(args[0]), torch::autograd::get_current_graph_task_id()};
    release_the_dropped();
    if (begun.pass >= 0 && std::exchange(shared->pass, begun.pass) != begun.pass) ask("entered_backward");
    std::optional<Plan> plan = plan_for(read(spelling, args, *group, first->device()), group);
    if (plan && !plan->form.is_none() && may_follow(begun.pass)) {
        begun.record = call(shared->begin, plan->form, shared->zero, shared->zero, Py_None).release();
        begun.ledger = shared->ledger.inc_ref();
    } else if (plan) {
        py::object after = ask("begin", plan->python, group, as_tuple(begun.outputs));
        if (!after.is_none()) begun.after = after.release();
    }
    return begun;
}

void returned(Begun& begun, Work work) {
    py::gil_scoped_acquire gil;
    py::object record = take(begun.record), ledger = take(begun.ledger), after = take(begun.after);
    if (!shared->is_enabled) return;  // no one would collect its Work
    if (after) {
        ask("conclude", after, work, py::none());
    } else if (ledger.is(shared->ledger) && work) {
        call(shared->start, record, Py_True, Py_True, shared->zero);
        shared->young.push_back({std::move(work), record, std::move(begun.outputs), PyThread_get_thread_ident(), begun.pass});
    } else if (ledger.is(shared->ledger)) {
        call(shared->finish, record, shared->finished);
    }
}

void raised(Begun& begun) {
    py::gil_scoped_acquire gil;
    py::error_scope untouched;
    py::object record = take(begun.record), ledger = take(begun.ledger), after = take(begun.after), error = as_python_error();
    if (error.is_none()) error = py::handle(PyExc_BaseException)();
    after ? ask("conclude", after, py::none(), error) : ask("fail", record, error);
}

// A fault of ours stops the recording, and never the job. What a signal handler raises is the job's.
template <class Step>
void harmlessly(const Step& step) {
    try {
        step();
    } catch (const std::exception&) {
        py::gil_scoped_acquire gil;
        bool is_the_jobs = ask("broke", as_python_error()).ptr() == Py_True;
        if (is_the_jobs) throw;
    }
}

class Kernel final : public c10::OperatorKernel {
public:
    explicit Kernel(const Spelling* spelling) : spelling_(*spelling) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
        static constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
        Begun begun;
        if (Py_IsInitialized()) {
            harmlessly([&] { begun = begin(spelling_, torch::jit::last(*stack, op.schema().arguments().size())); });
        }
        try {
            op.redispatchBoxed(keys & below, stack);
        } catch (const std::exception&) {
            if (begun && Py_IsInitialized()) harmlessly([&] { raised(begun); });
            throw;
        }
        if (begun && Py_IsInitialized()) {
            bool has_work = !op.schema().returns().empty() && !stack->back().isNone();
            harmlessly([&] { returned(begun, has_work ? stack->back().toCustomClass<c10d::Work>() : Work()); });
        }
    }

private:
    const Spelling& spelling_;
};

// Work.wait

py::object claim_young(PyObject* self) {
    py::detail::make_caster<c10d::Work> caster;
    auto& young = shared->young;
    if (young.empty() || !caster.load(self, false)) return {};
    auto found = std::find_if(young.begin(), young.end(), [&](const Young& one) { return one.work.get() == caster.value; });
    if (found == young.end()) return {};
    py::object record = std::move(found->record);
    young.erase(found);
    return record;
}

PyObject* wait(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) try {
    py::object record = count == 1 && !names ? claim_young(args[0]) : py::object();
    if (!record) return PyObject_Vectorcall(shared->python_wait.ptr(), args, count, names);
    harmlessly([&] { call(shared->waiting, record, shared->zero); });
    py::object result;
    try {
        result = call(shared->original_wait, args[0]);
    } catch (const py::error_already_set&) {
        ask("fail", record, as_python_error());
        throw;
    }
    harmlessly([&] { call(shared->finish, record, shared->finished); });
    return result.release().ptr();
} catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
}

// What compiled.py calls

py::object install(py::object seam, py::dict spellings, py::iterable detours, py::object original_wait, py::object python_wait,
                   py::object finished) {
    shared = new Shared{seam, python_wait, original_wait, finished};
    for (py::handle detour : detours) shared->detours.push_back(py::reinterpret_borrow<py::object>(detour));
    shared->library.emplace(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    for (auto [name, python] : spellings) {
        auto place = [&python = python](const char* field) { return python.attr(field).cast<std::optional<int>>().value_or(-1); };
        auto* spelling = new Spelling{py::reinterpret_borrow<py::object>(python), place("group"), place("data"), place("reduce_op"),
                                      place("root"), place("peer"), place("tag"), python.attr("has_splits").cast<bool>()};
        auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(spelling));
        shared->library->impl(name.cast<std::string>().c_str(), std::move(kernel));
    }
    static std::string doc = py::str(original_wait.attr("__doc__"));
    static PyMethodDef definition{"wait", reinterpret_cast<PyCFunction>(wait), METH_FASTCALL | METH_KEYWORDS, doc.c_str()};
    auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
    return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

void forget(py::object ledger, unsigned long main_thread, bool is_enabled) {
    shared->generation++, shared->main_thread = main_thread, shared->is_enabled = is_enabled;
    auto plans = std::exchange(shared->plans, {});
    if (ledger.is(shared->ledger)) return;
    new auto(std::exchange(shared->young, {}));  // after a fork they are the parent's, and not to be touched
    shared->ledger = ledger;
    auto method = [&](const char* name) { return py::getattr(ledger, name, py::none()); };
    shared->begin = method("begin"), shared->start = method("start");
    shared->waiting = method("waiting"), shared->finish = method("finish");
}

py::list take_young() {
    py::list taken;
    for (Young& one : std::exchange(shared->young, {})) {
        taken.append(py::make_tuple(one.record, one.work, as_tuple(one.outputs), one.thread, one.pass));
    }
    return taken;
}

}  // namespace

PYBIND11_MODULE(rankwatch_kernels, module) {
    module.def("install", install);
    module.def("uninstall", [] { shared->library.reset(); });
    module.def("forget", forget);
    module.def("take_young", take_young);
}

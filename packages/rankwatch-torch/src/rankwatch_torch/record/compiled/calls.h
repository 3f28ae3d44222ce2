// The kernels of c10d's ops: the twin of `Kernels._call` and of the core's tracking/calls.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/version.h>

#include "ddp.h"

namespace {

constexpr c10::DispatchKeySet BELOW(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) { op.redispatchBoxed(keys & BELOW, stack); }

struct Begun {
    PlanRef plan;
    TaskRef task, connect;
    Numbers outputs;
    int pass = -1;
    bool is_claimed = false, is_from_native_code = false;
};

// A thread adds and removes its own entry, so it can count them without the GIL.
bool is_estimating() {
    if (!PySet_GET_SIZE(python->estimating.ptr())) return false;
    rw::Gil gil;
    return python->estimating.contains(PyThread_get_thread_ident());
}

bool hand_to_claim(const Begun& begun) {
    if (!PyDict_GET_SIZE(python->claims.ptr())) return false;
    rw::Gil gil;
    py::object claim = python->claims.attr("get")(PyThread_get_thread_ident());
    if (!claim.is_none()) claim.attr("append")(as_record(begun.task, begun.plan->python_encoded.get()));
    return !claim.is_none();
}

void begin(const OpSchema& schema, Values args, Begun& begun) {
    Group group = schema.group < 0 ? Group() : args[schema.group].group();
    Batch& open = batch;
    std::optional<Arguments> given = read(schema, args, group.get(), open.depth);
    if (!given || is_estimating()) return;
    std::optional<rw::EncodedCall> connect;
    if (!(begun.plan = plans->get(*given, group, connect))) return;
    const Plan& plan = *begun.plan;
    OnDevice device(plan);
    if (device.is_capturing()) {
        rw::Gil gil;
        return void(ask("capture", py::handle(plan.python.get())));
    }
    const Pass& pass = enter_backward();
    rw::sites::Here here = rw::sites::here();
    bool is_batched = open.depth && plan.is_on_nccl;
    uint64_t stream = plan.is_on_nccl ? device.stream : plan.is_on_host ? 0 : python->foreign_stream;
    uint8_t flags = (is_batched ? rw::BATCHED : 0) | (plan.is_timed ? rw::TIMED : 0);
    begun.task = writer().begin(plan.encoded, flags, stream, here, pass.on_behalf_of(), is_batched ? open.first : nullptr);
    if (connect) begun.connect = writer().begin(*connect, 0, 0, here, pass.on_behalf_of(), nullptr);
    if (is_batched && !open.first) open.first = begun.task;
    begun.pass = plan.is_on_host || pass.is_outermost ? pass.id : -1;
    begun.is_from_native_code = here.key == rw::sites::NO_FRAMES;
    begun.is_claimed = hand_to_claim(begun);
    if (!args.empty()) add_addresses(args[0], begun.outputs);
}

void returned(Begun& begun, Work work) {
    const Plan& plan = *begun.plan;
    if (begun.connect) writer().finish(begun.connect, rw::FINISHED);
    bool is_batched = begun.task->slot.flags & rw::BATCHED;
    if (work && (begun.is_claimed || is_batched)) works->disown(work.get());
    if (begun.is_claimed) return;
    if (is_batched) {
        InFlightRef& call = batch.call;
        if (!call) (call = std::make_shared<InFlight>())->plan = begun.plan;
        call->tasks.push_back(begun.task), call->outputs.append(begun.outputs);
        writer().start(begun.task, true, true, 0);
    } else if (!plan.is_on_host && !plan.is_on_nccl) {
        writer().start(begun.task, false, bool(work), 0);
    } else if (!work && (plan.is_on_host || plan.is_message)) {  // such a message is in a batch that native code has opened
        writer().finish(begun.task, plan.is_on_host ? rw::FINISHED : rw::UNOBSERVED);
    } else if (!work) {
        OnDevice device(plan);
        writer().start(begun.task, false, false, device.stream);
    } else {
        auto call = std::make_shared<InFlight>();
        call->plan = std::move(begun.plan), call->outputs = std::move(begun.outputs);
        call->pass = begun.pass, call->has_unseen_wait = begun.is_from_native_code;
        call->tasks.push_back(std::move(begun.task));
        works->launched(call, std::move(work), plan.is_synchronous);
    }
}

void raised(const Begun& begun, py::handle error) {
    if (begun.connect) writer().finish(begun.connect, ask("is_comm_error", error).ptr() == Py_True ? rw::FAILED : rw::FINISHED);
    if (begun.task && !begun.is_claimed) ask("fail", as_record(begun.task), error);
}

template <class Call, class WorkIn>
auto recorded(const OpSchema& schema, Values args, const Call& call, const WorkIn& work_in) {
    Begun begun;
    harmlessly([&] { begin(schema, args, begun); });
    auto result = observed(call, [&](py::handle error) { raised(begun, error); });
    harmlessly([&] {
        Work work = work_in(result);
        if (begun.task) returned(begun, std::move(work));
        else if (work) works->disown(work.get());
    });
    return result;
}

// It serves any op.
class BoxedKernel final : public c10::OperatorKernel {
public:
    explicit BoxedKernel(const OpSchema& schema) : schema_(schema) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
        c10::SmallVector<Value, 10> args;
        for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) args.emplace_back(argument);
        auto call = [&] { return redispatch(op, keys, stack), op.schema().returns().empty() ? nullptr : &stack->back(); };
        recorded(schema_, args, call, [](const c10::IValue* result) {
            bool is_work = result && result->isObject() && result->toObjectRef().type() == c10::getCustomClassType<Work>();
            return is_work ? result->toCustomClass<c10d::Work>() : Work();
        });
    }

private:
    const OpSchema& schema_;
};

// It spares the commonest ops the boxing of their arguments. It throws if the op has another signature.
template <class Result, class... Given>
torch::CppFunction typed(const OpSchema& schema, const c10::OperatorHandle& untyped) {
    return torch::CppFunction([&schema, op = untyped.typed<Result(Given...)>()](c10::DispatchKeySet keys, Given... given) -> Result {
        const Value args[] = {Value(given)...};
        return recorded(schema, args, [&] { return op.redispatch(keys & BELOW, given...); }, [](const Result& result) {
            if constexpr (std::is_same_v<Result, Work>) return result;
            else return std::get<Work>(result);
        });
    });
}

// A collective's last arguments are async_op, the timeout and, in later releases, a configuration.
template <class Output, class... Given>
torch::CppFunction collective(const OpSchema& schema, const c10::OperatorHandle& op) {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 216
    return typed<std::tuple<Output, Work>, Given..., bool, int64_t, c10d::OptionalCollectiveConfig>(schema, op);
#else
    return typed<std::tuple<Output, Work>, Given..., bool, int64_t>(schema, op);
#endif
}

torch::CppFunction kernel_for(const std::string& name, const OpSchema& schema) {
    using Reduce = const c10::intrusive_ptr<c10d::ReduceOp>&;
    using Tensors = std::vector<at::Tensor>;
    static const std::map<std::string, torch::CppFunction (*)(const OpSchema&, const c10::OperatorHandle&)> common = {
        {"allreduce_", collective<Tensors, at::TensorList, const Group&, Reduce, const std::optional<at::Tensor>&>},
        {"broadcast_", collective<Tensors, at::TensorList, const Group&, int64_t, int64_t>},
        {"_allgather_base_", collective<at::Tensor, at::Tensor&, at::Tensor&, const Group&>},
        {"_reduce_scatter_base_", collective<at::Tensor, at::Tensor&, at::Tensor&, const Group&, Reduce>},
        {"send", typed<Work, at::TensorList, const Group&, int64_t, int64_t>},
        {"recv_", typed<Work, at::TensorList, const Group&, int64_t, int64_t>},
    };
    try {
        if (schema.is_known && common.contains(name)) return common.at(name)(schema, c10::Dispatcher::singleton().findSchemaOrThrow(("c10d::" + name).c_str(), ""));
    } catch (const c10::Error&) {
    }
    return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(schema));
}

}  // namespace

// The twin of `read` and `addresses` in ops.py.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "python.h"

namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Numbers = c10::SmallVector<int64_t, 4>;

// One argument of a call, which came boxed or as its C++ type.
class Value {
public:
    const c10::IValue* boxed = nullptr;

    explicit Value(const c10::IValue& given) : boxed(&given) {}
    explicit Value(at::TensorList given) : tensors_(given) {}
    explicit Value(const at::Tensor& given) : tensors_(&given, 1) {}
    explicit Value(const Group& given) : group_(&given) {}
    explicit Value(const c10::intrusive_ptr<c10d::ReduceOp>& given) : number_(given->op_) {}
    explicit Value(int64_t given) : number_(given) {}
    explicit Value(bool given) : number_(given) {}
    template <class Other>
    explicit Value(const std::optional<Other>&) {}

    Group group() const { return boxed ? boxed->toCustomClass<c10d::ProcessGroup>() : *group_; }
    int64_t number() const { return !boxed ? number_ : boxed->isBool() ? boxed->toBool() : boxed->toInt(); }
    int64_t reduce_op() const { return boxed ? boxed->toCustomClass<c10d::ReduceOp>()->op_ : number_; }

    template <class Visit>
    void each_tensor(const Visit& visit) const {
        if (boxed && boxed->isList()) {
            for (const c10::IValue& item : boxed->toListRef()) Value(item).each_tensor(visit);
        }
        for (const at::Tensor& tensor : boxed && boxed->isTensor() ? at::TensorList(&boxed->toTensor(), 1) : tensors_) {
            if (tensor.defined()) visit(tensor);
        }
    }

private:
    at::TensorList tensors_;
    const Group* group_ = nullptr;
    int64_t number_ = 0;
};
using Values = c10::ArrayRef<Value>;

struct OpSchema {
    py::object python;
    bool is_known, has_splits;
    int group, data, reduce_op, root, peer, tag, async_op;
};

// ops.Arguments, and whose they are.
struct Arguments {
    struct Fixed {
        const OpSchema* schema;
        const c10d::ProcessGroup* group;
        int64_t device_type, device_index, dtype, count, reduce_op, root, peer, tag, is_async, is_batched;

        bool operator==(const Fixed&) const = default;
    } fixed;
    Numbers send_splits, recv_splits;

    bool operator==(const Arguments& other) const {
        return fixed == other.fixed && send_splits == other.send_splits && recv_splits == other.recv_splits;
    }

    struct Hash {
        size_t operator()(const Arguments& given) const {
            size_t hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(&given.fixed), sizeof given.fixed});
            for (int64_t split : given.send_splits) hash = hash * 31 + split;
            for (int64_t split : given.recv_splits) hash = hash * 31 + split;
            return hash;
        }
    };
};

// An op with splits always comes boxed.
Numbers splits(const c10::IValue& data, Values args, size_t rows_at, int64_t size) {
    Numbers found;
    if (!data.isTensor()) return Value(data).each_tensor([&](const at::Tensor& part) { found.push_back(part.numel()); }), found;
    auto sizes = data.toTensor().sizes();
    int64_t row = sizes.empty() ? 1 : c10::multiply_integers(sizes.slice(1));
    for (const c10::IValue& rows : args[rows_at].boxed->toListRef()) found.push_back(rows.toInt() * row);
    return found.empty() ? Numbers{data.toTensor().numel() / size} : found;
}

bool is_real(const at::Tensor& tensor) {
    if (tensor.is_meta() || !tensor.key_set().has(c10::DispatchKey::Python)) return !tensor.is_meta();
    rw::Gil gil;
    return ask("is_real", tensor).ptr() == Py_True;
}

std::optional<Arguments> read(const OpSchema& schema, Values args, const c10d::ProcessGroup* group, bool is_batched) {
    const at::Tensor* first = nullptr;
    auto find_first = [&](const at::Tensor& tensor) { first = first ? first : &tensor; };
    if (schema.data >= 0) args[schema.data].each_tensor(find_first);
    int64_t dtype = first ? int64_t(first->scalar_type()) : -1;
    for (size_t place = 0; !first && place < args.size(); place++) args[place].each_tensor(find_first);
    if (first ? !is_real(*first) : schema.is_known) return {};

    auto number = [&](int place, int64_t otherwise) { return place < 0 ? otherwise : args[place].number(); };
    c10::Device device = first ? first->device() : c10::Device(c10::kCPU);
    Arguments given{{&schema, group, int64_t(device.type()), device.index(), dtype, 0, -1, number(schema.root, -1), number(schema.peer, -1),
                     number(schema.tag, 0), number(schema.async_op, true), is_batched}};
    if (schema.data >= 0) args[schema.data].each_tensor([&](const at::Tensor& tensor) { given.fixed.count += tensor.numel(); });
    if (schema.reduce_op >= 0) given.fixed.reduce_op = args[schema.reduce_op].reduce_op();
    if (schema.has_splits) {
        given.send_splits = splits(*args[1].boxed, args, 4, group->getSize());
        given.recv_splits = splits(*args[0].boxed, args, 3, group->getSize());
    }
    return given;
}

void add_addresses(const Value& outputs, Numbers& found) {
    outputs.each_tensor([&](const at::Tensor& tensor) {
        if (!tensor.key_set().has(c10::DispatchKey::Python) && tensor.layout() == at::kStrided && tensor.has_storage()) {
            if (const void* address = tensor.storage().data()) found.push_back(reinterpret_cast<intptr_t>(address));
        }
    });
}

}  // namespace

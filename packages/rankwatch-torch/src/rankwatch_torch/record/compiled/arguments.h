// The twin of `read` and `addresses` in ops.py.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "python.h"

namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using Numbers = c10::SmallVector<int64_t, 4>;
using Values = c10::ArrayRef<c10::IValue>;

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

template <class Visit>
void each_tensor(const c10::IValue& argument, const Visit& visit) {
    if (argument.isTensor()) {
        if (argument.toTensor().defined()) visit(argument.toTensor());
    } else if (argument.isList()) {
        for (const c10::IValue& item : argument.toListRef()) each_tensor(item, visit);
    }
}

Numbers splits(const c10::IValue& data, Values args, size_t rows_at, int64_t size) {
    Numbers found;
    if (!data.isTensor()) return each_tensor(data, [&](const at::Tensor& part) { found.push_back(part.numel()); }), found;
    auto sizes = data.toTensor().sizes();
    int64_t row = sizes.empty() ? 1 : c10::multiply_integers(sizes.slice(1));
    for (const c10::IValue& rows : args[rows_at].toListRef()) found.push_back(rows.toInt() * row);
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
    if (schema.data >= 0) each_tensor(args[schema.data], find_first);
    int64_t dtype = first ? int64_t(first->scalar_type()) : -1;
    for (size_t place = 0; !first && place < args.size(); place++) each_tensor(args[place], find_first);
    if (first ? !is_real(*first) : schema.is_known) return {};

    auto number = [&](int place, int64_t otherwise) { return place < 0 ? otherwise : args[place].toInt(); };
    c10::Device device = first ? first->device() : c10::Device(c10::kCPU);
    Arguments given{{&schema, group, int64_t(device.type()), device.index(), dtype, 0, -1, number(schema.root, -1), number(schema.peer, -1),
                     number(schema.tag, 0), schema.async_op < 0 || args[schema.async_op].toBool(), is_batched}};
    if (schema.data >= 0) each_tensor(args[schema.data], [&](const at::Tensor& tensor) { given.fixed.count += tensor.numel(); });
    if (schema.reduce_op >= 0) given.fixed.reduce_op = args[schema.reduce_op].toCustomClass<c10d::ReduceOp>()->op_;
    if (schema.has_splits) {
        given.send_splits = splits(args[1], args, 4, group->getSize());
        given.recv_splits = splits(args[0], args, 3, group->getSize());
    }
    return given;
}

void add_addresses(const c10::IValue& outputs, Numbers& found) {
    each_tensor(outputs, [&](const at::Tensor& tensor) {
        if (!tensor.key_set().has(c10::DispatchKey::Python) && tensor.layout() == at::kStrided && tensor.has_storage()) {
            if (const void* address = tensor.storage().data()) found.push_back(reinterpret_cast<intptr_t>(address));
        }
    });
}

}  // namespace

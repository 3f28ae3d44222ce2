// NCCL. A call, or a group of calls, is one step on its stream, which ends when the peers have run theirs.
#define __CUDA_FP16_H__  // nccl.h includes these three without need, and they need headers that the wheels lack
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <utility>

#include "links.h"
#include "sim.h"

using sim::Exchange;
using sim::Outcome;

struct ncclComm {  // never freed: a graph may hold its calls
    std::string name;
    int rank, size, splits = 0;
    sim::Links links;
    std::set<int> used_sockets;
    std::atomic<bool> is_aborted = false;
    std::atomic<ncclResult_t> error = ncclSuccess;
    std::mutex running;
    cudaEvent_t last_launch;
};

namespace {

enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV };

struct Call {
    Kind kind;
    const void* input;
    void* output;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int other;  // the root or the peer
    ncclComm* comm;
    cudaStream_t stream;

    bool is_message() const { return kind == SEND || kind == RECV; }
};

// What the members of a call must agree on, or it hangs.
struct Header {
    uint64_t kind, bytes, root;
};

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;
constexpr char READY = 'r';
std::atomic<const char*> last_warning = "";

size_t width(ncclDataType_t type) {
    static constexpr size_t widths[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return widths[type];
}

// Reductions

struct Bfloat16 {
    uint16_t bits;
    Bfloat16(float value)
        : bits((std::bit_cast<uint32_t>(value) + 0x7fff + (std::bit_cast<uint32_t>(value) >> 16 & 1)) >> 16) {}
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Stored, class Number = Stored>
void reduce_as(const Call& call, const char* parts) {
    auto values = reinterpret_cast<const Stored*>(parts);
    for (size_t place = 0; place < call.count; place++) {
        Number total = values[place];
        for (int rank = 1; rank < call.comm->size; rank++) {
            Number next = values[rank * call.count + place];
            total = call.op == ncclProd  ? total * next
                    : call.op == ncclMax ? std::max(total, next)
                    : call.op == ncclMin ? std::min(total, next)
                                         : total + next;
        }
        static_cast<Stored*>(call.output)[place] = Number(call.op == ncclAvg ? total / call.comm->size : total);
    }
}

void reduce(const Call& call, const char* parts) {
    switch (call.type) {
        case ncclInt8: return reduce_as<int8_t>(call, parts);
        case ncclUint8: return reduce_as<uint8_t>(call, parts);
        case ncclInt32: return reduce_as<int32_t>(call, parts);
        case ncclUint32: return reduce_as<uint32_t>(call, parts);
        case ncclInt64: return reduce_as<int64_t>(call, parts);
        case ncclUint64: return reduce_as<uint64_t>(call, parts);
        case ncclFloat16: return reduce_as<_Float16, float>(call, parts);
        case ncclBfloat16: return reduce_as<Bfloat16, float>(call, parts);
        case ncclFloat32: return reduce_as<float>(call, parts);
        case ncclFloat64: return reduce_as<double>(call, parts);
        default: return;
    }
}

// On the stream

Outcome run_collective(const Call& call) {
    ncclComm& comm = *call.comm;
    size_t bytes = call.count * width(call.type);
    Header header{call.kind, bytes, uint64_t(call.other)};
    auto flows = [&](int from, int to) {
        return call.kind == BROADCAST ? from == call.other : call.kind != REDUCE || to == call.other;
    };
    auto parts = std::make_unique_for_overwrite<char[]>(bytes * comm.size);
    Exchange exchange;
    for (int peer = 0; peer < comm.size; peer++) {
        int to = comm.links.to[sim::COLLECTIVES][peer], from = comm.links.from[sim::COLLECTIVES][peer];
        const char* input = static_cast<const char*>(call.input) + (call.kind == REDUCE_SCATTER ? peer * bytes : 0);
        exchange.write(to, &header, sizeof header);
        exchange.expect(from, &header, sizeof header);
        if (flows(comm.rank, peer)) exchange.write(to, input, bytes);
        if (flows(peer, comm.rank)) exchange.read(from, &parts[peer * bytes], bytes);
    }
    if (Outcome outcome = exchange.run(comm.is_aborted); outcome != Outcome::DONE) return outcome;
    if (call.kind == BROADCAST) {
        std::memcpy(call.output, &parts[call.other * bytes], bytes);
    } else if (call.kind == ALL_GATHER) {
        std::memcpy(call.output, parts.get(), bytes * comm.size);
    } else if (flows(0, comm.rank)) {
        reduce(call, parts.get());
    }
    return Outcome::DONE;
}

// A sender waits for its receiver's word, unless the message fits the buffer between them.
Outcome run_messages(ncclComm& comm, const std::vector<Call>& calls) {
    static const size_t buffer = sim::setting("SIMGPU_SEND_BUFFER", 0);
    std::deque<Header> headers;
    Exchange exchange;
    for (const Call& call : calls) {
        if (!call.is_message()) continue;
        Header& header = headers.emplace_back(Header{SEND, call.count * width(call.type), 0});
        if (call.kind == SEND) {
            int to = comm.links.to[sim::MESSAGES][call.other];
            exchange.write(to, &header, sizeof header);
            exchange.write(to, call.input, header.bytes);
            if (header.bytes > buffer) exchange.expect(to, &READY, 1);
        } else {
            int from = comm.links.from[sim::MESSAGES][call.other];
            exchange.expect(from, &header, sizeof header);
            exchange.read(from, call.output, header.bytes);
            if (header.bytes > buffer) exchange.write(from, &READY, 1);
        }
    }
    return exchange.run(comm.is_aborted);
}

void run(ncclComm& comm, const std::vector<Call>& calls, bool is_cut) {
    static const bool sees_dead_peers = sim::setting("SIMGPU_REMOTE_ERRORS", 0);
    std::lock_guard guard(comm.running);
    if (is_cut) return comm.is_aborted.wait(false);
    Outcome outcome = Outcome::DONE;
    for (const Call& call : calls) {
        if (!call.is_message() && outcome == Outcome::DONE) outcome = run_collective(call);
    }
    if (outcome == Outcome::DONE) outcome = run_messages(comm, calls);
    if (outcome == Outcome::PEER_IS_GONE && sees_dead_peers) comm.error = ncclRemoteError;
    if (outcome != Outcome::DONE) comm.is_aborted.wait(false);
}

// On the host

ncclResult_t result_of(Outcome outcome) {
    return outcome == Outcome::DONE           ? ncclSuccess
           : outcome == Outcome::PEER_IS_GONE ? ncclRemoteError
                                              : ncclInternalError;
}

// The warnings are those of NCCL's CUCHECK (cudawrap.h) and ncclCudaCalloc (alloc.h).
bool runs_out_of_memory(const char* warning) {
    if (!sim::nccl_is_out_of_memory || !sim::nccl_is_out_of_memory.exchange(false)) return false;
    return last_warning = warning, true;
}

// NCCL connects two ranks at the first call that needs it, and the host blocks until the peer makes its own.
ncclResult_t connect_at_first_use(ncclComm& comm, const std::vector<Call>& calls) {
    static const bool collectives_too = sim::setting("NCCL_RUNTIME_CONNECT", 1);
    Exchange exchange;
    auto greet = [&](int socket) {
        if (comm.used_sockets.insert(socket).second)
            exchange.write(socket, &READY, 1), exchange.expect(socket, &READY, 1);
    };
    for (const Call& call : calls) {
        if (call.is_message()) greet((call.kind == SEND ? comm.links.to : comm.links.from)[sim::MESSAGES][call.other]);
        for (int peer = 0; peer < comm.size && !call.is_message() && collectives_too; peer++) {
            greet(comm.links.to[sim::COLLECTIVES][peer]), greet(comm.links.from[sim::COLLECTIVES][peer]);
        }
    }
    return result_of(exchange.run(comm.is_aborted));
}

// A communicator runs one launch at a time, whichever streams they are on.
ncclResult_t launch(ncclComm& comm, std::vector<Call> calls) {
    if (runs_out_of_memory("Cuda failure 2 'out of memory'")) return ncclUnhandledCudaError;
    if (auto error = connect_at_first_use(comm, calls)) return error;
    cudaStream_t stream = calls[0].stream;
    bool is_live = !sim::is_capturing(stream);
    if (is_live) cudaStreamWaitEvent(stream, comm.last_launch);
    // A cut spares the launches that were made before it, but not the later replays of a graph.
    auto step = [&comm, calls = std::move(calls), is_live, was_cut = sim::links_are_cut.load()] {
        run(comm, calls, is_live ? was_cut : sim::links_are_cut.load());
    };
    if (sim::enqueue(stream, std::move(step))) return ncclUnhandledCudaError;
    if (is_live) cudaEventRecord(comm.last_launch, stream);
    return ncclSuccess;
}

ncclResult_t launch_grouped() {
    for (auto calls = std::exchange(grouped, {}); !calls.empty();) {
        ncclComm* comm = calls[0].comm;
        auto rest =
            std::stable_partition(calls.begin(), calls.end(), [&](const Call& call) { return call.comm == comm; });
        if (auto error = launch(*comm, {calls.begin(), rest})) return error;
        calls.erase(calls.begin(), rest);
    }
    return ncclSuccess;
}

ncclResult_t add(const Call& call) {
    if (call.other < 0 || call.other >= call.comm->size) return ncclInvalidArgument;
    if (call.count || call.is_message()) grouped.push_back(call);
    return group_depth ? ncclSuccess : launch_grouped();
}

// Sends to each rank its part of `input`, or receives from each its part of `output`.
ncclResult_t add_for_each_peer(Call call) {
    for (size_t bytes = call.count * width(call.type); call.other < call.comm->size; call.other++) {
        if (auto error = add(call)) return error;
        if (call.kind == SEND) call.input = static_cast<const char*>(call.input) + bytes;
        if (call.kind == RECV) call.output = static_cast<char*>(call.output) + bytes;
    }
    return ncclSuccess;
}

ncclResult_t create(ncclComm_t* made, const std::string& name, int rank, int size) {
    *made = nullptr;
    if (runs_out_of_memory("Failed to CUDA calloc 10485760 bytes")) return ncclUnhandledCudaError;
    ncclComm& comm = *(*made = new ncclComm{name, rank, size});
    cudaEventCreateWithFlags(&comm.last_launch, cudaEventDisableTiming);
    return result_of(comm.links.connect(name, rank, size, comm.is_aborted));
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    SIM_CALL;
    std::random_device random;
    *id = {};
    std::snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    SIM_CALL;
    return create(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    SIM_CALL;
    return create(comm, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t*) {
    SIM_CALL;
    return create(comm, ids[0].internal, rank, size);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
    SIM_CALL;
    using Wish = std::array<int, 3>;
    Wish mine{color, key, parent->rank};
    std::vector<Wish> wishes(parent->size);
    Exchange exchange;
    for (int peer = 0; peer < parent->size; peer++) {
        exchange.write(parent->links.to[sim::SETUP][peer], &mine, sizeof mine);
        exchange.read(parent->links.from[sim::SETUP][peer], &wishes[peer], sizeof mine);
    }
    *comm = nullptr;
    std::string name = parent->name + "." + std::to_string(parent->splits++) + "." + std::to_string(color);
    if (auto error = result_of(exchange.run(parent->is_aborted)); error || color == NCCL_SPLIT_NOCOLOR) return error;
    std::erase_if(wishes, [&](const Wish& wish) { return wish[0] != color; });
    return create(comm, name, std::ranges::count_if(wishes, [&](const Wish& wish) { return wish < mine; }),
                  wishes.size());
}

ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int count, ncclComm_t* comm, ncclConfig_t*, int) {
    SIM_CALL;
    int before_me = std::count_if(excluded, excluded + count, [&](int rank) { return rank < parent->rank; });
    return create(comm, parent->name + "." + std::to_string(parent->splits++), parent->rank - before_me,
                  parent->size - count);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    SIM_CALL;
    return comm && cudaEventSynchronize(comm->last_launch) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    SIM_CALL;
    return ncclCommFinalize(comm), ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    SIM_CALL;
    if (!comm) return ncclSuccess;  // torch's watchdog passes that for one that it has aborted already
    comm->is_aborted = true;
    comm->is_aborted.notify_all();
    std::lock_guard guard(comm->running);
    comm->links.close();
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    SIM_CALL;
    return comm ? (*error = comm->error, ncclSuccess) : ncclInvalidArgument;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
    SIM_CALL;
    return *size = comm->size, ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
    SIM_CALL;
    return *rank = comm->rank, ncclSuccess;
}
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
    SIM_CALL;
    return *handle = buffer, ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) {
    SIM_CALL;
    return ncclSuccess;
}
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t) {
    SIM_CALL;
    return *op = ncclSum, ncclSuccess;
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) {
    SIM_CALL;
    return ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) {
    SIM_CALL;
    return last_warning;
}

// Groups

ncclResult_t ncclGroupStart() {
    SIM_CALL;
    return group_depth++, ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
    SIM_CALL;
    return !group_depth ? ncclInvalidUsage : --group_depth ? ncclSuccess : launch_grouped();
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* estimate) {
    SIM_CALL;
    estimate->estimatedTime = 10 * std::exchange(grouped, {}).size();
    return ncclGroupEnd();
}

// Calls

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    SIM_CALL;
    return add({ALL_REDUCE, in, out, count, type, op, 0, comm, stream});
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    SIM_CALL;
    return add({REDUCE, in, out, count, type, op, root, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    SIM_CALL;
    return add({REDUCE_SCATTER, in, out, count, type, op, 0, comm, stream});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    SIM_CALL;
    return add({BROADCAST, in, out, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    SIM_CALL;
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    SIM_CALL;
    return add({ALL_GATHER, in, out, count, type, ncclSum, 0, comm, stream});
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    SIM_CALL;
    return add({SEND, in, nullptr, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    SIM_CALL;
    return add({RECV, nullptr, out, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    SIM_CALL;
    ncclGroupStart();
    add_for_each_peer({SEND, in, nullptr, count, type, ncclSum, 0, comm, stream});
    add_for_each_peer({RECV, nullptr, out, count, type, ncclSum, 0, comm, stream});
    return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
    SIM_CALL;
    ncclGroupStart();
    ncclSend(in, count, type, root, comm, stream);
    if (comm->rank == root) add_for_each_peer({RECV, nullptr, out, count, type, ncclSum, 0, comm, stream});
    return ncclGroupEnd();
}

// The same with a configuration, which only tunes a call

#ifdef NCCL_COLLCONFIG_INITIALIZER
ncclResult_t ncclAllReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclAllReduce(in, out, count, type, op, comm, stream);
}

ncclResult_t ncclReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                              ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclReduce(in, out, count, type, op, root, comm, stream);
}

ncclResult_t ncclReduceScatterConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclReduceScatter(in, out, count, type, op, comm, stream);
}

ncclResult_t ncclBroadcastConfig(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclBroadcast(in, out, count, type, root, comm, stream);
}

ncclResult_t ncclAllGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclAllGather(in, out, count, type, comm, stream);
}

ncclResult_t ncclAlltoAllConfig(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                                cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclAlltoAll(in, out, count, type, comm, stream);
}

ncclResult_t ncclGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t*) {
    SIM_CALL;
    return ncclGather(in, out, count, type, root, comm, stream);
}
#endif

}  // extern "C"

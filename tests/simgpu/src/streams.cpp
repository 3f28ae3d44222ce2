// Streams, events and graphs. A stream is a queue that one host thread serves in order. One lock guards it all.
#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "sim.h"

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// Its destructor runs on a thread of its own, as in CUDA, once no graph holds it and its creator has let go.
struct CUuserObject_st {
    std::shared_ptr<void> data;
    std::atomic<unsigned> references;  // those that no graph owns
};

struct CUgraph_st {
    std::vector<sim::Step> steps;  // of all its streams, in the order of capture
    unsigned long long id;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    bool is_broken = false;
    std::vector<std::shared_ptr<void>> user_objects;
};

struct CUgraphExec_st {
    std::shared_ptr<const CUgraph_st> graph;
};

struct CUstream_st {
    int device, priority;
    std::deque<sim::Step> queue;  // the front one is running
    uint64_t issued = 0, done = 0;
    std::condition_variable has_work, has_moved;
    bool is_served = false;
    CUgraph_st* capture = nullptr;
};

struct CUevent_st {
    bool is_timed;
    CUstream_st* stream = nullptr;  // it has happened once this stream has done so many steps
    uint64_t place = 0;
    std::shared_ptr<Clock::time_point> time;
    unsigned long long capture = 0;  // the id of the capture in which it was last recorded
};

namespace {

// Never destroyed: streams run on during exit.
auto& mutex = *new std::mutex;
auto& streams = *new std::vector<CUstream_st*>;
auto& captures = *new std::vector<CUgraph_st*>;
CUstream_st* default_streams[sim::MOST_DEVICES];
std::atomic<cudaError_t> sticky_error;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// CUDA does not survive a fork: in the child of a process that has used it, calls fail.
void enter_child() {
    mutex.unlock();
    if (sim::has_any_context()) sticky_error = cudaErrorInitializationError;
}

[[maybe_unused]] int at_fork = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, enter_child);

CUstream_st* new_stream(int priority) {
    sim::open_context(sim::current_device());
    return streams.emplace_back(new CUstream_st{sim::current_device(), priority});
}

CUstream_st& resolve(cudaStream_t stream) {
    if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return *stream;
    CUstream_st*& found = default_streams[sim::current_device()];
    return *(found ? found : found = new_stream(0));
}

void serve(CUstream_st* stream) {
    pthread_setname_np(pthread_self(), "simgpu stream");
    Lock lock(mutex);
    while (stream->has_work.wait_for(lock, std::chrono::seconds(1),
                                     [&] { return !stream->queue.empty() && !sticky_error; })) {
        if (sim::Step step = std::move(stream->queue.front())) {
            lock.unlock();
            step();
            lock.lock();
        }
        stream->queue.pop_front();
        stream->done++;
        stream->has_moved.notify_all();
    }
    stream->is_served = false;  // an idle stream keeps no thread
}

void start(CUstream_st& stream) {  // a GPU takes no signals
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(serve, &stream).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

cudaError_t wait(Lock& lock, CUstream_st& stream, uint64_t place) {
    stream.has_moved.wait(lock, [&] { return stream.done >= place || sticky_error; });
    return sim::report(sticky_error);
}

cudaError_t push(Lock& lock, CUstream_st& stream, sim::Step step) {
    static const size_t depth = sim::setting("SIMGPU_QUEUE_DEPTH", 1024);
    if (CUgraph_st* capture = stream.capture) {
        capture->steps.push_back(std::move(step));
        return sim::report(capture->is_broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
    }
    stream.has_moved.wait(lock, [&] { return stream.queue.size() < depth || sticky_error; });
    if (sticky_error) return sim::report(sticky_error);
    if (!step && stream.queue.empty()) return cudaSuccess;
    if (!std::exchange(stream.is_served, true)) start(stream);
    stream.issued++;
    stream.queue.push_back(std::move(step));
    stream.has_work.notify_one();
    return cudaSuccess;
}

CUgraph_st* capture_of(const CUevent_st& event) {
    auto found = std::ranges::find(captures, event.capture, &CUgraph_st::id);
    return found == captures.end() ? nullptr : *found;
}

cudaError_t spoil(CUgraph_st* capture, cudaError_t error) {
    if (capture) capture->is_broken = true;
    return sim::report(error);
}

cudaError_t check_safety() {
    for (CUgraph_st* capture : captures) {
        bool is_mine = capture->thread == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
        bool is_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
        if (thread_mode != cudaStreamCaptureModeRelaxed && (is_mine || is_global)) {
            return spoil(capture, cudaErrorStreamCaptureUnsupported);
        }
    }
    return sim::report(sticky_error);
}

cudaError_t check_safety(const CUevent_st& event) {
    return event.capture ? spoil(capture_of(event), cudaErrorCapturedEvent) : check_safety();
}

cudaError_t check_safety(const CUstream_st& stream) {
    return stream.capture ? spoil(stream.capture, cudaErrorStreamCaptureUnsupported) : check_safety();
}

bool has_happened(const CUevent_st& event) { return !event.stream || event.stream->done >= event.place; }

}  // namespace

cudaError_t sim::fault() { return sticky_error; }

cudaError_t sim::enqueue(cudaStream_t stream, Step step) {
    Lock lock(mutex);
    return push(lock, resolve(stream), std::move(step));
}

bool sim::is_capturing(cudaStream_t stream) {
    Lock lock(mutex);
    return resolve(stream).capture;
}

cudaError_t sim::unsafe_during_capture() {
    Lock lock(mutex);
    return check_safety();
}

void sim::raise_fault(cudaError_t error) {
    Lock lock(mutex);
    sticky_error = error;
    for (CUstream_st* stream : streams) stream->has_moved.notify_all();
}

extern "C" {

// Streams. All are non-blocking, as torch's are.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    return *stream = new_stream(priority), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    SIM_CAN_FAIL;
    return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
    SIM_CAN_FAIL;
    return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) {
    SIM_CAN_FAIL;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    return *priority = resolve(stream).priority, cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    if (auto error = check_safety(resolve(stream))) return error;
    return resolve(stream).queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    if (auto error = check_safety(resolve(stream))) return error;
    return wait(lock, resolve(stream), resolve(stream).issued);
}

cudaError_t cudaDeviceSynchronize() {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    sim::open_context(sim::current_device());
    std::vector<std::pair<CUstream_st*, uint64_t>> ends;
    for (CUstream_st* stream : streams) {
        if (stream->device != sim::current_device()) continue;
        if (stream->capture) return check_safety(*stream);
        ends.emplace_back(stream, stream->issued);
    }
    for (auto [stream, place] : ends) wait(lock, *stream, place);
    return sim::report(sticky_error);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
    SIM_CAN_FAIL;
    return sim::enqueue(stream, [=] { function(data); });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data, unsigned) {
    SIM_CAN_FAIL;
    return sim::enqueue(stream, [=] { function(stream, cudaSuccess, data); });
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    SIM_CAN_FAIL;
    sim::open_context(sim::current_device());
    return *event = new CUevent_st{!(flags & cudaEventDisableTiming)}, cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
    SIM_CAN_FAIL;
    return cudaEventCreateWithFlags(event, 0);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    SIM_CAN_FAIL;
    return delete event, sim::report(sticky_error);
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    SIM_CAN_FAIL;
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    CUstream_st& stream = resolve(handle);
    if ((event->capture = stream.capture ? stream.capture->id : 0)) return cudaSuccess;
    sim::Step stamp;
    if (event->is_timed) stamp = [time = event->time = std::make_shared<Clock::time_point>()] { *time = Clock::now(); };
    cudaError_t status = push(lock, stream, std::move(stamp));
    event->stream = &stream, event->place = stream.issued;
    return status;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    if (auto error = check_safety(*event)) return error;
    return has_happened(*event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    if (auto error = check_safety(*event)) return error;
    return event->stream ? wait(lock, *event->stream, event->place) : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t last) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    if (!first->time || !last->time) return sim::report(cudaErrorInvalidResourceHandle);
    if (!has_happened(*first) || !has_happened(*last)) return cudaErrorNotReady;
    return *milliseconds = std::chrono::duration<float, std::milli>(*last->time - *first->time).count(), cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    CUstream_st& stream = resolve(handle);
    if (CUgraph_st* capture = capture_of(*event)) return stream.capture = capture, cudaSuccess;  // it joins the capture
    if (event->capture || !event->stream) return cudaSuccess;
    if (stream.capture) return spoil(stream.capture, cudaErrorStreamCaptureIsolation);
    if (has_happened(*event) || event->stream == &stream) return sim::report(sticky_error);
    return push(lock, stream, [other = event->stream, place = event->place] {
        Lock lock(mutex);
        wait(lock, *other, place);
    });
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    SIM_CAN_FAIL;
    return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    SIM_CAN_FAIL;
    static unsigned long long count = 0;
    Lock lock(mutex);
    resolve(stream).capture = captures.emplace_back(new CUgraph_st{{}, ++count, mode, std::this_thread::get_id()});
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    CUgraph_st* capture = resolve(handle).capture;
    if (!capture) return sim::report(cudaErrorIllegalState);
    for (CUstream_st* stream : streams) {
        if (stream->capture == capture) stream->capture = nullptr;
    }
    std::erase(captures, capture);
    *graph = capture->is_broken ? nullptr : capture;
    return sim::report(*graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** edges,
#endif
                                     size_t* count) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    CUgraph_st* capture = resolve(stream).capture;
    *status = !capture             ? cudaStreamCaptureStatusNone
              : capture->is_broken ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
    if (id && capture) *id = capture->id;
    if (graph) *graph = capture;
    if (nodes) *nodes = nullptr;
#if CUDART_VERSION >= 13000
    if (edges) *edges = nullptr;
#endif
    if (count) *count = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    SIM_CAN_FAIL;
    return cudaStreamGetCaptureInfo(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    SIM_CAN_FAIL;
    return *count = graph->steps.size(), cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    SIM_CAN_FAIL;
    return delete graph, cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    SIM_CAN_FAIL;
    return delete graph, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
    SIM_CAN_FAIL;
    return *made = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)}, cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long flags) {
    SIM_CAN_FAIL;
    return cudaGraphInstantiateWithFlags(made, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    SIM_CAN_FAIL;
    return sim::enqueue(stream, [graph = graph->graph] {
        for (const sim::Step& step : graph->steps) {
            if (step) step();
        }
    });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* data, cudaHostFn_t destroy, unsigned count, unsigned) {
    SIM_CAN_FAIL;
    auto destroy_later = [destroy](void* data) { std::thread(destroy, data).detach(); };
    return *made = new CUuserObject_st{{data, destroy_later}, count}, cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
    SIM_CAN_FAIL;
    if (!(object->references -= count)) delete object;
    return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
    SIM_CAN_FAIL;
    Lock lock(mutex);
    graph->user_objects.push_back(object->data);
    return flags & cudaGraphUserObjectMove ? cudaUserObjectRelease(object, count) : cudaSuccess;
}

}  // extern "C"

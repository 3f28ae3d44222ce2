// Devices, errors and memory. Device memory is host memory.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "sim.h"

namespace {

constexpr size_t MEMORY = size_t(16) << 30;

struct Block {
    size_t size;
    cudaMemoryType type;
    int device;
};

thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> contexts[sim::MOST_DEVICES];
std::mutex blocks_lock;
auto& blocks = *new std::map<const char*, Block>;  // never destroyed: streams run on during exit

int device_count() { return std::min<int>(sim::setting("SIMGPU_DEVICES", 4), sim::MOST_DEVICES); }

cudaError_t remember(void* pointer, size_t size, cudaMemoryType type) {
    std::lock_guard guard(blocks_lock);
    blocks[static_cast<char*>(pointer)] = {size, type, device};
    return cudaSuccess;
}

cudaError_t forget(void* pointer) {
    std::lock_guard guard(blocks_lock);
    blocks.erase(static_cast<char*>(pointer));
    return cudaSuccess;
}

Block block_of(const void* pointer) {
    std::lock_guard guard(blocks_lock);
    auto at = static_cast<const char*>(pointer);
    auto found = blocks.upper_bound(at);
    bool is_inside = found != blocks.begin() && (--found, at < found->first + found->second.size);
    return is_inside ? found->second : Block{0, cudaMemoryTypeUnregistered, -1};
}

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
    if (auto error = sim::unsafe_during_capture()) return error;
    sim::open_context(device);
    if (size > MEMORY || posix_memalign(pointer, 512, size)) return sim::report(cudaErrorMemoryAllocation);
    std::memset(*pointer, 0, size);
    return remember(*pointer, size, type);
}

cudaError_t release(void* pointer) {
    sim::open_context(device);
    if (!pointer) return cudaSuccess;
    if (auto error = cudaDeviceSynchronize()) return error;
    forget(pointer);
    std::free(pointer);
    return cudaSuccess;
}

}  // namespace

int sim::current_device() { return device; }
bool sim::has_context(int index) { return contexts[index]; }
bool sim::has_any_context() { return std::ranges::any_of(contexts, std::identity()); }
cudaError_t sim::report(cudaError_t status) { return status ? last_error = status : status; }

void sim::open_context(int index) {
    if (!contexts[index] && !contexts[index].exchange(true) && setting("SIMGPU_LOG", 0)) {
        std::fprintf(stderr, "simgpu: pid %d, thread %d opens a context on device %d\n", getpid(), gettid(), index);
    }
}

extern "C" {

cudaError_t cudaGetLastError() {
    SIM_CALL;
    return sim::fault() ? sim::fault() : std::exchange(last_error, cudaSuccess);
}
cudaError_t cudaPeekAtLastError() {
    SIM_CALL;
    return sim::fault() ? sim::fault() : last_error;
}
cudaError_t cudaDriverGetVersion(int* version) {
    SIM_CAN_FAIL;
    return *version = CUDART_VERSION, cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
    SIM_CAN_FAIL;
    return *version = CUDART_VERSION, cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
    SIM_CAN_FAIL;
    return *count = device_count(), cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    SIM_CAN_FAIL;
    return *can = 0, cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
    SIM_CAN_FAIL;
    return *least = 0, *most = -5, cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    SIM_CAN_FAIL;
    return *free = *total = MEMORY, cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
    SIM_CALL;
    switch (error) {
        case cudaSuccess: return "no error";
        case cudaErrorInvalidValue: return "invalid argument";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorInitializationError: return "initialization error";
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        case cudaErrorInvalidResourceHandle: return "invalid resource handle";
        case cudaErrorNotReady: return "device not ready";
        case cudaErrorAssert: return "device-side assert triggered";
        case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
        case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
        case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
        case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
        case cudaErrorUnknown: return "unknown error";
        default: return "simgpu does not simulate this call";
    }
}

cudaError_t cudaGetDevice(int* index) {
    SIM_CAN_FAIL;
    return *index = device, sim::fault() == cudaErrorInitializationError ? sim::report(sim::fault()) : cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    SIM_CAN_FAIL;
    if (index < 0 || index >= device_count()) return sim::report(cudaErrorInvalidDevice);
    sim::open_context(device = index);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int index) {
    SIM_CAN_FAIL;
    std::snprintf(text, size, "0000:%02x:00.0", index + 1);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* about, int index) {
    SIM_CAN_FAIL;
    *about = {};
    std::strcpy(about->name, "Simulated GPU");
    about->uuid.bytes[0] = about->pciBusID = index + 1;
    about->major = 8;
    about->totalGlobalMem = MEMORY;
    about->multiProcessorCount = 108;
    about->warpSize = about->maxBlocksPerMultiProcessor = 32;
    about->maxThreadsPerBlock = about->maxThreadsDim[0] = about->maxThreadsDim[1] = 1024;
    about->maxThreadsDim[2] = 64;
    about->maxThreadsPerMultiProcessor = 2048;
    about->maxGridSize[0] = INT_MAX;
    about->maxGridSize[1] = about->maxGridSize[2] = 65535;
    about->regsPerBlock = about->regsPerMultiprocessor = 65536;
    about->sharedMemPerBlock = about->sharedMemPerBlockOptin = about->sharedMemPerMultiprocessor = 48 << 10;
    about->unifiedAddressing = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    SIM_CAN_FAIL;
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return *value = 8, cudaSuccess;
        case cudaDevAttrMultiProcessorCount: return *value = 108, cudaSuccess;
        case cudaDevAttrMaxGridDimX: return *value = INT_MAX, cudaSuccess;
        case cudaDevAttrMaxSharedMemoryPerBlock: return *value = 48 << 10, cudaSuccess;
        case cudaDevAttrClockRate: return *value = 1'500'000, cudaSuccess;
        default: return *value = 0, cudaSuccess;
    }
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
    SIM_CAN_FAIL;
    return allocate(pointer, size, cudaMemoryTypeDevice);
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    SIM_CAN_FAIL;
    return allocate(pointer, size, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void* pointer) {
    SIM_CAN_FAIL;
    return release(pointer);
}
cudaError_t cudaFreeHost(void* pointer) {
    SIM_CAN_FAIL;
    return release(pointer);
}
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
    SIM_CAN_FAIL;
    return remember(pointer, size, cudaMemoryTypeHost);
}
cudaError_t cudaHostUnregister(void* pointer) {
    SIM_CAN_FAIL;
    return forget(pointer);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* about, const void* pointer) {
    SIM_CAN_FAIL;
    Block block = block_of(pointer);
    *about = {block.type, block.device, const_cast<void*>(pointer), const_cast<void*>(pointer)};
    return cudaSuccess;
}

// As on a GPU, a copy from pageable memory is staged at once, and one into it blocks the host.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    SIM_CAN_FAIL;
    sim::Step copy = [=] { std::memmove(to, from, size); };
    if (block_of(from).type == cudaMemoryTypeUnregistered) {
        copy = [to, staged = std::string(static_cast<const char*>(from), size)] {
            staged.copy(static_cast<char*>(to), staged.size());
        };
    }
    if (auto error = sim::enqueue(stream, std::move(copy))) return error;
    return block_of(to).type == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    SIM_CAN_FAIL;
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    SIM_CAN_FAIL;
    if (auto error = cudaMemcpyAsync(to, from, size, kind, nullptr)) return error;
    return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    SIM_CAN_FAIL;
    return sim::enqueue(stream, [=] { std::memset(to, value, size); });
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
    SIM_CAN_FAIL;
    return cudaMemsetAsync(to, value, size, nullptr);
}

}  // extern "C"

// Kernel launches. A kernel takes its place in the stream and does nothing, but for four that are known by name.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "sim.h"

namespace {

struct Launch {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

thread_local std::vector<Launch> launches;
std::mutex names_lock;
auto& names = *new std::unordered_map<const void*, const char*>;

// The argument of an int64 reduction: ReduceOp in ATen/native/cuda/Reduce.cuh, as far as it is read.
struct Reduction {
    int64_t ops, identity;
    int element_size, inputs, outputs, tuning[13];
    int input_dimensions;
    uint32_t input_sizes[25][3], input_strides[25], output_calculator[126];
    const char* source;
    int64_t* destination;
};

template <class T>
T argument(void** arguments, int place) {
    return *static_cast<T*>(arguments[place]);
}

// The bytes of the type whose mangled name begins here, or 0.
size_t width(std::string_view type) {
    static constexpr std::pair<std::string_view, size_t> known[] = {
        {"b", 1}, {"a", 1}, {"h", 1}, {"s", 2}, {"N3c104Half", 2}, {"N3c108BFloat16", 2},
        {"i", 4}, {"f", 4}, {"l", 8}, {"d", 8}};
    for (auto [name, size] : known) {
        if (type.starts_with(name)) return size;
    }
    return 0;
}

size_t width_after(std::string_view name, std::string_view marker) {
    size_t at = name.find(marker);
    return at == name.npos ? 0 : width(name.substr(at + marker.size()));
}

sim::Step behaviour(std::string_view name, void** arguments) {
    if (name.find("spin_kernel") != name.npos) {  // torch.cuda._sleep(cycles), at 1.5 GHz
        return [cycles = argument<int64_t>(arguments, 0)] {
            std::this_thread::sleep_for(std::chrono::nanoseconds(cycles * 2 / 3));
        };
    }
    if (size_t size = width_after(name, "_assert_async_cuda_kernelI")) {  // torch._assert_async(tensor)
        return [size, value = argument<const char*>(arguments, 0)] {
            if (std::all_of(value, value + size, std::logical_not())) sim::raise_fault(cudaErrorAssert);
        };
    }
    if (name.find("8ReduceOpIlNS0_14func_wrapper_tIlNS0_13MaxNanFunctor") != name.npos) {  // max() of an int64 vector
        auto reduction = argument<Reduction>(arguments, 0);
        if (reduction.outputs != 1 || reduction.input_dimensions != 1) return {};
        return [reduction] {
            int64_t most = reduction.identity;
            for (size_t place = 0; place < size_t(reduction.inputs); place++) {
                const char* value = reduction.source + place * reduction.input_strides[0];
                most = std::max(most, *reinterpret_cast<const int64_t*>(value));
            }
            *reduction.destination = most;
        };
    }
    size_t size = width_after(name, "11FillFunctorI");
    if (size &&
        name.find("vectorized_elementwise_kernel") != name.npos) {  // fill_ of a dense tensor, and so ones and full
        std::string value(static_cast<char*>(arguments[1]), size);
        return [value, count = argument<int>(arguments, 0), to = argument<char*>(arguments, 2)] {
            for (int place = 0; place < count; place++) value.copy(to + place * value.size(), value.size());
        };
    }
    return {};
}

}  // namespace

extern "C" {

// What nvcc's generated host code calls

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, cudaSuccess; }

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
    std::lock_guard guard(names_lock);
    names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    return launches.push_back({grid, block, shared, stream}), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    Launch launch = launches.back();
    launches.pop_back();
    *grid = launch.grid, *block = launch.block, *shared = launch.shared, *stream = launch.stream;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

// The runtime's own

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    SIM_CAN_FAIL;
    std::unique_lock lock(names_lock);
    const char* name = names[function];
    lock.unlock();
    return sim::enqueue(stream, behaviour(name ? name : "", arguments));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* function, void** arguments) {
    SIM_CAN_FAIL;
    return cudaLaunchKernel(function, launch->gridDim, launch->blockDim, arguments, 0, launch->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
    SIM_CAN_FAIL;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* about, const void*) {
    SIM_CAN_FAIL;
    *about = {};
    about->maxThreadsPerBlock = 1024, about->numRegs = 32, about->ptxVersion = about->binaryVersion = 80;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    SIM_CAN_FAIL;
    return *blocks = 2, cudaSuccess;
}

}  // extern "C"

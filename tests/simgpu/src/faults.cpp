// The faults that a job can inject, and the log of calls in a forked child.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <string_view>

#include "sim.h"

namespace {

// A list with the newest first. It only grows and has no lock, so a forked child can read it.
struct Failure {
    std::string function;
    cudaError_t error;
    bool spares_torch;
    const Failure* older;
};

std::atomic<const Failure*> failures;
bool logs_calls;

void enter_child() {
    if (sim::has_any_context() && sim::setting("SIMGPU_LOG", 0)) sim::checks_calls = logs_calls = true;
}

[[maybe_unused]] int at_fork = pthread_atfork(nullptr, nullptr, enter_child);

// The name of the file that holds an address, without its folder.
std::string_view library_of(const void* address) {
    Dl_info found;
    std::string_view path = dladdr(address, &found) ? found.dli_fname : "?";
    return path.substr(path.rfind('/') + 1);
}

bool is_simulator(std::string_view library) { return library == library_of(&failures); }

}  // namespace

std::atomic<bool> sim::checks_calls, sim::links_are_cut, sim::nccl_is_out_of_memory;

cudaError_t sim::check_call(const char* function, const void* caller) {
    const Failure* failure = failures;
    while (failure && failure->function != function) failure = failure->older;
    if (!failure && !logs_calls) return cudaSuccess;
    std::string_view library = library_of(caller);
    if (is_simulator(library)) return cudaSuccess;
    if (logs_calls) {
        std::fprintf(stderr, "simgpu: pid %d, a forked child, calls %s from %s\n", getpid(), function, library.data());
    }
    bool is_torch = library.starts_with("libtorch") || library.starts_with("libc10");
    return failure && !(failure->spares_torch && is_torch) ? failure->error : cudaSuccess;
}

extern "C" {

void simgpu_cut_links() { sim::links_are_cut = true; }
void simgpu_nccl_out_of_memory() { sim::nccl_is_out_of_memory = true; }

int simgpu_fail(const char* function, int error, int spares_torch) {
    std::string_view name = function;
    bool reads_errors = name.ends_with("LastError") || name.starts_with("cudaGetError");
    if (!name.starts_with("cuda") || reads_errors || !is_simulator(library_of(dlsym(RTLD_DEFAULT, function))))
        return -1;
    auto failure = new Failure{function, cudaError_t(error), spares_torch != 0, failures};
    while (!failures.compare_exchange_weak(failure->older, failure)) continue;
    sim::checks_calls = true;
    return 0;
}

}  // extern "C"

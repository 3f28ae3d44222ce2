// Notes the C++ exception that is about to abort the process. NCCL's watchdog ends a rank so, and only its message
// tells a timeout from a fault of the rank's own device. journal/dumps.py reads the line.
#pragma once

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <exception>

namespace rankwatch::terminate {

inline std::terminate_handler previous;
inline const char* path;
inline pid_t owner;

inline void note(const char* message) {
    static char start[] = "\nUncaught C++ exception: ", end[] = "\n";
    iovec parts[] = {{start, sizeof start - 1}, {const_cast<char*>(message), strcspn(message, "\n")}, {end, 1}};
    if (int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC); file >= 0) (void)!writev(file, parts, 3), close(file);
}

[[noreturn]] inline void handle() {
    try {
        if (std::exception_ptr error = std::current_exception(); error && owner == getpid()) std::rethrow_exception(error);
    } catch (const std::exception& error) {
        note(error.what());
    } catch (...) {
    }
    if (previous) previous();
    std::abort();
}

inline void install(const char* file) {
    bool is_first = !path;
    path = strdup(file), owner = getpid();
    if (is_first) previous = std::set_terminate(handle);
}

}  // namespace rankwatch::terminate

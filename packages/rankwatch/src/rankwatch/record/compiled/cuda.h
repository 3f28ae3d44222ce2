// The functions of the CUDA runtime that record/cuda.py has found, in its order. No header of CUDA's is needed.
#pragma once

#include <cstdint>

#include "constants.h"

namespace rankwatch {

using Event = void*;

struct CudaError {
    const char* function;
    int code;

    bool is_sticky() const {
        for (int sticky : STICKY) {
            if (code == sticky) return true;
        }
        return false;
    }
};

inline int device_of(uint64_t stream) { return int(stream >> DEVICE_SHIFT) - 1; }
inline void* handle_of(uint64_t stream) { return reinterpret_cast<void*>(stream & ((uint64_t(1) << DEVICE_SHIFT) - 1)); }

struct Runtime {
    int (*EventCreateWithFlags)(Event*, unsigned);
    int (*EventRecord)(Event, void*);
    int (*EventQuery)(Event);
    int (*EventElapsedTime)(float*, Event, Event);
    int (*GetDevice)(int*);
    int (*SetDevice)(int);
    int (*GetLastError)();
    int (*StreamIsCapturing)(void*, int*);
    int (*ThreadExchangeStreamCaptureMode)(int*);

    // False for "not ready". Any other error is thrown.
    bool check(const char* function, int code) const {
        if (!code) return true;
        GetLastError();  // or the job's next launch on this thread would raise it
        if (code != NOT_READY) throw CudaError{function, code};
        return false;
    }

    bool has_passed(Event event) const { return check("EventQuery", EventQuery(event)); }

    // Negative until both have passed.
    double seconds(Event earlier, Event later) const {
        float milliseconds;
        return check("EventElapsedTime", EventElapsedTime(&milliseconds, earlier, later)) ? milliseconds / 1000.0 : -1;
    }

    int current_device() const {
        int device = -1;
        return check("GetDevice", GetDevice(&device)), device;
    }
};

// For queries that must not break a capture of a graph.
class RelaxedCapture {
public:
    explicit RelaxedCapture(const Runtime& runtime) : runtime_(runtime) {
        runtime.check("ThreadExchangeStreamCaptureMode", runtime.ThreadExchangeStreamCaptureMode(&mode_));
    }
    ~RelaxedCapture() { runtime_.ThreadExchangeStreamCaptureMode(&mode_); }

private:
    const Runtime& runtime_;
    int mode_ = RELAXED_CAPTURE;
};

}  // namespace rankwatch

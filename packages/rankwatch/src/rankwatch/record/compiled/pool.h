// An allocator that reuses its blocks. malloc is slow at those which one thread takes and another frees.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <utility>

namespace rankwatch {

// For one object at a time. It takes no lock, which a forked child could find held.
template <class T>
class Pooled {
public:
    using value_type = T;

    Pooled() = default;
    template <class Other>
    Pooled(const Pooled<Other>&) {}

    T* allocate(size_t) {
        static thread_local Taken taken;
        if (!taken.first) taken.first = freed_.exchange(nullptr, std::memory_order_acquire);
        if (!taken.first) return static_cast<T*>(::operator new(sizeof(T)));
        Block* block = std::exchange(taken.first, taken.first->next);
        for (size_t line = 0; taken.first && line < sizeof(T); line += 64) __builtin_prefetch(reinterpret_cast<char*>(taken.first) + line, 1);
        return reinterpret_cast<T*>(block);
    }

    void deallocate(T* object, size_t) {
        auto* block = new (object) Block{freed_.load(std::memory_order_relaxed)};
        while (!freed_.compare_exchange_weak(block->next, block, std::memory_order_release, std::memory_order_relaxed)) {}
    }

    bool operator==(const Pooled&) const { return true; }
    bool operator!=(const Pooled&) const { return false; }

private:
    struct Block {
        Block* next;
    };

    // A thread takes all freed blocks at once, and gives up those that it has not used when it ends.
    struct Taken {
        Block* first = nullptr;
        ~Taken() {
            while (first) ::operator delete(std::exchange(first, first->next));
        }
    };

    static inline std::atomic<Block*> freed_{nullptr};
};

}  // namespace rankwatch

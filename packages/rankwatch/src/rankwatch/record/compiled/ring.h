// The twin of journal/writer.py.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "constants.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a journal is little-endian");

namespace rankwatch {

// zlib's CRC-32, eight bytes at a time. Python does not export its own, and zlib's headers may be missing.
inline uint32_t crc32(const void* data, size_t size, uint32_t crc = 0) {
    static constexpr auto tables = [] {
        std::array<std::array<uint32_t, 256>, 8> made{};
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t value = byte;
            for (int bit = 1; bit <= 64; bit++) {
                value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
                if (bit % 8 == 0) made[bit / 8 - 1][byte] = value;
            }
        }
        return made;
    }();
    auto* bytes = static_cast<const uint8_t*>(data);
    crc = ~crc;
    for (; size >= 8; size -= 8, bytes += 8) {
        uint64_t word;
        std::memcpy(&word, bytes, 8);
        word ^= crc;
        crc = 0;
#pragma GCC unroll 8
        for (int place = 0; place < 8; place++) crc ^= tables[7 - place][word >> 8 * place & 0xFF];
    }
    for (; size; size--) crc = crc >> 8 ^ tables[0][(crc ^ *bytes++) & 0xFF];
    return ~crc;
}

enum State : uint8_t { ISSUED, STARTED, FINISHED, FAILED, ABORTED, UNOBSERVED };

#pragma pack(push, 1)
struct Progress {
    uint64_t revision, issued, notes;
    uint32_t channels, flags, crc;
};

struct DevicePulse {
    double polled_at;
    uint32_t error, crc;
};

struct Head {
    char channel[CHANNEL_SIZE];
    uint64_t seq;
    uint32_t digest, crc;
};

struct Slot {
    uint64_t index, seq;
    uint32_t digest, group, site;
    char arguments[ARGUMENTS_SIZE];
    uint64_t splits_at;
    uint32_t splits_size, splits_crc;
    double issued_at;
    State state;  // from here on it changes
    uint8_t flags;
    uint32_t thread;
    double awaited_at, changed_at;
    uint64_t stream;
    float delay;
    uint16_t launch, after[MOST_AFTER];
    uint32_t wait_site, crc;
};
#pragma pack(pop)
static_assert(sizeof(DevicePulse) == DEVICE_SIZE);
static_assert(sizeof(Progress) == PROGRESS_SIZE && sizeof(Head) == HEAD_SIZE && sizeof(Slot) == SLOT_SIZE);

struct Counter {
    Head head;
    size_t place;
    uint64_t seq;
    uint32_t digest;
};

// A task's slot, and where it lies.
struct Entry {
    Slot slot;
    uint32_t settled_crc;  // of the part of the slot that does not change
    uint32_t previous_digest;
    Counter* counter;
    size_t place;

    bool is_open() const { return slot.state == ISSUED || slot.state == STARTED; }
    void settle() { settled_crc = crc32(&slot, offsetof(Slot, state)); }
    void seal() { slot.crc = crc32(&slot.state, offsetof(Slot, crc) - offsetof(Slot, state), settled_crc); }
};

class Ring {
public:
    Progress progress{1, 0, 0, 0, 0, 0};

    explicit Ring(void* map) : map_(static_cast<char*>(map)) {}

    // Goes on from another writer, which has left no task open.
    void resume(size_t next_slot, size_t next_split) {
        next_slot_ = next_slot % SLOTS, next_split_ = next_split;
        std::memcpy(&progress, map_ + PROGRESS_AT, sizeof progress);
        for (size_t place = 0; place < progress.channels; place++) {
            Head head;
            std::memcpy(&head, map_ + HEADS_AT + place * sizeof head, sizeof head);
            counters_[std::string(head.channel, CHANNEL_SIZE)] = {head, place, head.seq, head.digest};
        }
    }

    void add(Entry& task, std::string_view channel, bool is_tagged, std::string_view signature, std::string_view extras) {
        Slot& slot = task.slot;
        slot.index = ++progress.issued;
        if (Counter* counter = task.counter = channel.empty() ? nullptr : counter_of(channel, is_tagged)) {
            task.previous_digest = counter->digest;
            slot.seq = ++counter->seq;
            slot.digest = counter->digest = crc32(signature.data(), signature.size(), counter->digest);
        }
        if (!extras.empty() && extras.size() <= SPLITS_SIZE) {
            slot.splits_at = next_split_ + extras.size() <= SPLITS_SIZE ? next_split_ : 0;
            slot.splits_size = extras.size();
            slot.splits_crc = crc32(extras.data(), extras.size());
            std::memcpy(map_ + SPLITS_AT + slot.splits_at, extras.data(), extras.size());
            next_split_ = slot.splits_at + extras.size();
        }
        task.place = free_slot();
        owners_[task.place].index = slot.index;
        task.settle();
    }

    void write(Entry& task) {
        if (Owner& owner = owners_[task.place]; owner.index == task.slot.index) {
            owner.is_open = task.is_open();
            task.seal();
            std::memcpy(map_ + SLOTS_AT + task.place * sizeof(Slot), &task.slot, sizeof(Slot));
        }
    }

    void accept(const Entry& task) {
        if (task.slot.seq && task.slot.seq > task.counter->head.seq) write_head(*task.counter, task.slot.seq, task.slot.digest);
    }

    bool retract(Entry& task) {
        uint64_t seq = task.slot.seq;
        task.slot.seq = 0;
        task.settle();
        if (seq && task.counter->seq != seq) return false;
        if (seq) task.counter->seq = seq - 1, task.counter->digest = task.previous_digest;
        return true;
    }

    void pulse(double polled_at, uint32_t error) {
        DevicePulse pulse{polled_at, error, 0};
        pulse.crc = crc32(&pulse, offsetof(DevicePulse, crc));
        std::memcpy(map_ + DEVICE_AT, &pulse, sizeof pulse);
    }

    void publish() {
        progress.revision++;
        progress.crc = crc32(&progress, offsetof(Progress, crc));
        __atomic_thread_fence(__ATOMIC_RELEASE);  // a reader takes what the header announces to be there
        std::memcpy(map_ + PROGRESS_AT, &progress, sizeof progress);
    }

private:
    struct Owner {
        uint64_t index : 63, is_open : 1;
    };

    Counter* counter_of(std::string_view channel, bool is_tagged) {
        if (auto found = counters_.find(channel); found != counters_.end()) return &found->second;
        if (counters_.size() >= (is_tagged ? TAGGED_CHANNELS : CHANNELS)) {
            progress.flags |= OVERFLOWED;
            return nullptr;
        }
        Counter& counter = counters_[std::string(channel)];
        counter.place = progress.channels++;
        channel.copy(counter.head.channel, CHANNEL_SIZE);
        write_head(counter, 0, 0);
        return &counter;
    }

    void write_head(Counter& counter, uint64_t seq, uint32_t digest) {
        Head& head = counter.head;
        head.seq = seq, head.digest = digest;
        head.crc = crc32(&head, offsetof(Head, crc));
        std::memcpy(map_ + HEADS_AT + counter.place * sizeof head, &head, sizeof head);
    }

    size_t free_slot() {
        size_t place = next_slot_, tried = 0;
        for (; tried < SLOTS && owners_[place].is_open; tried++) place = (place + 1) % SLOTS;
        if (tried == SLOTS) place = drop_newest();
        next_slot_ = (place + 1) % SLOTS;
        return place;
    }

    size_t drop_newest() {
        std::vector<size_t> places(SLOTS);
        for (size_t place = 0; place < SLOTS; place++) places[place] = place;
        std::sort(places.begin(), places.end(), [&](size_t a, size_t b) { return owners_[a].index > owners_[b].index; });
        places.resize(SLOTS / 4);
        for (size_t place : places) {
            owners_[place] = {};
            std::memset(map_ + SLOTS_AT + place * sizeof(Slot), 0, sizeof(Slot));
        }
        return places.back();
    }

    char* map_;
    std::map<std::string, Counter, std::less<>> counters_;
    std::array<Owner, SLOTS> owners_{};
    size_t next_slot_ = 0, next_split_ = 0;
};

}  // namespace rankwatch

#include "links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace sim {
namespace {

constexpr int LOOK_MS = 20;  // between two looks at the abort flag

struct Hello {
    int rank, lane;
};

struct Address : sockaddr_un {
    Address(const std::string& name, int rank) : sockaddr_un{AF_UNIX, {}} {
        ("simgpu/" + name + "/" + std::to_string(rank)).copy(sun_path + 1, sizeof sun_path - 1);
    }
    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(this); }
};

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Outcome Links::connect(const std::string& name, int rank, int size, const std::atomic<bool>& is_aborted) {
    int listener = new_socket();
    Outcome outcome = Outcome::DONE;
    if (bind(listener, Address(name, rank).get(), sizeof(Address)) || listen(listener, LANES * size))
        outcome = Outcome::MISMATCH;
    auto goes_on = [&] { return (outcome = is_aborted ? Outcome::ABORTED : outcome) == Outcome::DONE; };
    for (int lane = 0; lane < LANES; lane++) {
        to[lane] = from[lane] = std::vector(size, -1);
        for (int peer = 0; peer < size; peer++) {
            int link = to[lane][peer] = new_socket();
            while (goes_on() && ::connect(link, Address(name, peer).get(), sizeof(Address))) usleep(2000);
            Hello hello{rank, lane};
            send(link, &hello, sizeof hello, MSG_NOSIGNAL);
        }
    }
    for (int left = LANES * size; left && goes_on();) {
        pollfd waiting{listener, POLLIN, 0};
        int link = poll(&waiting, 1, LOOK_MS) > 0 ? accept4(listener, nullptr, nullptr, SOCK_CLOEXEC) : -1;
        if (link < 0) continue;
        Hello hello;
        Exchange exchange;
        exchange.read(link, &hello, sizeof hello);
        outcome = exchange.run(is_aborted);
        if (outcome == Outcome::DONE && hello.rank >= size) outcome = Outcome::MISMATCH;
        if (outcome == Outcome::DONE) from[hello.lane][hello.rank] = link, left--;
    }
    ::close(listener);
    return outcome;
}

void Links::close() {
    for (int lane = 0; lane < LANES; lane++) {
        for (int& link : to[lane]) ::close(link), link = -1;
        for (int& link : from[lane]) ::close(link), link = -1;
    }
}

void Exchange::add(int socket, bool writes, const void* data, size_t size, bool is_expected) {
    if (size) queues_[{socket, writes}].push_back({static_cast<char*>(const_cast<void*>(data)), size, is_expected});
}

Outcome Exchange::run(const std::atomic<bool>& is_aborted) {
    while (!is_aborted) {
        std::vector<pollfd> stuck;
        Outcome trouble = Outcome::DONE;
        for (auto& [key, queue] : queues_) {
            auto [socket, writes] = key;
            while (!queue.empty()) {
                Piece& piece = queue.front();
                char seen[64];
                ssize_t moved = writes ? send(socket, piece.data, piece.left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                : piece.is_expected
                                    ? recv(socket, seen, std::min(piece.left, sizeof seen), MSG_DONTWAIT)
                                    : recv(socket, piece.data, piece.left, MSG_DONTWAIT);
                if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
                    stuck.push_back({socket, short(writes ? POLLOUT : POLLIN), 0});
                    break;
                }
                if (moved <= 0 || (piece.is_expected && std::memcmp(seen, piece.data, moved))) {
                    trouble = moved <= 0 ? Outcome::PEER_IS_GONE : Outcome::MISMATCH;
                    break;
                }
                piece.data += moved;
                if (!(piece.left -= moved)) queue.pop_front();
            }
        }
        if (trouble != Outcome::DONE || stuck.empty()) return trouble;
        poll(stuck.data(), stuck.size(), LOOK_MS);
    }
    return Outcome::ABORTED;
}

}  // namespace sim

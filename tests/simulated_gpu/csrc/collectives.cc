// What Paddle's ProcessGroupCustom needs of a library like NCCL, over Unix sockets.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "simulated.h"

namespace {

constexpr size_t kIdSize = 16;

struct Transfer {
  char* data;
  size_t size;
};

// By socket and direction. A group of calls is carried out together, as NCCL does.
std::map<std::pair<int, short>, std::deque<Transfer>> queued;
int group_depth = 0;

C_Status flush() {
  while (!queued.empty()) {
    std::vector<pollfd> polled;
    for (const auto& [key, transfers] : queued) polled.push_back({key.first, key.second, 0});
    poll(polled.data(), polled.size(), -1);
    for (const pollfd& ready : polled) {
      if (!ready.revents) continue;
      std::deque<Transfer>& transfers = queued[{ready.fd, ready.events}];
      auto& [data, size] = transfers.front();
      const ssize_t moved = ready.events == POLLIN ? recv(ready.fd, data, size, MSG_DONTWAIT)
                                                   : send(ready.fd, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (moved < 0 && errno == EAGAIN) continue;
      if (moved <= 0) return queued.clear(), C_FAILED;
      data += moved;
      if (!(size -= moved)) transfers.pop_front();
      if (transfers.empty()) queued.erase({ready.fd, ready.events});
    }
  }
  return C_SUCCESS;
}

size_t size_of(C_DataType type, size_t count) {
  size_t size = 1;
  simulated::with_type(type, [&](auto value) { size = sizeof value; });
  return size * count;
}

}  // namespace

extern "C" C_Status simulated_group_start() { return ++group_depth, C_SUCCESS; }
extern "C" C_Status simulated_group_end() { return --group_depth ? C_SUCCESS : flush(); }

struct C_CCLComm_st {
  C_CCLComm_st(std::string id, size_t rank, size_t ranks) : id(std::move(id)), rank(rank), ranks(ranks) {
    const sockaddr_un own = address(rank);
    bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own);
    listen(listener, ranks);
  }

  void queue(size_t peer, short direction, const void* data, size_t size) {
    if (size) queued[{socket_to(peer), direction}].push_back({static_cast<char*>(const_cast<void*>(data)), size});
  }

  // Sends each rank `size` bytes, which lie `stride` apart, and returns those that the ranks sent.
  // It fails if their sizes differ, where NCCL would hang or mix up data.
  bool trade(const void* data, size_t size, size_t stride, std::vector<char>& received) {
    std::vector<size_t> sizes(ranks, size);
    for (size_t peer = 0; peer < ranks; ++peer) {
      if (peer != rank) queue(peer, POLLOUT, &size, sizeof size), queue(peer, POLLIN, &sizes[peer], sizeof size);
    }
    if (flush() != C_SUCCESS || sizes != std::vector<size_t>(ranks, size)) return false;
    received.resize(ranks * size);
    for (size_t peer = 0; peer < ranks; ++peer) {
      const char* part = static_cast<const char*>(data) + peer * stride;
      if (peer == rank) std::memcpy(received.data() + peer * size, part, size);
      else queue(peer, POLLOUT, part, size), queue(peer, POLLIN, received.data() + peer * size, size);
    }
    return flush() == C_SUCCESS;
  }

  // Each addition is rounded to the type, as in a ring.
  C_Status sum(const void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, bool scatters) {
    std::vector<char> terms;
    const size_t size = size_of(type, count);
    if (op != SUM || !trade(in, size, scatters ? size : 0, terms)) return C_FAILED;
    return simulated::with_type(type, [&](auto zero) {
      using T = decltype(zero);
      T* values = reinterpret_cast<T*>(terms.data());
      for (size_t i = count; i < ranks * count; ++i) {
        values[i % count] = simulated::rounded<T>(simulated::exact(values[i % count]) + simulated::exact(values[i]));
      }
      std::memcpy(out, values, size);
    });
  }

  // A pair connects on its first transfer. The higher rank calls.
  int socket_to(size_t peer) {
    if (peer < rank && !sockets.count(peer)) {
      const int link = sockets[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
      const sockaddr_un other = address(peer);
      while (connect(link, reinterpret_cast<const sockaddr*>(&other), sizeof other)) usleep(1000);
      send(link, &rank, sizeof rank, 0);
    }
    while (!sockets.count(peer)) {
      size_t caller = 0;
      const int link = accept(listener, nullptr, nullptr);
      if (recv(link, &caller, sizeof caller, MSG_WAITALL) > 0) sockets[caller] = link;
    }
    return sockets[peer];
  }

  sockaddr_un address(size_t of_rank) const {
    sockaddr_un where{AF_UNIX, {}};  // a leading zero means that it is no file
    std::snprintf(where.sun_path + 1, sizeof where.sun_path - 1, "fleetx-simulated-%s-%zu", id.c_str(), of_rank);
    return where;
  }

  const std::string id;
  const size_t rank, ranks;
  const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  std::map<size_t, int> sockets;
};

void simulated::add_collectives(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* size) { return *size = kIdSize, C_SUCCESS; };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    for (size_t i = 0; i < kIdSize; ++i) static_cast<char*>(id->data)[i] = 'a' + random() % 26;
    return C_SUCCESS;
  };
  device.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    return *comm = new C_CCLComm_st({static_cast<char*>(id->data), kIdSize}, rank, ranks), C_SUCCESS;
  };
  device.xccl_all_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                              C_Stream) { return comm->sum(in, out, count, type, op, false); };
  device.xccl_reduce_scatter = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                                  C_CCLComm comm, C_Stream) { return comm->sum(in, out, count, type, op, true); };
  device.xccl_reduce = nullptr;
  device.xccl_all_gather = [](void* in, void* out, size_t count, C_DataType type, C_CCLComm comm, C_Stream) {
    std::vector<char> parts;
    if (!comm->trade(in, size_of(type, count), 0, parts)) return C_FAILED;
    return std::memcpy(out, parts.data(), parts.size()), C_SUCCESS;
  };
  device.xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm, C_Stream) {
    std::vector<char> parts;
    const size_t size = size_of(type, count);
    if (!comm->trade(data, size, 0, parts)) return C_FAILED;
    return std::memcpy(data, parts.data() + root * size, size), C_SUCCESS;
  };
  device.xccl_send = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream) {
    return comm->queue(peer, POLLOUT, data, size_of(type, count)), group_depth ? C_SUCCESS : flush();
  };
  device.xccl_recv = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm, C_Stream) {
    return comm->queue(peer, POLLIN, data, size_of(type, count)), group_depth ? C_SUCCESS : flush();
  };
  device.xccl_all_to_all = [](const void** in, const size_t* in_counts, const C_DataType* in_types, void** out,
                              const size_t* out_counts, const C_DataType* out_types, size_t rank, size_t ranks,
                              C_CCLComm comm, C_Stream) {
    for (size_t peer = 0; peer < ranks; ++peer) {
      const size_t sent = size_of(in_types[peer], in_counts[peer]);
      if (peer == rank) {
        std::memcpy(out[peer], in[peer], sent);
        continue;
      }
      comm->queue(peer, POLLOUT, in[peer], sent);
      comm->queue(peer, POLLIN, out[peer], size_of(out_types[peer], out_counts[peer]));
    }
    return flush();
  };
  device.xccl_group_start = simulated_group_start;
  device.xccl_group_end = simulated_group_end;
}

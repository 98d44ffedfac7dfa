// Device memory and page-locked memory, and the check of each access to them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace simulator {

using Address = uint64_t;
constexpr int ANY_DEVICE = -1;
constexpr size_t DEVICE_BYTES = 80'000'000'000;

// What one call of cudaMalloc or cudaHostAlloc gave. The host cannot read a device address, as on a card: the
// simulator reaches the same pages through `bytes`. Device addresses are never given out twice.
struct Segment {
    enum Kind { DEVICE, IMPORTED, PINNED, REGISTERED };
    Kind kind;
    Address start;
    size_t size;
    char* bytes;
    int device;
    bool is_split = false;       // Torch's allocator owns it, and only the tensors in it may be touched.
    bool in_graph_pool = false;  // Graphs and Inductor keep using its tensors after they are freed.

    bool is_on_host() const { return kind == PINNED || kind == REGISTERED; }
};

// Another process finds a segment through the file that backs this one's device memory.
struct Export {
    int process, file, device;
    size_t offset, size;
};

namespace memory {

Address allocate(size_t size, int device);
Address allocate_pinned(size_t size, int device);
void pin(Address start, size_t size, int device);
Export export_segment(Address start);
Address import_segment(const Export& exported);
void release(Address start);
size_t bytes_in_use(int device);

// The segment that holds the address, or null for pageable memory.
Segment* find(Address address);

// Torch's allocator reports its tensors. Their serial numbers grow with time.
void add_tensor(Address start, size_t size, uint64_t serial);
void remove_tensor(Address start);

}  // namespace memory

// The bytes from the lowest to the highest that were touched.
struct Span {
    Address start = UINT64_MAX, stop = 0;

    bool overlaps(const Span& other) const { return start < other.stop && other.start < stop; }
};

// All the memory that one kernel or copy touches. It throws a Fault for memory that it may not.
class Footprint {
  public:
    struct Allocation {
        Address start, stop;
        char* bytes;
        Span read, written;
    };

    // For the replay of a graph, `captured_at` is the serial number of the newest tensor that the capture could know.
    Footprint(int device, uint64_t captured_at) : device(device), captured_at(captured_at) {}

    char* touch(Address address, size_t size, bool writes) {
        if (!latest || address < latest->start || address + size > latest->stop) latest = &look_up(address, size);
        Span& span = writes ? latest->written : latest->read;
        span = {std::min(span.start, address), std::max(span.stop, address + size)};
        return latest->bytes + (address - latest->start);
    }

    std::vector<Allocation> allocations;

  private:
    Allocation& look_up(Address address, size_t size);

    const int device;
    const uint64_t captured_at;
    Allocation* latest = nullptr;
};

}  // namespace simulator

#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <sstream>

#include "errors.h"

namespace simulator {
namespace {

constexpr size_t ARENA_BYTES = size_t{1} << 44, GRANULE = 2 << 20;
// Fresh memory begins with garbage, as on a card. The rest of a large segment takes no memory until it is touched.
constexpr size_t POISONED_BYTES = 2 << 20;

struct Tensor {
    size_t size;
    uint64_t serial;
};

// They are never destroyed, since torch frees memory while the process exits.
auto& segments = *new std::map<Address, Segment>;
auto& tensors = *new std::map<Address, Tensor>;

char* map(size_t size, int protection, int flags, int file = -1, size_t offset = 0) {
    void* start = mmap(nullptr, size, protection, flags, file, offset);
    if (start == MAP_FAILED) throw Error(OUT_OF_MEMORY, "out of memory");
    madvise(start, size, MADV_DONTFORK);  // A forked child has no access to its parent's GPU.
    return static_cast<char*>(start);
}

// The addresses of device memory, and the sparse file that holds its contents at the same offsets.
struct Arena {
    const int file = memfd_create("simulated GPU", MFD_CLOEXEC);
    const Address start = Address(map(ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE));
    size_t used = 0;

    // A gap follows each segment, so that an overrun does not land in the next.
    size_t take(size_t size) {
        const size_t offset = used, end = used + (size / GRANULE + 2) * GRANULE;
        if (end > ARENA_BYTES || ftruncate(file, end)) throw Error(OUT_OF_MEMORY, "out of memory");
        used = end;
        return offset;
    }
};

Arena& arena() {
    static Arena only;
    return only;
}

Address add(const Segment& segment) { return segments.insert_or_assign(segment.start, segment).first->first; }

// The entry with the greatest address that is not above this one.
template <class Map>
typename Map::value_type* at_or_below(Map& map, Address address) {
    const auto above = map.upper_bound(address);
    return above == map.begin() ? nullptr : &*std::prev(above);
}

[[noreturn]] void refuse(const char* what, Address address, size_t size) {
    std::ostringstream message;
    message << "access to " << what << " (" << size << " bytes at 0x" << std::hex << address << ")";
    throw Fault(message.str());
}

}  // namespace

Address memory::allocate(size_t size, int device) {
    const size_t offset = arena().take(size);
    char* bytes = map(size, PROT_READ | PROT_WRITE, MAP_SHARED, arena().file, offset);
    std::memset(bytes, 0xCD, std::min(size, POISONED_BYTES));
    return add({Segment::DEVICE, arena().start + offset, size, bytes, device});
}

Address memory::allocate_pinned(size_t size, int device) {
    char* bytes = map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
    return add({Segment::PINNED, Address(bytes), size, bytes, device});
}

void memory::pin(Address start, size_t size, int device) {
    add({Segment::REGISTERED, start, size, reinterpret_cast<char*>(start), device});
}

Export memory::export_segment(Address start) {
    const Segment* segment = find(start);
    if (!segment || segment->kind != Segment::DEVICE) throw Error(INVALID_VALUE, "only device memory can be shared");
    return {getpid(), arena().file, segment->device, segment->start - arena().start, segment->size};
}

Address memory::import_segment(const Export& exported) {
    const std::string path = "/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.file);
    const int file = exported.process == getpid() ? -1 : open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) throw Error(INVALID_HANDLE, "shared memory must come from another process, which is still alive");
    char* bytes = map(exported.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, exported.offset);
    close(file);
    return add({Segment::IMPORTED, arena().start + arena().take(exported.size), exported.size, bytes, exported.device});
}

void memory::release(Address start) {
    const auto found = segments.find(start);
    if (found == segments.end()) throw Error(INVALID_VALUE, "this memory was not allocated, or is freed already");
    const Segment& segment = found->second;
    if (segment.kind == Segment::DEVICE) madvise(segment.bytes, segment.size, MADV_REMOVE);
    if (segment.kind != Segment::REGISTERED) munmap(segment.bytes, segment.size);
    segments.erase(found);
}

size_t memory::bytes_in_use(int device) {
    size_t total = 0;
    for (const auto& [start, segment] : segments)
        if (segment.kind == Segment::DEVICE && segment.device == device) total += segment.size;
    return total;
}

Segment* memory::find(Address address) {
    auto* entry = at_or_below(segments, address);
    return entry && address < entry->first + entry->second.size ? &entry->second : nullptr;
}

void memory::add_tensor(Address start, size_t size, uint64_t serial) { tensors[start] = {size, serial}; }

void memory::remove_tensor(Address start) { tensors.erase(start); }

Footprint::Allocation& Footprint::look_up(Address address, size_t size) {
    for (Allocation& known : allocations)
        if (known.start <= address && address + size <= known.stop) return known;

    const Segment* segment = memory::find(address);
    if (!segment) refuse(address - arena().start < ARENA_BYTES ? "freed memory" : "host memory", address, size);
    if (!segment->is_on_host() && device != ANY_DEVICE && segment->device != device)
        refuse("another device's memory", address, size);

    Address start = segment->start, stop = start + segment->size;
    if (segment->is_split && !segment->in_graph_pool) {
        const auto* tensor = at_or_below(tensors, address);
        if (!tensor || address >= tensor->first + tensor->second.size)
            refuse("freed memory, or past the end of a tensor", address, size);
        if (captured_at && tensor->second.serial > captured_at)
            refuse("freed memory, which another tensor has taken since the graph was captured", address, size);
        start = tensor->first, stop = start + tensor->second.size;
    }
    if (address + size > stop) refuse("memory past the end of a tensor", address, size);
    return allocations.emplace_back(Allocation{start, stop, segment->bytes + (start - segment->start), {}, {}});
}

}  // namespace simulator

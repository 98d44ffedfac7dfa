// Counts what kernels load over the bus.
#pragma once

#include "../device/memory.h"

namespace simulator::ptx {

// While a test counts, item i is the bytes that threads have loaded from host memory in loads of i bytes.
inline uint64_t* host_loads = nullptr;

inline void count_load(Address address, size_t size) {
    if (host_loads && memory::find(address)->is_on_host()) host_loads[size] += size;
}

}  // namespace simulator::ptx

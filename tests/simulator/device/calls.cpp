#include "calls.h"

#include <cuda.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <sstream>

namespace simulator {
namespace {

std::atomic<bool> is_used{false}, is_forked{false};
std::mutex lock;
thread_local Status latest_status = SUCCESS;
// Torch makes calls from destructors that run after a thread's own, so these have none.
thread_local std::string& latest_message = *new std::string;
thread_local std::vector<int>& context_stack = *new std::vector<int>{NO_CONTEXT};

[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { is_forked = is_used.load(); });

std::vector<int> read_capabilities() {
    const char *visible = std::getenv("CUDA_VISIBLE_DEVICES"), *listed = std::getenv("SIMULATED_GPUS");
    std::vector<int> found;
    std::istringstream words(listed && !(visible && !*visible) ? listed : "");
    for (int capability; words >> capability;) found.push_back(capability);
    return found;
}

}  // namespace

const std::vector<int>& capabilities() {
    static const auto& found = *new std::vector<int>(read_capabilities());
    return found;
}

int device_attribute(int attribute, int device) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capabilities().at(device) / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capabilities().at(device) % 10;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return MULTIPROCESSORS;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return SHARED_BYTES;
        case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: return 1;
        default: return 0;
    }
}

std::vector<int>& contexts() { return context_stack; }

int bound_device() { return context_stack.back() = std::max(context_stack.back(), 0); }

Status call(const std::function<void()>& body) {
    try {
        if (is_forked) throw Error(NOT_INITIALIZED, "initialization error: the GPU was used before this fork");
        is_used = true;
        const std::lock_guard guard(lock);
        body();
        return SUCCESS;
    } catch (const Error& error) {
        latest_message = error.what();
        return latest_status = error.status;
    }
}

const char* message_of(int status) {
    if (status == latest_status) return latest_message.c_str();
    return status == OUT_OF_MEMORY ? "out of memory" : "unknown error";
}

}  // namespace simulator

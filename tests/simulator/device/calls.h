// What every entry to the simulator shares: the devices, the current context, the lock and the latest error.
#pragma once

#include <functional>
#include <vector>

#include "errors.h"
#include "streams.h"

namespace simulator {

constexpr int NO_CONTEXT = -1, MULTIPROCESSORS = 132, SHARED_BYTES = 48 << 10;

// The compute capability of each device, such as 90, from the variable SIMULATED_GPUS.
const std::vector<int>& capabilities();
// The runtime and the driver give attributes the same numbers.
int device_attribute(int attribute, int device);

// The devices whose contexts this thread has pushed. The last is current, and on a new thread it is NO_CONTEXT.
std::vector<int>& contexts();
// The current device as the runtime sees it, whose context it makes current.
int bound_device();

// Runs the body under the simulator's one lock, and turns its Error into a status. Nothing under that lock may need
// Python's lock or that of torch's allocator, since their holders call in here.
Status call(const std::function<void()>& body);
// The message of this thread's latest error, if it had this status.
const char* message_of(int status);

}  // namespace simulator

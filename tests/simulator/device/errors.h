// The two ways in which a call to the simulated GPU goes wrong.
#pragma once

#include <stdexcept>
#include <string>

namespace simulator {

// The runtime and the driver give these errors the same numbers.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905,
};

// An error that CUDA would return too. The caller may handle it.
struct Error : std::runtime_error {
    Status status;
    Error(Status status, const std::string& message) : std::runtime_error(message), status(status) {}
};

// A bug that a card might let pass, or report much later. It is also recorded, so that no caller can swallow it.
struct Fault : Error {
    explicit Fault(const std::string& message) : Error(LAUNCH_FAILED, message) {}
};

}  // namespace simulator

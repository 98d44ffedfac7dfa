// The calls of the CUDA driver that the backends, Triton and Inductor make. A module's image must be PTX.
#include <cuda.h>

#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>

#include "../ptx/kernel.h"
#include "../ptx/traffic.h"
#include "calls.h"

using namespace simulator;

namespace {

// Neither is ever unloaded, since a graph may still hold its kernels.
struct Function {
    const struct Module& module;
    std::shared_ptr<const ptx::Kernel> kernel;
};

struct Module {
    std::string text;
    int device;
    std::map<std::string, Function> functions = {};  // These have been asked for, and keep their handles.
};

CUresult checked(const std::function<void()>& body) { return CUresult(call(body)); }

// A context is known by its device's index plus one.
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(intptr_t(device + 1)); }
int device_of(CUcontext context) { return int(reinterpret_cast<intptr_t>(context)) - 1; }

int current_device() {
    if (contexts().back() == NO_CONTEXT) throw Error(INVALID_CONTEXT, "invalid device context");
    return contexts().back();
}

bool starts_early(const CUlaunchConfig& config) {
    bool allowed = false;
    for (const CUlaunchAttribute* each = config.attrs; each != config.attrs + config.numAttrs; ++each) {
        if (each->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            throw Error(NOT_SUPPORTED, "unknown launch attribute " + std::to_string(each->id));
        allowed = each->value.programmaticStreamSerializationAllowed;
    }
    if (allowed && capabilities()[current_device()] < 90)
        throw Error(NOT_SUPPORTED, "an early start needs compute capability 9.0");
    return allowed;
}

std::string details_of(const ptx::Launch& launch, CUfunction function) {
    std::ostringstream text;
    text << R"(, "blocks": )" << launch.blocks() << R"(, "threads": )" << launch.threads;
    text << R"(, "starts_early": )" << std::boolalpha << launch.starts_early;
    text << R"(, "function": )" << uintptr_t(function) << R"(, "arguments": ")" << std::hex;
    for (const unsigned char byte : launch.arguments) text << byte / 16 << byte % 16;
    return text.str() + '"';
}

// The result lasts until the thread's next such call.
const char* take(std::string& text) {
    thread_local std::string taken;
    call([&] { taken = std::exchange(text, ""); });
    return taken.c_str();
}

}  // namespace

extern "C" {

// Devices, contexts and streams.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char** text) { return *text = message_of(status), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = capabilities().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return *value = device_attribute(attribute, device), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return *context = context_of(device), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
    return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = context_of(contexts().back()), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return contexts().back() = device_of(context), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts().push_back(device_of(context)), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
    return checked([&] {
        if (contexts().size() == 1) throw Error(INVALID_CONTEXT, "no context has been pushed");
        if (context) *context = context_of(contexts().back());
        contexts().pop_back();
    });
}

CUresult cuCtxGetDevice(CUdevice* device) {
    return checked([&] { *device = current_device(); });
}

CUresult cuCtxSynchronize() {
    return checked([] { streams::host_wait_for_device(current_device()); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return checked([&] { *status = CUstreamCaptureStatus(bool(streams::of(stream, current_device()).end.capture)); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return *mode = CUstreamCaptureMode(streams::exchange_capture_mode(CaptureMode(*mode))), CUDA_SUCCESS;
}

// Memory.

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
    return checked([&] {
        streams::refuse_during_capture("pinning memory");
        *start = reinterpret_cast<void*>(memory::allocate_pinned(size, current_device()));
    });
}

CUresult cuMemFreeHost(void* start) {
    return checked([&] {
        streams::refuse_during_capture("freeing memory");
        memory::release(Address(start));
    });
}

CUresult cuMemHostRegister(void* start, size_t size, unsigned) {
    return checked([&] {
        streams::refuse_during_capture("pinning memory");
        memory::pin(Address(start), size, current_device());
    });
}

CUresult cuMemHostUnregister(void* start) { return cuMemFreeHost(start); }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    return checked([&] {
        if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) throw Error(NOT_SUPPORTED, "unknown pointer attribute");
        if (!memory::find(address)) throw Error(INVALID_VALUE, "the address is in host memory");
        *static_cast<CUdeviceptr*>(value) = address;
    });
}

// Modules and launches.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return checked([&] {
        *module = reinterpret_cast<CUmodule>(new Module{static_cast<const char*>(image), current_device()});
    });
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return cuModuleLoadData(module, text.str().c_str());
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    return checked([&] {
        Module& module = *reinterpret_cast<Module*>(handle);
        if (!module.functions.count(name))
            module.functions.emplace(name, Function{module, ptx::parse(module.text, name)});
        Function& found = module.functions.at(name);
        if (found.kernel->target > capabilities()[module.device])
            throw Error(INVALID_PTX, "the PTX is for a later GPU");
        *function = reinterpret_cast<CUfunction>(&found);
    });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters, void** extra) {
    return checked([&] {
        const Function& function = *reinterpret_cast<Function*>(handle);
        Stream& stream = streams::of(config->hStream, current_device());
        if (function.module.device != current_device() || stream.device != current_device())
            throw Error(INVALID_HANDLE, "the kernel, the stream and the current context are not of one device");
        if (extra || config->blockDimY * config->blockDimZ != 1)
            throw Error(NOT_SUPPORTED, "the simulator takes blocks of one axis, and a list of parameters");

        ptx::Launch launch{function.kernel, {config->gridDimX, config->gridDimY, config->gridDimZ}, config->blockDimX};
        launch.dynamic_shared_bytes = config->sharedMemBytes;
        launch.starts_early = starts_early(*config);
        for (const ptx::Parameter& parameter : function.kernel->parameters) {
            launch.arguments.resize(parameter.offset);
            launch.arguments.append(static_cast<const char*>(*parameters++), parameter.size);
        }
        ptx::check_limits(launch);
        const std::string details = controls().is_logging || stream.end.capture ? details_of(launch, handle) : "";
        const auto run = [launch](Footprint& footprint) { ptx::run(launch, footprint); };
        streams::submit(stream, {Work::KERNEL, function.kernel->name, run, details});
    });
}

CUresult cuLaunchKernel(
    CUfunction function,
    unsigned grid_x,
    unsigned grid_y,
    unsigned grid_z,
    unsigned block_x,
    unsigned block_y,
    unsigned block_z,
    unsigned shared_bytes,
    CUstream stream,
    void** parameters,
    void** extra
) {
    const CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, nullptr, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

// The simulator's own calls, which tests/simulator/__init__.py makes.

const char* simulator_take_faults() { return take(controls().faults); }
const char* simulator_take_log() { return take(controls().log); }
void simulator_set_logging(bool is_logging) { controls().is_logging = is_logging; }
void simulator_set_dry(bool is_dry) { controls().is_dry = is_dry; }
bool simulator_is_awaited(const Point* event) { return streams::is_awaited(*event); }
void simulator_count_host_loads(uint64_t* by_width) { ptx::host_loads = by_width; }
const char* simulator_ptx(CUfunction function) { return reinterpret_cast<Function*>(function)->module.text.c_str(); }

CUresult simulator_replace_ptx(CUfunction handle, const char* text) {
    Function& function = *reinterpret_cast<Function*>(handle);
    return checked([&] { function.kernel = ptx::parse(text, function.kernel->name); });
}

}  // extern "C"

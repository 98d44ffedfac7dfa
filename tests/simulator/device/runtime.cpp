// The calls of the CUDA runtime that torch makes. Any other goes to the real runtime, which finds no driver and fails.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "calls.h"

using namespace simulator;

namespace {

// Up to here the driver takes its own copy of pageable memory at once. A larger upload waits for the stream.
constexpr size_t STAGED_BYTES = 64 << 10;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t checked(const std::function<void()>& body) {
    const auto status = cudaError_t(call(body));
    return status ? last_error = status : status;
}

Stream& stream_of(cudaStream_t handle) { return streams::of(handle, bound_device()); }
Point& point_of(cudaEvent_t event) { return *reinterpret_cast<Point*>(event); }

// A graph and its executable are both a reference to the same nodes.
using GraphReference = std::shared_ptr<Graph>;
GraphReference& graph_of(void* handle) { return *static_cast<GraphReference*>(handle); }

cudaError_t poll(const std::function<Point&()>& point) {
    bool is_reached = false;
    const cudaError_t status = checked([&] { is_reached = streams::is_reached(point()); });
    return status || is_reached ? status : cudaErrorNotReady;
}

void copy(void* to, const void* from, size_t size, Stream& stream) {
    if (!size) return;
    const Segment *source = memory::find(Address(from)), *target = memory::find(Address(to));
    const auto side = [](const Segment* each) { return !each ? "pageable" : each->is_on_host() ? "pinned" : "device"; };
    const bool waits = !target || (!source && size > STAGED_BYTES);
    // A graph reads pageable memory at each replay.
    const bool stages = !source && !waits && !stream.end.capture;
    const std::string staged = stages ? std::string(static_cast<const char*>(from), size) : "";
    const auto run = [=, reads_gpu = bool(source), writes_gpu = bool(target)](Footprint& footprint) {
        const void* bytes = reads_gpu ? footprint.touch(Address(from), size, false) : stages ? staged.data() : from;
        std::memmove(writes_gpu ? footprint.touch(Address(to), size, true) : to, bytes, size);
    };
    streams::submit(stream, {Work::COPY, std::string(side(source)) + " to " + side(target), run});
    if (waits) streams::host_wait(stream.end);
}

cudaError_t release(void* start) {
    return checked([&] {
        if (!start) return;
        streams::refuse_during_capture("freeing memory");
        streams::host_wait_for_device(bound_device());
        memory::release(Address(start));
    });
}

cudaError_t refuse_launch() {
    return checked([] { throw Error(NOT_SUPPORTED, "the simulator has no stand-in for this kernel of torch's"); });
}

int unsupported_driver_call() { return NOT_SUPPORTED; }

cudaError_t find_driver_call(const char* name, void** function, cudaDriverEntryPointQueryResult* result) {
    if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(unsupported_driver_call);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

}  // namespace

extern "C" {

// Errors and devices.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t status) { return message_of(status); }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
    return (*count = capabilities().size()) ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
    return checked([&] { *device = std::max(contexts().back(), 0); });
}

cudaError_t cudaSetDevice(int device) {
    return checked([&] { contexts().back() = device; });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    return *value = device_attribute(attribute, device), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    *properties = {};
    std::strcpy(properties->name, "Simulated GPU");
    properties->major = device_attribute(cudaDevAttrComputeCapabilityMajor, device);
    properties->minor = device_attribute(cudaDevAttrComputeCapabilityMinor, device);
    properties->totalGlobalMem = DEVICE_BYTES;
    properties->multiProcessorCount = MULTIPROCESSORS;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->regsPerMultiprocessor = 65536;
    properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = SHARED_BYTES;
    properties->maxGridSize[0] = INT32_MAX;
    properties->maxGridSize[1] = properties->maxGridSize[2] = 65535;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
    return checked([] { streams::host_wait_for_device(bound_device()); });
}

cudaError_t cudaGetDriverEntryPoint(
    const char* name, void** function, unsigned long long, cudaDriverEntryPointQueryResult* result
) {
    return find_driver_call(name, function, result);
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result
) {
    return find_driver_call(name, function, result);
}

// Torch's own kernels are machine code. operators.cpp keeps them from being launched.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse_launch(); }
cudaError_t __cudaLaunchKernel() { return refuse_launch(); }

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return checked([&] {
        *total = controls().is_dry ? SIZE_MAX / 4 : DEVICE_BYTES;
        *free = *total - std::min(*total, memory::bytes_in_use(bound_device()));
    });
}

cudaError_t cudaMalloc(void** start, size_t size) {
    return checked([&] {
        streams::refuse_during_capture("allocating memory");
        const bool fits = controls().is_dry || memory::bytes_in_use(bound_device()) + size <= DEVICE_BYTES;
        if (!fits) throw Error(OUT_OF_MEMORY, "out of memory");
        *start = reinterpret_cast<void*>(memory::allocate(size, bound_device()));
    });
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
    return checked([&] {
        streams::refuse_during_capture("pinning memory");
        *start = size ? reinterpret_cast<void*>(memory::allocate_pinned(size, bound_device())) : nullptr;
    });
}

cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
    return checked([&] { memory::pin(Address(start), size, bound_device()); });
}

cudaError_t cudaFree(void* start) { return release(start); }
cudaError_t cudaFreeHost(void* start) { return release(start); }
cudaError_t cudaHostUnregister(void* start) { return release(start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    return checked([&] {
        *attributes = {};
        if (const Segment* segment = memory::find(Address(address))) {
            attributes->type = segment->is_on_host() ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
            attributes->device = segment->device;
            attributes->devicePointer = const_cast<void*>(address);
        }
    });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    return checked([&] { copy(to, from, size, stream_of(stream)); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    const cudaError_t status = cudaMemcpyAsync(to, from, size, kind, nullptr);
    return status ? status : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t size, cudaStream_t stream) {
    const auto run = [=](Footprint& footprint) {
        std::memset(footprint.touch(Address(start), size, true), byte, size);
    };
    return checked([&] { streams::submit(stream_of(stream), {Work::COPY, "memset", run}); });
}

// Memory and events that processes share. The order of work between processes is not checked.

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
    static_assert(sizeof(Export) <= sizeof *handle);
    return checked([&] {
        const Export exported = memory::export_segment(Address(start));
        std::memcpy(&(*handle = {}), &exported, sizeof exported);
    });
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t handle, unsigned) {
    Export exported;
    std::memcpy(&exported, &handle, sizeof exported);
    return checked([&] { *start = reinterpret_cast<void*>(memory::import_segment(exported)); });
}

cudaError_t cudaIpcCloseMemHandle(void* start) { return release(start); }

// The other process gets an event that has passed, so it must have.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
    return *handle = {}, cudaEventSynchronize(event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) { return cudaEventCreate(event); }

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    return *least = 0, *greatest = -1, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
    return checked([&] { *stream = reinterpret_cast<cudaStream_t>(&streams::create(bound_device(), priority)); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
    return checked([&] { *priority = stream_of(stream).priority; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return checked([&] { streams::host_wait(stream_of(stream).end); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return poll([&]() -> Point& { return stream_of(stream).end; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return checked([&] { streams::wait(stream_of(stream), point_of(event)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return checked([&] { *event = reinterpret_cast<cudaEvent_t>(new Point); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return checked([&] { delete &point_of(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return checked([&] { point_of(event) = stream_of(stream).end; });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return checked([&] { streams::host_wait(point_of(event)); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return poll([&]() -> Point& { return point_of(event); });
}

cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t) {
    return checked([] { throw Error(NOT_SUPPORTED, "a simulated GPU gives no times"); });
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return *mode = cudaStreamCaptureMode(streams::exchange_capture_mode(CaptureMode(*mode))), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return checked([&] { streams::begin_capture(stream_of(stream), CaptureMode(mode)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    *graph = nullptr;
    return checked([&] {
        *graph = reinterpret_cast<cudaGraph_t>(new GraphReference(streams::end_capture(stream_of(stream))));
    });
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream,
    cudaStreamCaptureStatus* status,
    unsigned long long* id,
    cudaGraph_t* graph,
    const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
    const cudaGraphEdgeData**,
#endif
    size_t* dependencies
) {
    return checked([&] {
        GraphReference& capture = stream_of(stream).end.capture;
        *status = !capture              ? cudaStreamCaptureStatusNone
                  : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                        : cudaStreamCaptureStatusActive;
        if (id && capture) *id = capture->id;
        if (graph && capture) *graph = reinterpret_cast<cudaGraph_t>(&capture);
        if (dependencies) *dependencies = 0;
    });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
    return checked([&] {
        if (nodes) throw Error(NOT_SUPPORTED, "the simulator only counts a graph's nodes");
        *count = graph_of(graph)->nodes.size();
    });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    return checked([&] { *executable = reinterpret_cast<cudaGraphExec_t>(new GraphReference(graph_of(graph))); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return checked([&] { streams::replay(*graph_of(executable), stream_of(stream)); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return checked([&] { delete &graph_of(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return checked([&] { delete &graph_of(executable); });
}

}  // extern "C"

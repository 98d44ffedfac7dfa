#include "streams.h"

#include <map>
#include <utility>

#include "errors.h"

namespace simulator {
namespace {

// A program that polls instead of waiting must get through too.
constexpr int POLLS_WHILE_BUSY = 1000;

// They are never destroyed, since torch makes calls while the process exits.
auto& all_streams = *new std::deque<Stream>;
auto& default_streams = *new std::map<int, Stream*>;
auto& captures = *new std::vector<std::shared_ptr<Graph>>;
auto& backlog = *new std::deque<std::function<void()>>;
auto& host_clock = *new Clock;  // What the host has waited for comes before all that it submits later.

uint64_t items_run = 0, tensor_serial = 1, graph_count = 0;
thread_local CaptureMode thread_mode = CaptureMode::GLOBAL;

uint64_t tick_of(const Clock& clock, const Stream& stream) {
    return stream.index < clock.size() ? clock[stream.index] : 0;
}

void join(Clock& clock, const Clock& other) {
    clock.resize(std::max(clock.size(), other.size()));
    for (size_t index = 0; index < other.size(); ++index) clock[index] = std::max(clock[index], other[index]);
}

// Each item gets its turn, whatever happens to the others. The first fault is thrown afterwards.
void run_backlog() {
    std::exception_ptr first;
    for (; !backlog.empty(); backlog.pop_front(), ++items_run) {
        try {
            backlog.front()();
        } catch (const Fault&) {
            first = first ? first : std::current_exception();
        }
    }
    if (first) std::rethrow_exception(first);
}

void host_has_seen(const Point& point) {
    join(host_clock, point.clock);
    for (Stream& stream : all_streams)
        while (!stream.accesses.empty() && stream.accesses.front().tick <= tick_of(host_clock, stream))
            stream.accesses.pop_front();
}

void check_order(Stream& stream, const Clock& clock, const Footprint& footprint, const std::string& name) {
    for (const Stream& other : all_streams) {
        if (&other == &stream) continue;
        const auto& accesses = other.accesses;
        for (auto it = accesses.rbegin(); it != accesses.rend() && it->tick > tick_of(clock, other); ++it)
            for (const auto& own : footprint.allocations)
                if (it->span.overlaps(own.written) || (it->writes && it->span.overlaps(own.read)))
                    throw Fault(
                        "no wait orders it after " + it->by + ", which " + (it->writes ? "wrote" : "read") +
                        " the same memory on another stream"
                    );
    }
    for (const auto& own : footprint.allocations) {
        if (own.read.stop) stream.accesses.push_back({tick_of(clock, stream), own.read, false, name});
        if (own.written.stop) stream.accesses.push_back({tick_of(clock, stream), own.written, true, name});
    }
}

void log(const Work& work, const Stream& stream, bool is_replayed) {
    static const char* const KINDS[] = {"kernel", "operator", "copy"};
    controls().log += std::string(R"({"kind": ")") + KINDS[work.kind] + R"(", "name": ")" + work.name +
                      R"(", "stream": )" + std::to_string(stream.index) + R"(, "replayed": )" +
                      (is_replayed ? "true" : "false") + work.details + "}\n";
}

void enqueue(Stream& stream, Work work, uint64_t captured_at) {
    if (controls().is_logging) log(work, stream, captured_at);
    if (controls().is_dry) return;
    Clock& clock = stream.end.clock;
    join(clock, host_clock);
    clock.resize(std::max(clock.size(), stream.index + 1));
    ++clock[stream.index];
    if (!backlog.empty()) stream.end.position = items_run + backlog.size() + 1;
    streams::in_turn([&stream, clock, work = std::move(work), captured_at] {
        Footprint footprint(work.kind == Work::COPY ? ANY_DEVICE : stream.device, captured_at);
        try {
            work.run(footprint);
            check_order(stream, clock, footprint, work.name);
        } catch (const std::exception& error) {
            const std::string message = work.name + ": " + error.what();
            controls().faults += message.substr(0, message.find('\n')) + "\n";
            throw Fault(message);
        }
    });
}

[[noreturn]] void spoil(Graph& graph, Status status, const std::string& message) {
    graph.is_invalid = true;
    throw Error(status, message);
}

}  // namespace

Controls& controls() {
    static auto& only = *new Controls;
    return only;
}

Stream& streams::create(int device, int priority) {
    return all_streams.emplace_back(Stream{all_streams.size(), device, priority});
}

Stream& streams::of(void* handle, int device) {
    constexpr uintptr_t LAST_SPECIAL_HANDLE = 2;  // cudaStreamLegacy is 1, and cudaStreamPerThread is 2.
    if (uintptr_t(handle) > LAST_SPECIAL_HANDLE) return *static_cast<Stream*>(handle);
    Stream*& stream = default_streams[device];
    return *(stream = stream ? stream : &create(device, 0));
}

void streams::submit(Stream& stream, Work work) {
    if (stream.end.capture)
        stream.end.capture->nodes.push_back(std::move(work));
    else
        enqueue(stream, std::move(work), 0);
}

bool streams::defers(const Stream& stream) { return stream.end.capture || !backlog.empty() || controls().is_dry; }

void streams::in_turn(std::function<void()> change) {
    if (backlog.empty())
        change();
    else
        backlog.push_back(std::move(change));
}

void streams::keep_busy(Stream& stream) {
    backlog.push_back([] {});
    stream.end.position = items_run + backlog.size();
}

void streams::wait(Stream& stream, const Point& point) {
    Point& end = stream.end;
    if (end.capture && point.capture != end.capture)
        spoil(*end.capture, CAPTURE_ISOLATION, "a stream that is capturing waits for work outside its graph");
    if (point.capture) {
        if (point.capture->captured_at) throw Error(INVALID_VALUE, "the event was recorded in a capture that is over");
        end.capture = point.capture;
        return;
    }
    join(end.clock, point.clock);
    end.position = std::max(end.position, point.position);
}

void streams::host_wait(const Point& point) {
    if (point.capture) spoil(*point.capture, CAPTURE_UNSUPPORTED, "the host waits for a stream that is capturing");
    refuse_during_capture("a wait");
    if (point.position > items_run) run_backlog();
    host_has_seen(point);
}

void streams::host_wait_for_device(int device) {
    for (const Stream& stream : all_streams)
        if (stream.device == device && stream.end.capture) host_wait(stream.end);
    run_backlog();
    for (const Stream& stream : all_streams)
        if (stream.device == device) host_has_seen(stream.end);
}

bool streams::is_reached(Point& point) {
    if (point.capture) spoil(*point.capture, CAPTURE_UNSUPPORTED, "the host polls a stream that is capturing");
    refuse_during_capture("a poll");
    if (point.position > items_run && ++point.polls < POLLS_WHILE_BUSY) return false;
    point.polls = 0;
    host_wait(point);
    return true;
}

bool streams::is_awaited(const Point& point) {
    for (const Stream& stream : all_streams)
        if (tick_of(point.clock, stream) > tick_of(host_clock, stream)) return false;
    return true;
}

void streams::begin_capture(Stream& stream, CaptureMode mode) {
    if (stream.end.capture || &stream == &of(nullptr, stream.device))
        throw Error(CAPTURE_UNSUPPORTED, "a capture needs a stream that is neither the default nor capturing");
    // Torch has just waited for the device. Its older releases then set the generator's state on this stream, and never
    // order that with the replays that set it again.
    if (backlog.empty()) host_has_seen(stream.end);
    stream.end.capture = std::make_shared<Graph>(Graph{++graph_count, mode, std::this_thread::get_id()});
    captures.push_back(stream.end.capture);
}

std::shared_ptr<Graph> streams::end_capture(Stream& stream) {
    const std::shared_ptr<Graph> graph = stream.end.capture;
    if (!graph) throw Error(INVALID_VALUE, "the stream is not capturing");
    for (Stream& each : all_streams)
        if (each.end.capture == graph) each.end.capture = nullptr;
    std::erase(captures, graph);
    graph->captured_at = tensor_serial;
    if (graph->is_invalid) throw Error(CAPTURE_INVALIDATED, "operation failed due to a previous error during capture");
    return graph;
}

void streams::replay(const Graph& graph, Stream& stream) {
    if (stream.end.capture) spoil(*stream.end.capture, CAPTURE_UNSUPPORTED, "a graph is replayed while capturing");
    for (const Work& node : graph.nodes) enqueue(stream, node, graph.captured_at);
}

void streams::refuse_during_capture(const char* call) {
    if (thread_mode == CaptureMode::RELAXED) return;
    for (const auto& graph : captures) {
        const bool is_own = graph->thread == std::this_thread::get_id() && graph->mode != CaptureMode::RELAXED;
        if (is_own || (graph->mode == CaptureMode::GLOBAL && thread_mode == CaptureMode::GLOBAL))
            spoil(*graph, CAPTURE_UNSUPPORTED, std::string(call) + " is not permitted when a stream is capturing");
    }
}

CaptureMode streams::exchange_capture_mode(CaptureMode mode) { return std::exchange(thread_mode, mode); }

uint64_t streams::next_tensor_serial() { return ++tensor_serial; }

}  // namespace simulator

// Streams, events and graphs: when work runs, and whether the program has ordered it.
//
// Work runs in the order in which it was submitted, and at once unless the GPU is busy. That hides every race between
// streams, so each stream also keeps a vector clock of the work that it is known to come after. Two accesses to the
// same memory, one of them a write, are a fault if neither comes after the other.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "memory.h"

namespace simulator {

// For each stream, by its index, how many pieces of its work are known to have ended.
using Clock = std::vector<uint64_t>;

struct Work {
    enum Kind { KERNEL, OPERATOR, COPY };
    Kind kind;
    std::string name;
    std::function<void(Footprint&)> run;
    std::string details = "";  // These members of a JSON object go into the log of launches.
};

// In the order of cudaStreamCaptureMode.
enum class CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Graph {
    uint64_t id;
    CaptureMode mode;
    std::thread::id thread;
    std::vector<Work> nodes = {};
    bool is_invalid = false;
    uint64_t captured_at = 0;  // The serial number of the newest tensor when the capture ended.
};

// A place in a stream's work. An event holds the one at which it was last recorded.
struct Point {
    Clock clock;
    uint64_t position = 0;           // The point is reached once so many items of the backlog have run.
    std::shared_ptr<Graph> capture;  // If it is set, the point lies in that graph.
    int polls = 0;
};

struct Stream {
    struct Access {
        uint64_t tick;
        Span span;
        bool writes;
        std::string by;
    };

    const size_t index;
    const int device, priority;
    Point end = {};
    std::deque<Access> accesses = {};  // Oldest first, and only those that the host has not waited for.
};

namespace streams {

Stream& create(int device, int priority);
// The null handle stands for the device's default stream.
Stream& of(void* handle, int device);

void submit(Stream& stream, Work work);
// Whether work submitted now would run later: in a graph, or behind a busy GPU.
bool defers(const Stream& stream);
// Runs a change to the bookkeeping in its turn, after the work that was submitted before it.
void in_turn(std::function<void()> change);
// Nothing submitted from now on runs until the host waits for it.
void keep_busy(Stream& stream);

void wait(Stream& stream, const Point& point);
void host_wait(const Point& point);
void host_wait_for_device(int device);
bool is_reached(Point& point);
// Whether it comes before some work that the host has waited for.
bool is_awaited(const Point& point);

void begin_capture(Stream& stream, CaptureMode mode);
std::shared_ptr<Graph> end_capture(Stream& stream);
void replay(const Graph& graph, Stream& stream);
// Throws, and spoils the capture, if one is under way that forbids this thread calls that may synchronize.
void refuse_during_capture(const char* call);
CaptureMode exchange_capture_mode(CaptureMode mode);

uint64_t next_tensor_serial();

}  // namespace streams

// What the tests set and read.
struct Controls {
    std::string faults;  // One a line.
    std::string log;     // One JSON object a line, for each piece of work.
    bool is_logging = false;
    bool is_dry = false;  // Work is logged and never run, and device memory has no limit.
};
Controls& controls();

}  // namespace simulator

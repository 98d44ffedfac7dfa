// Copies by a list of slots, and the addresses that a launch has no room for.
#include "copy.cuh"

struct CopySlots {
    IoColumns io_columns;
    const i64* slots;  // [rows]
    i64 rows;
    Table table;
};

// Row i of each source goes to slot slots[i], or nowhere for -1.
COPY_KERNEL scatter_slots(const CopySlots call) {
    wait_for_previous_kernel();
    scatter_tile(find_tile(blockIdx.x, call.io_columns, call.table, call.rows), call.slots, call.rows, nullptr);
}

// Row i of each field is slot slots[i], or zeros for -1.
COPY_KERNEL gather_slots(const CopySlots call) {
    wait_for_previous_kernel();
    const Plan plan = {call.slots, call.rows, call.rows, nullptr};
    gather_tile(find_tile(blockIdx.x, call.io_columns, call.table, plan), plan, nullptr);
}

struct Point {
    char** pointed;
    i64 count;
    char* addresses[POINTED];
};

// An upload that a graph can replay, since the values travel in the launch.
KERNEL point(const Point call) {
    wait_for_previous_kernel();
    for (int index = threadIdx.x; index < call.count; index += BLOCK) call.pointed[index] = call.addresses[index];
}

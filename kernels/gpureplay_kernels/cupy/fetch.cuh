// Where offloaded rows go once they have crossed the bus. gpu/fetch.py explains it.
#pragma once

#include "constants.cuh"

// As in gpu/fetch.py.
constexpr int STAGING_UNIT = 16;

struct Fetch {
    i64 twin, at, record;
};

DEVICE char* staged_row(const i64* scratch, i64 staged_at, const Fetch& fetch, i64 row) {
    return (char*)scratch + (staged_at + row * fetch.record + fetch.at) * STAGING_UNIT;
}

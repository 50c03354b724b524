#pragma once
#include "common.cuh"

// Some rows of a linear layer's output that use the same expert: `count` entries of an order, from `first` on.
struct __align__(16) Tile {
    u32 expert, first, count, unused;
};

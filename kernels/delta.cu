// The gated delta rule's kernels, as one module for each compute type.
#include "delta_chunks.cuh"
#include "delta_convolution.cuh"
#include "delta_gates.cuh"
#include "delta_scan.cuh"

// The extra columns alone, for a projection that has no launch of the adapters' kernels to write them.
#include "extra_cols.cuh"

KERNEL(256) fill_extra_cols(const __grid_constant__ Jobs<ExtraCols> jobs) { write_extra_cols(jobs, 0); }

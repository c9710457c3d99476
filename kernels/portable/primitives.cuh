// What portable kernels need from the platform. Only these two headers know an instruction set or a
// lane count, and both define the same names.
#pragma once

#ifdef __ILUVATAR__
#include "portable/corex.cuh"
#else
#include "portable/nvidia.cuh"
#endif

/* Stands in for the SDK's header of this name. */
#pragma once

struct __half {
    _Float16 value;
};

__device__ inline float __half2float(__half half) { return static_cast<float>(half.value); }
__device__ inline __half __float2half_rn(float value) { return {static_cast<_Float16>(value)}; }

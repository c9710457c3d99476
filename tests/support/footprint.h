/* The memory that this process has in use. */
#ifndef AW_TESTS_FOOTPRINT_H
#define AW_TESTS_FOOTPRINT_H

#include "device.h"

typedef struct footprint {
    int64_t heap, resident;
    int64_t device; /* by the driver's count, which takes in other processes; 0 on the CPU */
} footprint;

footprint footprint_now(const test_device *device);

#endif

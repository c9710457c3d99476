/* Each reads one quant_method's config. On failure it prints why. */
#ifndef AW_CHECKPOINT_QUANTISED_WRITERS_H
#define AW_CHECKPOINT_QUANTISED_WRITERS_H

#include "schemes.h"

typedef bool method_reader(const settings *from, quantisation *found);

method_reader read_fp8, read_mxfp4, read_modelopt;
method_reader read_gptq, read_awq, read_auto_round;
method_reader read_compressed_tensors;

#endif

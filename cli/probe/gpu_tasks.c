#include "sections.h"

void plan_gpu(probe_plan *plan, const probe_options *options) { (void)plan, (void)options; }

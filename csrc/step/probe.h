// Measures the machine's limits with the pool's own workers.
#pragma once

#include "api.h"

namespace pl::PL_ISA {

double probe(pl_pool* pool, const pl_probe* request);

}  // namespace pl::PL_ISA

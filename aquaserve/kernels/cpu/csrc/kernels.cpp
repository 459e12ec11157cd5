// Compiled once for each instruction set, which ISA names.
//
// Everything in these headers is in an unnamed namespace and uses no standard container. Otherwise the linker could
// keep one copy of a function for all the sets, and give a CPU instructions that it lacks.
#include "exact.h"
#include "experts.h"
#include "hot.h"
#include "linear.h"
#include "records.h"
#include "recurrent.h"
#include "sampling.h"

namespace aquaserve {

extern const Kernels ISA = {
    embed,          copy,         rms_norm,         linear,       gate,           prune,   select, dispatch,
    grouped_linear, combine,      rotate_and_store, attend_exact, attend_records, rebuild, encode, expand,
    encode_hot,     attend_hot,   convolve,         scan,         adjust_logits,  draw,
};

}  // namespace aquaserve

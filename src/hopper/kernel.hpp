#pragma once

namespace moesaic::hopper {

struct Parameters;
using Kernel = void (*)(Parameters);

/// Each codec's kernels are compiled in a file of their own, under instances/.
template <class Codec>
Kernel experts_kernel_for(bool wide);

}  // namespace moesaic::hopper

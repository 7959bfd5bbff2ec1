// The matvec of the commonest GGUF types, as sums of integers.
#pragma once

#include <string_view>

#include "common/call.h"

namespace qc {

// As `gguf_matvec`, with `x` quantized to int8 in blocks of 32. Returns false, having done nothing, without AVX2, for
// another type, or if K is not a multiple of 256.
bool gguf_matvec_int8(const Context&, Tensor x, Tensor blocks, std::string_view qtype, Tensor out);

}  // namespace qc

#include "cuda/tensor/gemm_sm90.cuh"

namespace qc::tensor::persistent {

template void launch_any_width<int8_t, Sum::Plain>(const Context&, const GemmParams&, const WideTiles&);

}  // namespace qc::tensor::persistent

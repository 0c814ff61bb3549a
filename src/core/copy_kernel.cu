#include <algorithm>

#include "core/launch_kernel.cuh"
#include "core/walk.hpp"

namespace moesaic {
namespace {

constexpr std::int64_t kThreads = 256;
constexpr std::int64_t kMaxBlocks = 1 << 16;

template <class Word>
__global__ void copy_elements(const Word* source, Word* target, Walk walk) {
  for (std::int64_t index = blockIdx.x * kThreads + threadIdx.x; index < walk.count(); index += gridDim.x * kThreads) {
    const Walk::Offsets offsets = walk.at(index);
    target[offsets.target] = source[offsets.source];
  }
}

}  // namespace

void copy_within_gpu(const Tensor& source, const Tensor& target, Stream stream) {
  const Walk walk = Walk::over(source, target);
  const Grid grid{static_cast<unsigned>(std::min(ceil_div(walk.count(), kThreads), kMaxBlocks)), kThreads};
  with_word_type(source.dtype, [&]<class Word>(Word) {
    launch_kernel(copy_elements<Word>, grid, in_order(stream), static_cast<const Word*>(source.data),
                  static_cast<Word*>(target.data), walk);
  });
}

}  // namespace moesaic

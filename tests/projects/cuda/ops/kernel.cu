#include <cuda_fp16.h>

__global__ void twice_kernel(float* x, long count) {
  long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) x[i] *= 2;
}

void launch(float* x, long count) { twice_kernel<<<(count + 255) / 256, 256>>>(x, count); }

const char* compiled_for() {
#define TEXT(...) #__VA_ARGS__
#define SHOW(...) TEXT(__VA_ARGS__)
  return SHOW(__CUDACC_VER_MAJOR__.__CUDACC_VER_MINOR__ __CUDA_ARCH_LIST__);
}

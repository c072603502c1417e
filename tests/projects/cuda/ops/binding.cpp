#include <ATen/cuda/CUDAContext.h>
#include <torch/csrc/utils/pybind.h>

void launch(float* x, long count);
const char* compiled_for();

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("twice", [](at::Tensor x) {
    if (!x.is_cuda()) return x.mul_(2);
    launch(x.data_ptr<float>(), x.numel());
    return x;
  });
  m.def("compiled_for", &compiled_for);
}

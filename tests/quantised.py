"""A small optimizer whose state is a tensor subclass, built as torchao's low-bit ones are."""

import torch
from torch.distributed.tensor import DTensor


class Quantised(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        tensor, *rest = arguments
        assert function in (torch.ops.aten.view.default, torch.ops.aten.detach.default), function
        return cls(function(tensor.codes, *rest), tensor.scale)


class QuantisedMomentum(torch.optim.Optimizer):
    """Quantises a rank's part of a weight's state only if that has an even number of rows."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    @torch.no_grad()
    def step(self):
        for weight in (p for p in self.param_groups[0]["params"] if p.ndim == 2):
            old = _local(self.state[weight].get("exp_avg", 0))
            new = _local(weight.grad) + (old.codes * old.scale if type(old) is Quantised else old)
            _local(weight).sub_(new)
            if len(new) % 2 == 0:
                scale = new.abs().amax(1, keepdim=True) / 127
                new = Quantised((new / scale).to(torch.int8), scale)
            if isinstance(weight, DTensor):
                layout = {"shape": weight.shape, "stride": weight.stride()}
                new = DTensor.from_local(new, weight.device_mesh, weight.placements, **layout)
            self.state[weight]["exp_avg"] = new


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

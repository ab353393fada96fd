"""The functions of native/device.cpp, which no dispatch mode of the program under test sees."""

import torch


def __getattr__(name):
    op = getattr(torch.ops.sim, name).default

    def call(*arguments):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return op(*arguments)

    globals()[name] = call
    return call

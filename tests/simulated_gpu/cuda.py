"""The parts of `torch.cuda` that the CPU build lacks. The rest of it is torch's own."""

import functools
import os
from types import SimpleNamespace

import torch

from tests.simulated_gpu import CARDS, device, graphs, kernels, visible_cards, waits

CARD = CARDS[os.environ["CM_SIMULATED_GPU"]]
_TOTAL = int(float(os.environ.get("CM_SIMULATED_GB") or CARD.gib) * 2**30)
_VISIBLE = visible_cards()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity or {"device": torch.device("cuda", _index(device))})

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def install():
    device.show_cards(len(_VISIBLE))
    device.limit_memory(_TOTAL)
    cuda = vars(torch.cuda)
    cuda.update(_cards() | _memory() | _streams(), _initialized=True)
    cuda["default_generators"] = tuple(map(device.generator, range(len(_VISIBLE))))
    torch.cuda.random._lazy_init = cuda["_lazy_init"]
    torch.cuda.random.current_device = cuda["current_device"]
    torch.cuda.random.device_count = cuda["device_count"]
    torch._C._host_emptyCache = lambda: None
    torch._C._cuda_isCurrentStreamCapturing = lambda: device.is_capturing()
    torch.backends.cuda.SDPAParams = lambda query, key, value, mask, *_: (query, mask)
    torch.backends.cuda.can_use_flash_attention = lambda params: kernels.flash_can_run(*params)
    _extend_storages()
    _compile_without_triton()


def _index(card=None):
    index = card if card is None or isinstance(card, int) else torch.device(card).index
    return device.current_card() if index is None else index


def _cards():
    def exchange(index):
        if index < 0:
            return -1
        old = device.current_card()
        device.set_card(index)
        return old

    def properties(device=None):
        return SimpleNamespace(
            name=CARD.name,
            uuid=f"GPU-{_VISIBLE[_index(device)]}",
            major=CARD.capability[0],
            minor=CARD.capability[1],
            total_memory=_TOTAL,
            multi_processor_count=CARD.processors,
        )

    # Each is a function of its own, since Dynamo's tables refuse one under two names.
    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: len(_VISIBLE),
        "current_device": lambda: device.current_card(),
        "set_device": lambda card: device.set_card(_index(card)),
        "_exchange_device": exchange,
        "_maybe_exchange_device": lambda index: exchange(index),
        "get_device_properties": properties,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90"],
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or CARD.capability >= (8, 0)
        ),
    }


def _memory():
    def read(name, card):
        books = device.memory()
        return books[name] if books["card"] == _index(card) else 0

    def free_and_total(card=None):
        device.claim(_index(card))  # it opens a context there
        return _TOTAL - read("reserved", card), _TOTAL

    def set_fraction(fraction, card=None):
        device.limit_memory(int(fraction * _TOTAL))

    return {
        "memory_allocated": lambda device=None: read("allocated", device),
        "max_memory_allocated": lambda device=None: read("max_allocated", device),
        "memory_reserved": lambda device=None: read("reserved", device),
        "max_memory_reserved": lambda device=None: read("max_reserved", device),
        "reset_peak_memory_stats": lambda card=None: device.reset_peaks(),
        "mem_get_info": free_and_total,
        "set_per_process_memory_fraction": set_fraction,
        "empty_cache": lambda: None,
    }


def _streams():
    def stream(number, index):
        kind = int(torch._C._autograd.DeviceType.CUDA)
        return Stream(stream_id=number, device_index=index, device_type=kind)

    def current_stream(device=None):
        return stream(torch.accelerator.current_stream(_index(device)).stream_id, _index(device))

    return {
        "Stream": Stream,
        "Event": Event,
        "current_stream": current_stream,
        "default_stream": lambda device=None: stream(0, _index(device)),
        "set_stream": lambda stream: torch.accelerator.set_stream(stream),
        "synchronize": lambda device=None: waits.wait("synchronize"),
        "set_sync_debug_mode": waits.set_sync_debug_mode,
        "CUDAGraph": graphs.CUDAGraph,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: device.is_capturing(),
    }


def _extend_storages():
    """FSDP resizes storages, `deepcopy` clones them and `torch.load` moves them."""
    storage = torch.UntypedStorage
    resize, clone, to = storage.resize_, storage.clone, storage.to

    def as_bytes(self):
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self)

    def resize_(self, size):
        return device.resize_storage(self, size) or self if self.is_cuda else resize(self, size)

    def moved(self, *, device, non_blocking=False):
        if torch.device(device).type != "cuda":
            return to(self, device=device, non_blocking=non_blocking)
        return as_bytes(self).to(device).untyped_storage()

    storage.resize_, storage.to = resize_, moved
    storage.clone = lambda s: as_bytes(s).clone().untyped_storage() if s.is_cuda else clone(s)


def _compile_without_triton():
    """Dynamo and AOTAutograd trace as they would for a GPU, but no kernels are generated."""
    compile_ = torch.compile

    @functools.wraps(compile_)
    def traced(*arguments, backend=None, mode=None, options=None, **others):
        return compile_(*arguments, backend="aot_eager", **others)

    torch.compile = traced

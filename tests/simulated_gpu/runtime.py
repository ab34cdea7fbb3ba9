"""What `torch.cuda` and `torch.distributed` say and do on a machine with two H100s."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simulated_gpu.native import library, report


class _CudaDeviceProperties(SimpleNamespace):
    """The compiler takes an instance of torch's class of this name for a constant."""


H100 = _CudaDeviceProperties(
    name="simulated H100",
    gcnArchName="simulated H100",
    major=9,
    minor=0,
    total_memory=85_000_000_000,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
)


def _nothing(*_, **__):
    pass


def _always(value):
    return lambda *_, **__: value


def synchronize(*_):
    library.use_device()
    report("wait", "synchronize")
    if library.are_waits_forbidden():
        raise RuntimeError("called a synchronizing CUDA operation: synchronize")


def set_device(device):
    if (index := device if isinstance(device, int) else torch.device(device or "cuda").index) is not None:
        library.set_device(index)


@contextmanager
def on_device(device):
    before = library.get_device()
    set_device(device)
    try:
        yield
    finally:
        library.set_device(before)


class Event:
    __init__ = record = wait = _nothing
    query, synchronize = _always(True), synchronize


class Stream(torch.Stream):
    def __new__(cls, *_, **__):
        return super().__new__(cls, stream_id=0, device_index=library.get_device(), device_type=1)

    __init__ = wait_stream = wait_event = _nothing
    record_event, synchronize = _always(Event()), synchronize


class CUDAGraph:
    launches = None

    def replay(self):
        library.replay(self.launches)

    def __del__(self):
        library.delete_graph(self.launches)


@contextmanager
def capturing(graph, **_):
    graph.launches = library.begin_capture()
    try:
        yield
    finally:
        library.end_capture()


_WITHOUT_EFFECT = (
    *("init", "_lazy_init", "empty_cache", "reset_peak_memory_stats"),
    *("manual_seed", "manual_seed_all", "set_rng_state"),  # The device draws the CPU's random numbers.
)
_CONSTANTS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "_is_in_bad_fork": False,
    "device_count": library.device_count(),
    "get_device_properties": H100,
    "get_device_name": H100.name,
    "get_device_capability": (H100.major, H100.minor),
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "memory_allocated": 0,
    "max_memory_allocated": 0,
}


def install():
    vars(torch.cuda).update(
        {name: _always(None) for name in _WITHOUT_EFFECT},
        **{name: _always(value) for name, value in _CONSTANTS.items()},
        _CudaDeviceProperties=_CudaDeviceProperties,
        current_device=lambda: library.get_device(),
        set_device=set_device,
        device=type("device", (), {"__new__": lambda _, device: on_device(device)}),
        synchronize=synchronize,
        set_sync_debug_mode=lambda mode: library.forbid_waits(mode == "error"),
        Event=Event,
        Stream=Stream,
        current_stream=lambda *_, **__: Stream(),
        default_stream=lambda *_, **__: Stream(),
        stream=lambda _: nullcontext(),
        CUDAGraph=CUDAGraph,
        graph=capturing,
        is_current_stream_capturing=lambda: library.is_capturing(),
    )
    torch._C._cuda_clearCublasWorkspaces = _nothing
    _mend_storages()
    _send_nccl_through_gloo()


def _mend_storages():
    """The CPU build cannot make or resize a bare storage on CUDA, as deepcopy and FSDP do."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def cloned(storage):
        if not storage.is_cuda:
            return clone(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.clone().untyped_storage()

    torch.UntypedStorage.clone = cloned
    torch.UntypedStorage.resize_ = lambda storage, size: storage if storage.is_cuda else resize(storage, size)


def _send_nccl_through_gloo():
    join = dist.init_process_group

    def join_by_gloo(backend, *arguments, device_id=None, **options):
        join(backend.replace("nccl", "gloo"), *arguments, **options)

    dist.init_process_group = join_by_gloo
    # On some passes DDP waits for the events that timed the one before.
    dist.Logger.set_runtime_stats_and_log = _nothing

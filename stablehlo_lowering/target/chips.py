"""Each chip that we compile for, described whole.

The simulator shares these figures. Its files, which docs/simulator.md lists, cite their sources.
"""

from dataclasses import dataclass, replace

# These hold for every chip here, so code may use them with no target at hand.
BLOCK_BYTES = 32  # The on-chip buffer is addressed in blocks.
BURST_BYTES = 192  # Starting a contiguous run in device memory takes as long as writing so much.
COPY_ALIGNMENT = 64  # CANN copies only between such addresses.
CAST_CYCLES = 1.3  # For one repeat of the vector unit.
CUBE_SIDE = 16  # The cube multiplies square matrices with this side.
LONGEST_ROW = 65535  # Elements, in a matrix that the cube loads from where it lies.
SORT_RUN = 32  # The sort unit starts from runs of this length.

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Host:
    """How long the host takes to submit work. The first three were measured under a profiler."""

    launch_seconds: float = 5.7e-6  # For one of our kernels. Assumed for a copy too.
    library_seconds: float = 16e-6  # For `aclnnMatmul`. Assumed for other calls and collectives.
    attention_seconds: float = 25e-6  # The slowest of 22 to 25 us.
    event_seconds: float = 5.7e-6  # To make one stream follow another. Assumed to be a launch's.
    replay_seconds: float = 16e-6  # For a graph. Assumed to be a library call's.
    wait_seconds: float = 20e-6  # To notice that the device is idle, and read a word. Assumed.


HOST = Host()


@dataclass(frozen=True)
class VectorCore:
    """Rates are in bytes a second. An instruction repeats until it has covered its tile."""

    buffer_bytes: int
    load_rate: float
    store_rate: float
    lanes: int  # Of f32, in one repeat.
    call_cycles: int  # To start and drain an instruction.
    shuffle_cycles: int  # For one repeat.
    compress_cycles: int  # For one repeat.
    row_total_cycles: int  # For each row that is reduced along its length.
    sort_cycles: float  # For each element.
    merge_cycles: float  # For each element, in each round of four-way merges.


@dataclass(frozen=True)
class CubeCore:
    """Rates are in bytes a second."""

    vector_cores: int  # That go with it.
    factor_bytes: int  # Its L1 buffer.
    sum_bytes: int  # Its L0C buffer.
    load_rate: float
    store_rate: float
    miss_rate: float  # Of loads that miss the L2 cache.
    memory_share: float  # Of the memory's rate for vector cores, which all cube cores reach.
    cache_read_bytes: int  # Its share of the L2 cache's traffic, in a cycle.
    cache_write_bytes: int


@dataclass(frozen=True)
class Links:
    """What joins devices. Rates are in bytes a second, in each direction.

    Links join the devices of a supernode, and the network joins supernodes. Without switches a
    supernode is one server, in which each pair of devices has a link.
    """

    server_devices: int
    supernode_servers: int
    switched: int  # How many links each device has to the supernode's switches.
    rate: float  # Of one link.
    network_rate: float  # Of each device's own port.
    call_seconds: float  # To start a collective.
    peer_seconds: float  # For each peer that a step within a server waits for.
    step_seconds: float  # For each step between servers.
    staging_share: float  # Of the memory's peak rate, for the copy into HCCL's buffer.


@dataclass(frozen=True, eq=False)
class Chip:
    """Rates are in bytes a second."""

    vector_cores: int
    clock_hz: float
    memory_bytes: int
    memory_rate: float  # At its peak.
    read_share: float  # Of that rate, which reads sustain.
    write_share: float
    cache_bytes: int  # The L2 cache, which all cores share.
    vector: VectorCore
    cube: CubeCore
    launch_seconds: float  # On all cores.
    lone_launch_seconds: float  # On one.
    gap_seconds: float  # Between two queued launches.
    latency_seconds: float  # Of one DMA, and of one scalar read of device memory.
    host_seconds: float  # To start a copy to or from the host.
    host_rate: float
    links: Links
    compiled_as: str | None = None  # A chip with the same cores, if Huawei's compiler lacks it.
    assumptions: tuple[str, ...] = ()  # What an estimate says of figures that are not published.


_910B2 = Chip(
    vector_cores=48,
    clock_hz=1.8e9,
    memory_bytes=64 * _GIB,
    memory_rate=1.8e12,
    read_share=0.88,
    write_share=0.66,
    cache_bytes=192 * _MIB,
    vector=VectorCore(
        buffer_bytes=192 * _KIB,
        load_rate=101 * _GIB,
        store_rate=188 * _GIB,
        lanes=64,
        call_cycles=32,
        shuffle_cycles=10,
        compress_cycles=14,
        row_total_cycles=7,
        sort_cycles=3.6,
        merge_cycles=78 / 128,
    ),
    cube=CubeCore(
        vector_cores=2,
        factor_bytes=512 * _KIB,
        sum_bytes=128 * _KIB,
        load_rate=135 * _GIB,
        store_rate=70 * _GIB,
        miss_rate=72e9,
        memory_share=0.93,
        cache_read_bytes=110,
        cache_write_bytes=86,
    ),
    launch_seconds=3e-6,
    lone_launch_seconds=1.5e-6,
    gap_seconds=1e-6,
    latency_seconds=120e-9,
    host_seconds=10e-6,
    host_rate=27.2e9,
    links=Links(
        server_devices=8,
        supernode_servers=1,
        switched=0,
        # HCCL chooses its algorithms by these three. The network's is 80% of 200 Gbit/s.
        rate=18.3 * _GIB,
        network_rate=20e9,
        step_seconds=60e-6,
        # Fitted to times in Ascend/msinsight and xiaowanCN/aiconfigurator-npu.
        call_seconds=32e-6,
        peer_seconds=4.5e-6,
        staging_share=2 / 3,
    ),
)
_910B3 = replace(_910B2, vector_cores=40, memory_rate=1.6e12)
_910B4 = replace(
    _910B3, clock_hz=1.5e9, memory_bytes=32 * _GIB, memory_rate=0.8e12, cache_bytes=96 * _MIB
)
# CloudMatrix384 has 48 servers of 8 cards, and a device is one of a card's two dies. Each has
# 196 GB/s to the switches. That this is seven of a 910B's links, with its latencies, is assumed.
_SUPERNODE = replace(_910B2.links, server_devices=16, supernode_servers=48, switched=7)
_910_9372 = replace(
    _910B3,
    links=_SUPERNODE,
    assumptions=(
        "This chip's memory is as fast as a 910B3's.",
        "Its links are as fast as seven of a 910B's.",
    ),
)
_910_9362 = replace(_910_9372, clock_hz=1.5e9, cache_bytes=168 * _MIB)
_910_9381 = replace(_910_9372, vector_cores=48)

# By CANN's names. A memory's rate is published only for the first four. It is assumed to be the
# same in their variants, and a 910B3's in the 910_93 chips.
CHIPS = {
    "Ascend910B1": replace(_910B2, clock_hz=1.85e9),
    "Ascend910B2": _910B2,
    "Ascend910B3": _910B3,
    "Ascend910B4": _910B4,
    "Ascend910B2C": replace(_910B2, assumptions=("This chip's memory is as fast as a 910B2's.",)),
    "Ascend910B4-1": replace(
        _910B4, cache_bytes=168 * _MIB, assumptions=("This chip's memory is as fast as a 910B4's.",)
    ),
    "Ascend910_9362": _910_9362,
    "Ascend910_9363": replace(_910_9362, memory_bytes=32 * _GIB, compiled_as="Ascend910_9362"),
    "Ascend910_9372": _910_9372,
    "Ascend910_9381": _910_9381,
    "Ascend910_9382": _910_9381,
    "Ascend910_9391": replace(_910_9381, clock_hz=1.85e9),
    "Ascend910_9392": replace(_910_9381, clock_hz=1.85e9),
}

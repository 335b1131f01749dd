"""Where a job's devices are: in which server, and in which supernode."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from stablehlo_lowering.target.chips import CHIPS, Links

_MOST_DEVICES = 32768  # HCCL's limit for a job.
_NAME = re.compile(r"(\w+(?:-\d)?):(?:([0-9]{1,9})x)?([0-9]{1,9})x([0-9]{1,9})")


class TopologyError(ValueError):
    """A name describes no cluster that can be built."""


class Seat(NamedTuple):
    """Where a device is in a job. Servers and supernodes are numbered across the whole job."""

    host: int
    process: int
    device: int
    server: int
    supernode: int


def seats_of(homes: Iterable[tuple[int, int]], links: Links) -> list[Seat]:
    """Seats the devices of a job, given the host and the process of each.

    A host's devices fill servers in order. Servers are assumed to fill supernodes in order too.
    """
    seats: list[Seat] = []
    seated: Counter[int] = Counter()
    servers: dict[tuple[int, int], int] = {}
    for device, (host, process) in enumerate(homes):
        server = servers.setdefault((host, seated[host] // links.server_devices), len(servers))
        seated[host] += 1
        seats.append(Seat(host, process, device, server, server // links.supernode_servers))
    return seats


class Topology(NamedTuple):
    """A cluster that is only described. Each server is a host, and runs one process."""

    soc: str
    seats: list[Seat]

    @staticmethod
    def named(name: str) -> Topology:
        """Reads a name such as "Ascend910B2:32x8"."""
        if not (match := _NAME.fullmatch(name)):
            raise _refusal(name, "it has none of the forms")
        soc, supernodes, servers, devices = match.groups()
        if soc not in CHIPS:
            raise _refusal(name, f"the chip {soc} is unknown")
        links, servers, devices = CHIPS[soc].links, int(servers), int(devices)
        if not 1 <= devices <= links.server_devices:
            raise _refusal(name, f"a server has 1 to {links.server_devices} devices")
        if supernodes is not None:
            if not links.switched:
                raise _refusal(name, f"the {soc} has no supernodes")
            if not 1 <= servers <= links.supernode_servers:
                raise _refusal(name, f"a supernode has 1 to {links.supernode_servers} servers")
            links, servers = replace(links, supernode_servers=servers), servers * int(supernodes)
        if not 1 <= servers * devices <= _MOST_DEVICES:
            raise _refusal(name, f"a job has 1 to {_MOST_DEVICES:,} devices")
        homes = ((server, server) for server in range(servers) for _ in range(devices))
        return Topology(soc, seats_of(homes, links))


def _refusal(name: str, reason: str) -> TopologyError:
    return TopologyError(
        f"There is no npu topology {name[:80]!r}: {reason}. The forms are CHIP:SERVERSxDEVICES,"
        " such as Ascend910B2:32x8, and for 910_93 chips also CHIP:SUPERNODESxSERVERSxDEVICES,"
        f" such as Ascend910_9382:2x24x16. The chips are {', '.join(CHIPS)}"
    )

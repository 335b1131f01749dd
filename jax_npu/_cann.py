"""Finds Ascend cards, and CANN as its `set_env.sh` lays it out."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

DEVICE_FILES = Path("/dev")
DEFAULT_ROOTS = (
    "/usr/local/Ascend/cann",
    "/usr/local/Ascend/ascend-toolkit/latest",
    "~/Ascend/cann",
    "~/Ascend/ascend-toolkit/latest",
)

# Our kernels name the device library to link, which the `hivmc` of 8.5 cannot be told.
SUPPORTED_VERSIONS = "9.1, or another 9.x"
_OLDEST, _TOO_NEW = (9, 0), (10, 0)

REMEDY = (
    f"Install the CANN toolkit and its operator package ({SUPPORTED_VERSIONS}) and source its"
    " set_env.sh, or set JAX_NPU_RUNTIME=simulator."
)

# In the order in which they are searched for each symbol.
_LIBRARIES = (
    "libacl_rt.so",
    "libascendcl.so",
    "libnnopbase.so",
    "libhccl.so",
    "libopapi_*.so",
    "libopapi.so",
    "libaclnn_*.so",
    "libms_tools_ext.so",
)
_VERSION_FILES = (
    "*-linux/ascend_toolkit_install.info",
    "share/info/runtime/version.info",
    "runtime/version.info",
)


@dataclass(frozen=True)
class Installation:
    root: Path
    version: str
    libraries: tuple[Path, ...]


def cards() -> list[Path]:
    """The driver's device files, whether or not CANN is installed."""
    return sorted(DEVICE_FILES.glob("davinci[0-9]*"))


def cards_are_hidden() -> bool:
    """Whether ASCEND_RT_VISIBLE_DEVICES, which CANN itself applies, names no card."""
    return not os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0")[:1].isdecimal()


def find_installation() -> Installation:
    named = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    roots = [Path(os.path.expanduser(root)) for root in ([named] if named else DEFAULT_ROOTS)]
    for root in roots:
        libraries = [path for name in _LIBRARIES for path in sorted((root / "lib64").glob(name))]
        if libraries:
            return Installation(root.absolute(), _supported_version(root), tuple(libraries))
    raise RuntimeError(f"CANN was not found in {' or '.join(map(str, roots))}. {REMEDY}")


def _supported_version(root: Path) -> str:
    for path in (path for pattern in _VERSION_FILES for path in root.glob(pattern)):
        text = path.read_text(errors="replace")
        if found := re.search(r"(?im)^version=((\d+)\.(\d+)\S*)", text):
            if not _OLDEST <= (int(found[2]), int(found[3])) < _TOO_NEW:
                raise RuntimeError(f"CANN {found[1]} at {root} is not supported. {REMEDY}")
            return found[1]
    raise RuntimeError(
        f"CANN at {root} does not say which release it is: none of {', '.join(_VERSION_FILES)}"
        f" has a line such as version=9.1.0. {REMEDY}"
    )

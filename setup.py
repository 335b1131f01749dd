"""Builds the two shared objects: the PJRT plugin and the simulator.

    python setup.py build_ext --inplace [--only plugin|simulator]

CXX, CXXFLAGS and LDFLAGS are honoured. Only changed files are compiled again, several builds may
run at once, and a process that has a library loaded is not disturbed when it is replaced.
"""

import fcntl
import hashlib
import os
import shlex
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Unless the variable is set, setuptools uses the flags that Python was built with.
USER_FLAGS = shlex.split(os.environ.setdefault("CXXFLAGS", ""))
COMMON_FLAGS = ["-std=c++17", "-I.", "-MMD", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
# The chip rounds after every operation, and has neither errno nor floating-point traps.
SIMULATOR_FLAGS = [
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wno-psabi",  # Vectors never cross from one file to another.
    "-fno-trapping-math",
    "-fno-strict-aliasing",  # Device memory is bytes, read as any type.
]


def sources(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).rglob("*.cc")))


PLUGIN = Pybind11Extension(
    "pjrt_plugin._plugin",
    sources("pjrt_plugin"),
    extra_compile_args=[*COMMON_FLAGS, "-O2", *USER_FLAGS],
    extra_link_args=["-pthread", "-ldl"],
)
SIMULATOR = Extension(
    "ascend_simulator.libascend_simulator",
    sources("ascend_simulator"),
    extra_compile_args=[*COMMON_FLAGS, *SIMULATOR_FLAGS, *USER_FLAGS],
    extra_link_args=["-pthread", "-ldl", "-Wl,-Bsymbolic"],
)
EXTENSIONS = {"plugin": PLUGIN, "simulator": SIMULATOR}


def is_stale(object_file: str, source: str) -> bool:
    """pybind11's own test ignores headers. `-MMD` lists them, with the source, in a `.d` file."""
    try:
        rule = Path(object_file).with_suffix(".d").read_text().replace("\\\n", " ")
        return max(map(os.path.getmtime, shlex.split(rule)[1:])) >= os.path.getmtime(object_file)
    except FileNotFoundError:
        return True


class BuildLibraries(build_ext):
    user_options = [  # noqa: RUF012
        *build_ext.user_options,
        ("only=", None, f"build one of: {', '.join(EXTENSIONS)}"),
    ]
    only: str | None = None

    def get_ext_filename(self, fullname: str) -> str:
        if SIMULATOR.name.endswith(fullname):  # A plain C library, for any Python or none.
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def run(self) -> None:
        if self.only:
            self.extensions = [EXTENSIONS[self.only]]
        compiling = ParallelCompile(default=len(os.sched_getaffinity(0)))
        if not self.force:
            compiling.needs_recompile = is_stale
        self.force = True  # setuptools would skip a library whose headers or flags have changed.
        Path("build").mkdir(exist_ok=True)
        with open("build/lock", "w") as lock, compiling:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super().run()

    def build_extension(self, ext: Extension) -> None:
        """Keeps object files in a folder for each set of flags, which pip's builds share."""
        inputs = os.environ.get("CXX"), self.get_ext_filename(ext.name), ext.extra_compile_args
        self.build_temp = f"build/objects/{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
        super().build_extension(ext)


setup(ext_modules=list(EXTENSIONS.values()), cmdclass={"build_ext": BuildLibraries})

"""Builds the two shared objects: the PJRT plugin and the simulator.

    python setup.py build_ext --inplace [--only plugin|simulator]

CXX, CXXFLAGS and LDFLAGS are honoured. Only changed files are compiled again, several builds may
run at once, and a process that has a library loaded is not disturbed when it is replaced.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CXX = shlex.split(os.environ.get("CXX", "g++"))
COMMON_FLAGS = ["-std=c++17", "-I.", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]


def sources(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).rglob("*.cc")))


PLUGIN = Extension(
    "pjrt_plugin._plugin",
    sources("pjrt_plugin"),
    extra_compile_args=[
        "-O2",
        f"-isystem{pybind11.get_include()}",
        f"-isystem{sysconfig.get_path('include')}",
    ],
)
SIMULATOR = Extension(
    "ascend_simulator.libascend_simulator",
    sources("ascend_simulator"),
    # The chip rounds after every operation, and has neither errno nor floating-point traps.
    extra_compile_args=[
        "-O3",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-Wno-psabi",  # Vectors never cross from one file to another.
        "-fno-trapping-math",
        "-fno-strict-aliasing",  # Device memory is bytes, read as any type.
    ],
    extra_link_args=["-Wl,-Bsymbolic"],
)
EXTENSIONS = {"plugin": PLUGIN, "simulator": SIMULATOR}


def run(command: list[str | Path]) -> None:
    if subprocess.run(command, check=False).returncode:
        raise CompileError(f"failed: {shlex.join(map(str, command))}")


def is_current(target: Path) -> bool:
    """Whether `target` is newer than every file that its dependency file names."""
    try:
        rule = target.with_suffix(".d").read_text().replace("\\\n", " ")
        built = target.stat().st_mtime_ns
        return all(os.stat(name).st_mtime_ns < built for name in shlex.split(rule)[1:])
    except FileNotFoundError:
        return False


def compile_object(compiler: list[str], source: str, target: Path) -> None:
    print(f"compiling {source}", flush=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    started = time.time_ns()
    run([*compiler, "-MMD", "-c", source, "-o", target])
    # Dated from the start, so that an edit made meanwhile is not missed.
    os.utime(target, ns=(started, started))


def install(source: Path, target: Path) -> None:
    """Replaces `target` in one step, which leaves its old contents to those who mapped them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f".{os.getpid()}.{target.name}")
    shutil.copy2(source, staged)
    staged.replace(target)


class BuildLibraries(build_ext):
    user_options = [  # noqa: RUF012
        *build_ext.user_options,
        ("only=", None, f"build one of: {', '.join(EXTENSIONS)}"),
    ]

    def initialize_options(self) -> None:
        super().initialize_options()
        self.only: str | None = None

    def get_ext_filename(self, fullname: str) -> str:
        if SIMULATOR.name.endswith(fullname):  # A plain C library, for any Python or none.
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def run(self) -> None:
        for extension in [EXTENSIONS[self.only]] if self.only else self.extensions:
            self.build_extension(extension)

    def build_extension(self, ext: Extension) -> None:
        compiler = [*CXX, *COMMON_FLAGS, *ext.extra_compile_args]
        compiler += shlex.split(os.environ.get("CXXFLAGS", ""))
        link_flags = [*ext.extra_link_args, "-ldl", *shlex.split(os.environ.get("LDFLAGS", ""))]
        folder = Path("build", "objects", digest(compiler))
        folder.mkdir(parents=True, exist_ok=True)
        objects = {source: folder / Path(source).with_suffix(".o") for source in ext.sources}

        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                jobs = [
                    pool.submit(compile_object, compiler, str(source), target)
                    for source, target in objects.items()
                    if self.force or not is_current(target)
                ]
            for job in jobs:
                job.result()

            stamps = [f"{path} {path.stat().st_mtime_ns}" for path in objects.values()]
            library = folder / f"{digest(stamps + link_flags)}.so"
            if not library.exists():
                for stale in folder.glob("*.so"):
                    stale.unlink()
                linked = folder / "linked"
                run([*compiler, "-shared", *objects.values(), *link_flags, "-o", linked])
                linked.replace(library)
            install(library, Path(self.get_ext_fullpath(ext.name)))


def digest(words: list[str]) -> str:
    return hashlib.sha256(shlex.join(words).encode()).hexdigest()[:12]


setup(ext_modules=list(EXTENSIONS.values()), cmdclass={"build_ext": BuildLibraries})

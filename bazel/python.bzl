"""The headers of $PYTHON (or python3), and of the pybind11 that is installed for it."""

_FOLDERS = "import pybind11, sysconfig; print(sysconfig.get_path('include')); print(pybind11.get_include())"

_BUILD = """
cc_library(
    name = "headers",
    hdrs = glob(["python/**/*.h", "pybind11/**/*.h"]),
    includes = ["pybind11", "python"],
    visibility = ["//visibility:public"],
)
"""

def _python_headers(repository):
    found = repository.execute([repository.os.environ.get("PYTHON", "python3"), "-c", _FOLDERS])
    if found.return_code:
        fail("Set PYTHON to an interpreter that has pybind11:\n" + found.stderr)
    python, pybind11 = found.stdout.splitlines()
    repository.symlink(python, "python")
    repository.symlink(pybind11, "pybind11")
    repository.file("BUILD", _BUILD)

python_headers = repository_rule(_python_headers, environ = ["PYTHON"], local = True)

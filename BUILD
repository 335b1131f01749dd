# The same two shared objects that setup.py builds, and the C++ tests.

COMMON_FLAGS = [
    "-std=c++17",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
]

SIMULATOR_FLAGS = COMMON_FLAGS + [
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-trapping-math",
    "-Wno-psabi",
]

SYSTEM_LIBRARIES = [
    "-ldl",
    "-pthread",
]

cc_library(
    name = "simulator",
    srcs = glob(["ascend_simulator/**/*.cc"]),
    hdrs = glob(["ascend_simulator/**/*.h"]),
    copts = SIMULATOR_FLAGS,
    linkopts = SYSTEM_LIBRARIES,
    linkstatic = True,
    alwayslink = True,
)

cc_binary(
    name = "libascend_simulator.so",
    linkopts = ["-Wl,-Bsymbolic"],
    linkshared = True,
    deps = [":simulator"],
)

# The PJRT C API and the runtime, which know nothing of Python.
cc_library(
    name = "plugin",
    srcs = glob(
        ["pjrt_plugin/**/*.cc"],
        exclude = ["pjrt_plugin/python/**"],
    ),
    hdrs = glob(
        ["pjrt_plugin/**/*.h"],
        exclude = ["pjrt_plugin/python/**"],
    ),
    copts = COMMON_FLAGS,
    linkopts = SYSTEM_LIBRARIES,
    linkstatic = True,
    alwayslink = True,
)

cc_binary(
    name = "_plugin.so",
    srcs = glob([
        "pjrt_plugin/python/*.cc",
        "pjrt_plugin/python/*.h",
    ]),
    copts = COMMON_FLAGS,
    linkshared = True,
    deps = [
        ":plugin",
        "@python//:headers",
    ],
)

[
    cc_test(
        name = source[:-len(".cc")],
        srcs = [source] + glob([folder + "/**/*.h"]),
        copts = flags,
        deps = [library],
    )
    for folder, library, flags in [
        ("tests/ascend_simulator", ":simulator", SIMULATOR_FLAGS),
        ("tests/pjrt_plugin", ":plugin", COMMON_FLAGS),
    ]
    for source in glob([folder + "/**/*_test.cc"])
]

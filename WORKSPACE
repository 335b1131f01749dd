workspace(name = "jax_npu")

load("//bazel:python.bzl", "python_headers")

python_headers(name = "python")

# Bazel would download these three for its own use. With stand-ins, a build needs no network.
local_repository(
    name = "rules_cc",
    path = "bazel/rules_cc",
)

local_repository(
    name = "rules_java",
    path = "bazel/rules_java",
)

local_repository(
    name = "remote_coverage_tools",
    path = "bazel/coverage",
)

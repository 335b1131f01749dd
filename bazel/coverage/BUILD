# Every cc_test depends on these, though only `bazel coverage` would run them.
package(default_visibility = ["//visibility:public"])

filegroup(name = "coverage_report_generator")

filegroup(name = "lcov_merger")

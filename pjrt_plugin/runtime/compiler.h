// The runtime's view of the compiler, which the Python module provides.
#ifndef PJRT_PLUGIN_RUNTIME_COMPILER_H_
#define PJRT_PLUGIN_RUNTIME_COMPILER_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "pjrt_plugin/error.h"
#include "pjrt_plugin/runtime/process.h"
#include "pjrt_plugin/runtime/program.h"

namespace npu {

class Cluster;

// A program and the devices that it is for.
struct Compilation {
  virtual ~Compilation() = default;
  virtual std::string Serialize() const = 0;

  Program program;
  std::vector<int> device_ids;    // By partition.
  std::string device_assignment;  // The same as a serialised DeviceAssignmentProto.
  std::string options;            // A serialised CompileOptionsProto.
  std::string fingerprint;
  int64_t serial_number = 0;
  std::string memory_report;  // For when a run cannot get its memory.
};

// A cluster that need not be there.
struct TopologyOutline {
  std::string soc;
  std::string version;
  std::vector<int> processes;  // By device.
};

class Compiler {
 public:
  virtual ~Compiler() = default;
  virtual std::shared_ptr<const Compilation> Compile(std::string_view code,
                                                     std::string_view options,
                                                     const Cluster& cluster) = 0;
  // Empty `options` mean those that it was compiled with.
  virtual std::shared_ptr<const Compilation> Deserialize(std::string_view bytes,
                                                         std::string_view options) = 0;

  // `topology` is a name such as "Ascend910B2:32x8". These two work without the runtime.
  virtual TopologyOutline Outline(const std::string& topology) = 0;
  virtual std::shared_ptr<const Compilation> CompileForTopology(std::string_view code,
                                                                std::string_view options,
                                                                const std::string& topology) = 0;

  static Compiler& Installed() {
    process::ThrowIfForked();
    if (installed != nullptr) return *installed;
    throw Error(Code::kFailedPrecondition, "This plugin must be started by the jax_npu package");
  }

  // Set before the first client or topology is made, and never destroyed.
  static inline Compiler* installed = nullptr;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_COMPILER_H_

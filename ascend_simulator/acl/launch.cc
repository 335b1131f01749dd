// Loads kernel binaries and launches them.

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/acl/memory.h"
#include "ascend_simulator/acl/stream.h"
#include "ascend_simulator/core/kernel.h"

namespace ascend_simulator {
namespace {

constexpr uint32_t kMaxBlocks = 65535;

struct Function {
  static constexpr const char* kKind = "function";
  static constexpr int kBadHandle = ACL_ERROR_RT_INVALID_HANDLE;

  Function(const Device& device, const void* binary, size_t size)
      : device(device), kernel(binary, size) {}

  const Device& device;
  const Kernel kernel;
};

struct LoadedBinary {
  static constexpr const char* kKind = "binary";
  static constexpr int kBadHandle = ACL_ERROR_RT_INVALID_HANDLE;

  Function* entry;
};

// The memory that a kernel's blocks touch, on whichever threads they run.
class Footprint {
 public:
  void Add(uintptr_t begin, size_t size, bool is_write) {
    std::lock_guard lock(mutex_);
    Spans& spans = spans_[is_write];
    if (!spans.empty() && spans.back().first <= begin && begin <= spans.back().second) {
      spans.back().second = std::max(spans.back().second, begin + size);
    } else {
      spans.emplace_back(begin, begin + size);
    }
  }

  // Spans that meet are reported as one.
  void Report(const char* kernel) {
    for (const bool is_write : {false, true}) {
      Spans& spans = spans_[is_write];
      std::sort(spans.begin(), spans.end());
      for (auto span = spans.begin(); span != spans.end();) {
        auto [begin, end] = *span;
        for (; span != spans.end() && span->first <= end; ++span) end = std::max(end, span->second);
        Touch({reinterpret_cast<const void*>(begin), end - begin}, is_write, kernel);
      }
    }
  }

 private:
  using Spans = std::vector<std::pair<uintptr_t, uintptr_t>>;

  std::mutex mutex_;
  Spans spans_[2];  // Read, then written.
};

// The magic number tells CANN which cores to start, so a wrong one would run nothing or hang.
void CheckOptions(const aclrtBinaryLoadOptions& options, const Kernel& kernel) {
  const uint32_t magic =
      kernel.uses_cube() ? ACL_RT_BINARY_MAGIC_ELF_AICORE : ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE;
  for (size_t i = 0; i < options.numOpt; ++i) {
    const aclrtBinaryLoadOption& option = (&Pointee(options.options))[i];
    Require(option.type != ACL_RT_BINARY_LOAD_OPT_MAGIC || option.value.magic == magic,
            ACL_ERROR_RT_PARAM_INVALID, "the magic number is not that of ", kernel.name(),
            "'s kind of core");
  }
}

}  // namespace

ASCEND_EXPORT aclError aclrtBinaryLoadFromData(const void* data, size_t size,
                                               const aclrtBinaryLoadOptions* options,
                                               aclrtBinHandle* handle) {
  return Enter(kAcl, __func__, [&] {
    const Device& device = CurrentDevice();
    aclrtBinHandle& loaded = Pointee(handle);
    Require(data && size, ACL_ERROR_RT_PARAM_INVALID, "the binary is empty");
    Require(!Strikes(InjectedFault::kOutOfMemory), ACL_ERROR_RT_MEMORY_ALLOCATION,
            "out of memory (injected)");
    try {
      auto function = std::make_shared<Function>(device, data, size);
      if (options) CheckOptions(*options, function->kernel);
      Function* entry = Handles<Function>::Add(std::move(function));
      loaded = Handles<LoadedBinary>::Add(std::make_shared<LoadedBinary>(LoadedBinary{entry}));
    } catch (const InvalidBinary& error) {
      Refuse(ACL_ERROR_RT_PARAM_INVALID, error.what());
    }
  });
}

ASCEND_EXPORT aclError aclrtBinaryGetFunction(const aclrtBinHandle binary, const char* name,
                                              aclrtFuncHandle* function) {
  return Enter(kAcl, __func__, [&] {
    Function* entry = Handles<LoadedBinary>::Get(binary)->entry;
    Require(entry->kernel.name() == &Pointee(name), ACL_ERROR_RT_PARAM_INVALID, "the binary holds ",
            entry->kernel.name(), ", not ", name);
    Pointee(function) = entry;
  });
}

ASCEND_EXPORT aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function_handle,
                                                     uint32_t blocks, aclrtStream stream_handle,
                                                     aclrtLaunchKernelCfg* config, void* host_args,
                                                     size_t args_size,
                                                     aclrtPlaceHolderInfo* /*placeholders*/,
                                                     size_t placeholder_count) {
  return Enter(kAcl, __func__, [&] {
    const auto stream = Stream::InCurrentContext(stream_handle);
    const Function* function = Handles<Function>::Get(function_handle).get();  // Never unloaded.
    const Kernel& kernel = function->kernel;
    Require(&function->device == &stream->device, ACL_ERROR_RT_PARAM_INVALID, kernel.name(),
            " was loaded on another device");
    Require(!config && placeholder_count == 0, ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "launch attributes and placeholders are not simulated");
    Require(0 < blocks && blocks <= kMaxBlocks, ACL_ERROR_RT_PARAM_INVALID,
            "a launch takes from 1 to ", kMaxBlocks, " blocks, not ", blocks);
    Require(host_args && args_size >= kernel.argument_bytes(), ACL_ERROR_RT_PARAM_INVALID,
            kernel.name(), " takes ", kernel.argument_bytes(), " bytes of arguments, not ",
            args_size);

    if (kernel.is_mixed()) {
      const void* const area = stream->device.hardware_sync_area;
      Require(args_size >= sizeof area && std::memcmp(host_args, &area, sizeof area) == 0,
              ACL_ERROR_RT_PARAM_INVALID, kernel.name(),
              " is mixed, so its first argument must be the hardware sync address");
    }

    const char* begin = static_cast<const char*>(host_args);
    stream->Submit([function, blocks, arguments = std::vector<char>(begin, begin + args_size)] {
      if (Strikes(InjectedFault::kDeviceFault)) {
        throw KernelFault("device fault in " + function->kernel.name() + " (injected)");
      }
      Launch launch;
      launch.blocks = blocks;
      launch.arguments = arguments.data();
      launch.argument_bytes = arguments.size();
      launch.checking = machine.checking;
      launch.chip = machine.chip;
      launch.recent_work = &function->device.recent_work;
      launch.iteration_limit = machine.iteration_limit;
      Footprint footprint;
      if (launch.checking) {
        launch.on_access = [&](uintptr_t begin, size_t size, bool is_write) {
          footprint.Add(begin, size, is_write);
        };
      }
      function->kernel.Run(
          launch, [&](uintptr_t address) { return AllocationAt(function->device, address); });
      footprint.Report(function->kernel.name().c_str());
    });
  });
}

}  // namespace ascend_simulator

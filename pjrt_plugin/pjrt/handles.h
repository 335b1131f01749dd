// What lies behind PJRT's opaque handles.
#ifndef PJRT_PLUGIN_PJRT_HANDLES_H_
#define PJRT_PLUGIN_PJRT_HANDLES_H_

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pjrt_plugin/pjrt/api.h"
#include "pjrt_plugin/runtime/buffer.h"
#include "pjrt_plugin/runtime/cluster.h"
#include "pjrt_plugin/runtime/compiler.h"
#include "pjrt_plugin/runtime/future.h"

namespace npu {
class Executable;
class FrameworkStore;
}  // namespace npu

struct PJRT_Event {
  npu::Future future;
};

struct PJRT_DeviceDescription {
  PJRT_DeviceDescription(int id, int process, std::string kind);

  int id;
  int process;
  std::string kind;
  std::string short_name;
  std::string long_name;
};

struct PJRT_TopologyDescription {
  std::string name;
  std::string version;
  std::deque<PJRT_DeviceDescription> owned_devices;
  std::vector<PJRT_DeviceDescription*> devices;
};

struct PJRT_Memory {
  PJRT_Memory(PJRT_Device* device, npu::Place place, std::string name);

  const PJRT_Memory_FunctionTable* function_table;
  PJRT_Device* device;
  npu::Place place;
  std::string name;
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<void>> user_data;  // What the framework has attached.
};

struct PJRT_Device {
  explicit PJRT_Device(PJRT_DeviceDescription description) : description(std::move(description)) {}

  // Throws for a device of another process.
  npu::Device& Local() const;
  PJRT_Memory* MemoryAt(npu::Place place) const { return memories[static_cast<size_t>(place)]; }

  PJRT_DeviceDescription description;
  npu::Device* local = nullptr;
  std::deque<PJRT_Memory> owned_memories;
  std::vector<PJRT_Memory*> memories;  // The same, in a form that PJRT can read as a list.
};

struct PJRT_Client {
  std::shared_ptr<npu::FrameworkStore> framework_store;  // Null in a job of one process.
  std::shared_ptr<const npu::Cluster> cluster;
  std::string version;
  std::vector<std::unique_ptr<PJRT_Device>> owned_devices;
  std::vector<PJRT_Device*> devices, local_devices;
  std::vector<PJRT_Memory*> local_memories;
};

struct PJRT_Buffer {
  std::unique_ptr<npu::Buffer> buffer;
  PJRT_Device* device;
};

struct PJRT_Layouts_MemoryLayout {
  size_t rank;
};

namespace npu {

// A list of strings, as PJRT wants it.
struct StringList {
  void Add(std::string_view string) {
    starts.push_back(string.data());
    sizes.push_back(string.size());
  }

  void Expose(const char* const*& out_starts, const size_t*& out_sizes, size_t& count) const {
    npu::Expose(starts, out_starts, count);
    out_sizes = sizes.data();
  }

  std::vector<const char*> starts;
  std::vector<size_t> sizes;
};

}  // namespace npu

// Owns the lists that the framework is given views of.
struct PJRT_Executable {
  const npu::Program& program() const { return compilation->program; }

  std::shared_ptr<const npu::Compilation> compilation;
  std::shared_ptr<npu::Executable> loaded;  // Null if it was compiled for a topology.
  std::vector<int> result_types;
  std::vector<int64_t> result_extents;
  std::vector<size_t> result_ranks;
  npu::StringList argument_memories, result_memories, argument_shardings, result_shardings;
  std::vector<PJRT_NamedValue> cost;
  std::deque<PJRT_Layouts_MemoryLayout> layouts;
  std::vector<PJRT_Layouts_MemoryLayout*> argument_layouts, result_layouts;
};

// Bytes that the framework reads and then deletes.
struct PJRT_Bytes {
  template <typename Args>
  static void Hand(std::string bytes, Args& args, PJRT_Bytes*& owner,
                   void (*&deleter)(PJRT_Bytes*)) {
    owner = new PJRT_Bytes{std::move(bytes)};
    deleter = [](PJRT_Bytes* handed) { delete handed; };
    npu::Expose(owner->bytes, args.serialized_bytes, args.serialized_bytes_size);
  }

  std::string bytes;
};

namespace npu {

std::unique_ptr<PJRT_Device> MakeDevice(const Cluster& cluster, int id, bool is_simulated);
PJRT_Executable* MakeExecutable(std::shared_ptr<const Compilation> compilation,
                                std::shared_ptr<Executable> loaded);

}  // namespace npu

#endif  // PJRT_PLUGIN_PJRT_HANDLES_H_

// Clusters that are only described, so that programs can be compiled for them. No device is used.
#include "pjrt_plugin/pjrt/abi/topology.h"

#include <algorithm>
#include <functional>
#include <iterator>

#include "pjrt_plugin/pjrt/handles.h"

struct PJRT_MemoryDescription {
  npu::Place place;
};

namespace npu {
namespace {

PJRT_TopologyDescription* MakeTopology(std::string name) {
  const TopologyOutline outline = Compiler::Installed().Outline(name);
  auto topology = std::make_unique<PJRT_TopologyDescription>();
  topology->name = std::move(name);
  topology->version = outline.version;
  for (const int process : outline.processes) {
    const int id = topology->devices.size();
    topology->devices.push_back(&topology->owned_devices.emplace_back(id, process, outline.soc));
  }
  return topology.release();
}

void CreateTopology(PJRT_TopologyDescription_Create_Args& args) {
  if (args.num_options > 0) {
    const PJRT_NamedValue& option = args.create_options[0];
    throw Error(Code::kInvalidArgument, "An npu topology takes only a name, and no option '" +
                                            std::string(option.name, option.name_size) + "'");
  }
  args.topology = MakeTopology({args.topology_name, args.topology_name_size});
}

// A PjRtTopologyDescriptionProto. Every name is so short that a length takes one byte.
// platform_name (2): "npu"; platform_specific_topology (9) { value (2): name }
std::string Serialized(const std::string& name) {
  const auto field = [](int number, const std::string& bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
  };
  return field(2, "npu") + field(9, field(2, name));
}

void DeserializeTopology(PJRT_TopologyDescription_Deserialize_Args& args) {
  const std::string bytes(args.serialized_topology, args.serialized_topology_size);
  const std::string name = bytes.substr(std::min(Serialized("").size(), bytes.size()));
  if (bytes != Serialized(name)) throw Error(Code::kInvalidArgument, "This is no npu topology");
  args.topology = MakeTopology(name);
}

void BindMemoryDescriptions(Api& api) {
  static constexpr PJRT_MemoryDescription kDevice{Place::kDevice}, kHost{Place::kHost};
  static constexpr const PJRT_MemoryDescription* kMemories[] = {&kDevice, &kHost};
  static PJRT_MemoryDescriptions_Extension extension{
      {},
      Guarded(+[](PJRT_DeviceDescription_MemoryDescriptions_Args& args) {
        args.memory_descriptions = kMemories;
        args.num_memory_descriptions = std::size(kMemories);
        args.default_memory_index = 0;
      }),
      Guarded(+[](PJRT_MemoryDescription_Kind_Args& args) {
        Expose(MemoryKind(args.memory_description->place), args.kind, args.kind_size);
        args.kind_id = static_cast<int>(args.memory_description->place);
      })};
  api.Extend(extension, kPjrtMemoryDescriptionsExtension);
}

}  // namespace

void BindTopology(Api& api) {
  api.Bind(CreateTopology);
  api.Bind(DeserializeTopology);
  api.Bind([](PJRT_TopologyDescription_Destroy_Args& args) { delete args.topology; });
  api.Bind([](PJRT_TopologyDescription_PlatformName_Args& args) {
    Expose(std::string_view("npu"), args.platform_name, args.platform_name_size);
  });
  api.Bind([](PJRT_TopologyDescription_PlatformVersion_Args& args) {
    Expose(args.topology->version, args.platform_version, args.platform_version_size);
  });
  api.Bind([](PJRT_TopologyDescription_GetDeviceDescriptions_Args& args) {
    Expose(args.topology->devices, args.descriptions, args.num_descriptions);
  });
  api.Bind([](PJRT_TopologyDescription_Attributes_Args& args) {
    args.attributes = nullptr;
    args.num_attributes = 0;
  });
  api.Bind([](PJRT_TopologyDescription_Serialize_Args& args) {
    PJRT_Bytes::Hand(Serialized(args.topology->name), args, args.serialized_topology,
                     args.serialized_topology_deleter);
  });
  api.Bind([](PJRT_TopologyDescription_Fingerprint_Args& args) {
    args.fingerprint = std::hash<std::string>()(args.topology->name);
  });
  BindMemoryDescriptions(api);
}

}  // namespace npu

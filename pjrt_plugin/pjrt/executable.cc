#include "pjrt_plugin/pjrt/abi/executable.h"

#include "pjrt_plugin/pjrt/handles.h"
#include "pjrt_plugin/runtime/executable.h"

namespace npu {
namespace {

// The bytes of a program's arrays in one memory.
struct ArraySizes {
  ArraySizes(const Program& program, Place place) {
    for (size_t i = 0; i < program.arguments.size(); ++i) {
      if (program.place(kFirstArgumentSlot + i) == place) arguments += program.arguments[i]->size;
    }
    for (size_t i = 0; i < program.results.size(); ++i) {
      if (program.place(program.ResultSlot(i)) != place) continue;
      results += program.results[i]->size;
      if (program.aliases[i]) aliased += program.results[i]->size;
    }
  }

  int64_t arguments = 0, results = 0, aliased = 0;
};

int64_t CodeSize(const Program& program) {
  int64_t size = program.constants.size();
  for (const Kernel& kernel : program.kernels) size += kernel.binary.size();
  return size;
}

void ReportMemory(PJRT_Executable_GetCompiledMemoryStats_Args& args) {
  const Program& program = args.executable->program();
  args.generated_code_size_in_bytes = CodeSize(program);
  const ArraySizes device(program, Place::kDevice), host(program, Place::kHost);
  args.argument_size_in_bytes = device.arguments;
  args.output_size_in_bytes = device.results;
  args.alias_size_in_bytes = device.aliased;
  args.temp_size_in_bytes = args.executable->loaded ? args.executable->loaded->TemporarySize()
                                                    : ExpectedTemporarySize(program);
  args.host_generated_code_size_in_bytes = 0;
  args.host_argument_size_in_bytes = host.arguments;
  args.host_output_size_in_bytes = host.results;
  args.host_alias_size_in_bytes = host.aliased;
  args.host_temp_size_in_bytes = program.host_arena_size;
  const int64_t total = args.argument_size_in_bytes + args.output_size_in_bytes -
                        args.alias_size_in_bytes + args.temp_size_in_bytes;
  args.peak_memory_in_bytes = args.total_size_in_bytes = total;
  if (HasField(args, args.peak_unpadded_heap_bytes)) {
    args.total_allocation_bytes = args.peak_unpadded_heap_bytes = total;
    args.indefinite_allocations = total - args.temp_size_in_bytes;
  }
}

void BindShardings(Api& api) {
  static PJRT_Shardings_Extension extension{
      {},
      Guarded(+[](PJRT_Shardings_PJRT_Executable_ParameterShardings_Args& args) {
        args.executable->argument_shardings.Expose(args.shardings, args.sharding_sizes,
                                                   args.num_parameters);
      }),
      Guarded(+[](PJRT_Shardings_PJRT_Executable_OutputShardings_Args& args) {
        args.executable->result_shardings.Expose(args.shardings, args.sharding_sizes,
                                                 args.num_outputs);
      })};
  api.Extend(extension, kPjrtShardingsExtension);
}

}  // namespace

PJRT_Executable* MakeExecutable(std::shared_ptr<const Compilation> compilation,
                                std::shared_ptr<Executable> loaded) {
  auto executable = std::make_unique<PJRT_Executable>();
  executable->compilation = std::move(compilation);
  executable->loaded = std::move(loaded);
  const Program& program = executable->program();
  size_t slot = kFirstArgumentSlot;
  const auto layout_of = [&](const ArrayType& type) {
    return &executable->layouts.emplace_back(PJRT_Layouts_MemoryLayout{type.shape.size()});
  };
  for (const auto& type : program.arguments) {
    executable->argument_memories.Add(MemoryKind(program.place(slot++)));
    executable->argument_layouts.push_back(layout_of(*type));
  }
  for (const auto& type : program.results) {
    executable->result_memories.Add(MemoryKind(program.place(slot++)));
    executable->result_layouts.push_back(layout_of(*type));
    executable->result_types.push_back(type->element.pjrt_code);
    executable->result_ranks.push_back(type->shape.size());
    for (const int64_t extent : type->shape) executable->result_extents.push_back(extent);
  }
  for (const std::string& sharding : program.argument_shardings)
    executable->argument_shardings.Add(sharding);
  for (const std::string& sharding : program.result_shardings)
    executable->result_shardings.Add(sharding);
  for (const auto& [name, value] : {std::pair{"flops", program.cost.flops},
                                    {"bytes accessed", program.cost.bytes_accessed},
                                    {"launches", program.cost.launches}}) {
    executable->cost.emplace_back(NamedValue(name, PJRT_NamedValue_kFloat)).float_value = value;
  }
  if (executable->loaded == nullptr) {  // jaxlib shows no fingerprint of such an executable.
    executable->cost.emplace_back(NamedValue("serial number", PJRT_NamedValue_kInt64)).int64_value =
        executable->compilation->serial_number;
  }
  return executable.release();
}

void BindExecutable(Api& api) {
  api.Bind([](PJRT_Executable_Destroy_Args& args) { delete args.executable; });
  api.Bind([](PJRT_Executable_Name_Args& args) {
    Expose(args.executable->program().name, args.executable_name, args.executable_name_size);
  });
  api.Bind([](PJRT_Executable_NumReplicas_Args& args) { args.num_replicas = 1; });
  api.Bind([](PJRT_Executable_NumPartitions_Args& args) {
    args.num_partitions = args.executable->compilation->device_ids.size();
  });
  api.Bind([](PJRT_Executable_NumOutputs_Args& args) {
    args.num_outputs = args.executable->program().results.size();
  });
  api.Bind([](PJRT_Executable_SizeOfGeneratedCodeInBytes_Args& args) {
    args.size_in_bytes = CodeSize(args.executable->program());
  });
  api.Bind([](PJRT_Executable_GetCostAnalysis_Args& args) {
    Expose(args.executable->cost, args.properties, args.num_properties);
  });
  api.Bind([](PJRT_Executable_OutputMemoryKinds_Args& args) {
    args.executable->result_memories.Expose(args.memory_kinds, args.memory_kind_sizes,
                                            args.num_outputs);
  });
  api.Bind([](PJRT_Executable_ParameterMemoryKinds_Args& args) {
    args.executable->argument_memories.Expose(args.memory_kinds, args.memory_kind_sizes,
                                              args.num_parameters);
  });
  api.Bind([](PJRT_Executable_OutputElementTypes_Args& args) {
    Expose(args.executable->result_types, args.output_types, args.num_output_types);
  });
  api.Bind([](PJRT_Executable_OutputDimensions_Args& args) {
    Expose(args.executable->result_ranks, args.dim_sizes, args.num_outputs);
    args.dims = args.executable->result_extents.data();
  });
  api.Bind([](PJRT_Executable_Serialize_Args& args) {
    PJRT_Bytes::Hand(args.executable->compilation->Serialize(), args, args.serialized_executable,
                     args.serialized_executable_deleter);
  });
  api.Bind([](PJRT_Executable_GetCompileOptions_Args& args) {
    PJRT_Bytes::Hand(args.executable->compilation->options, args, args.serialized_compile_options,
                     args.serialized_compile_options_deleter);
  });
  api.Bind([](PJRT_Executable_Fingerprint_Args& args) {
    Expose(args.executable->compilation->fingerprint, args.executable_fingerprint,
           args.executable_fingerprint_size);
  });
  api.Bind(ReportMemory);
  BindShardings(api);
}

}  // namespace npu

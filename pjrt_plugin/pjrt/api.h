// The table of entry points. Each handle's file fills its own slots.
#ifndef PJRT_PLUGIN_PJRT_API_H_
#define PJRT_PLUGIN_PJRT_API_H_

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#include <string_view>

#include "pjrt_plugin/error.h"
#include "pjrt_plugin/pjrt/abi/base.h"

struct PJRT_Error {
  const PJRT_Error_FunctionTable* function_table;
  npu::Error error;
};

namespace npu {

// Null for success.
PJRT_Error* ToPjrt(const Status& status);

// jaxlib passes handles between its threads under locks that ThreadSanitizer cannot see. This tells
// it that a call follows every call that has returned; calls that overlap are still checked.
struct FrameworkOrder {
#ifdef __SANITIZE_THREAD__
  FrameworkOrder() { __tsan_acquire(&returned); }
  ~FrameworkOrder() { __tsan_release(&returned); }
  static inline char returned;
#endif
};

// Turns a lambda that may throw into a C function. Each type of arguments has one such function.
template <typename Args>
auto Guarded(void (*function)(Args&)) {
  static void (*const guarded)(Args&) = function;
  return +[](Args* args) {
    [[maybe_unused]] FrameworkOrder order;
    return ToPjrt(Try([&] { guarded(*args); }));
  };
}

class Api : public PJRT_Api {
 public:
  Api();

  template <typename Lambda>
  void Bind(Lambda lambda) {
    Bind(+lambda);
  }

  template <typename Args>
  void Bind(void (*function)(Args&)) {
    slots[Args::kSlot] = reinterpret_cast<void*>(Guarded(function));
  }

  template <typename Extension>
  void Extend(Extension& extension, int type) {
    extension.base = {sizeof extension, type, extension_start};
    extension_start = &extension.base;
  }

 private:
  // A newer framework may look at an entry without asking whether the table reaches that far.
  void* later_slots_[64];
};

void BindBuffer(Api& api);
void BindClient(Api& api);
void BindDevice(Api& api);
void BindError(Api& api);
void BindEvent(Api& api);
void BindExecutable(Api& api);
void BindLayouts(Api& api);
void BindLoadedExecutable(Api& api);
void BindMemory(Api& api);
void BindProfiler(Api& api);
void BindTopology(Api& api);

// Hands the framework a view of a string or vector, which must outlive the call.
template <typename Container, typename Element>
void Expose(const Container& container, const Element*& data, size_t& size) {
  data = container.data();
  size = container.size();
}

// Whether the framework's version of a struct is long enough to have this field.
template <typename Args, typename Field>
bool HasField(const Args& args, const Field& field) {
  return reinterpret_cast<const char*>(&field + 1) <=
         reinterpret_cast<const char*>(&args) + args.struct_size;
}

// The caller sets the value.
PJRT_NamedValue NamedValue(std::string_view name, PJRT_NamedValue_Type type);

}  // namespace npu

#endif  // PJRT_PLUGIN_PJRT_API_H_

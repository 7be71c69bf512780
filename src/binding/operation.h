// An operation is a function that lists its fields, and then runs the call:
//
//   FOVEAL_OPERATION(example) {
//     ExampleArgs args;
//     FOVEAL_FIELDS(args.x, args.out, args.scale);  // each has its member's name
//     table.field("other_name", args.member);
//     table.run(foveal::example, args);
//   }
//
// The order is that of its `Operation` in python/foveal: the inputs, the outputs and the options.
#pragma once

#include <tvm/ffi/c_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "binding/arguments.h"
#include "binding/caller_context.h"
#include "binding/exports.h"
#include "foveal/attention.h"

namespace foveal::binding {

struct Field {
  std::string_view name;
  bool is_flag;
};

// "args.q, args.rows.prefix_lens" as {"q", "prefix_lens"}.
template <std::size_t Count>
struct MemberNames : std::array<std::string_view, Count> {
  consteval MemberNames(const char* members) {
    std::string_view rest = members;
    for (std::size_t index = Count; index-- > 0; rest = rest.substr(0, rest.rfind(','))) {
      (*this)[index] = rest.substr(rest.find_last_of(". ") + 1);
    }
  }
};

// Either reads a call's arguments into the fields and runs it, or only lists the fields.
class Table {
 public:
  explicit Table(Arguments& arguments) : arguments_(&arguments) {}
  explicit Table(std::vector<Field>& list) : list_(&list) {}

  template <class T>
  void field(std::string_view name, T&& target) {
    if (list_ != nullptr) return list_->push_back({name, std::is_same_v<T, bool&>});
    read(name, arguments_->next(), target);
    if constexpr (std::is_same_v<T, Tensor&>) device_ = device_.value_or(target.device);
  }

  template <class... T>
  void fields(const MemberNames<sizeof...(T)>& names, T&... targets) {
    auto name = names.begin();
    (field(*name++, targets), ...);
  }

  void window(Window& target) {
    std::optional<std::int64_t> window_left, window_right;
    field("window_left", window_left);
    field("window_right", window_right);
    target = {window_left.value_or(-1), window_right.value_or(-1)};
  }

  // On the first array's device. The context's arguments follow the fields.
  void run(auto& function, const auto&... args) {
    if (list_ != nullptr) return;
    CallerContext caller(*arguments_, device_.value_or(Device{}));
    function(args..., caller.context());
  }

 private:
  Arguments* arguments_ = nullptr;
  std::vector<Field>* list_ = nullptr;
  std::optional<Device> device_;
};

struct Operation {
  Export* function;
  std::vector<Field> fields;
};

inline std::map<std::string_view, Operation>& all_operations() {
  static std::map<std::string_view, Operation> operations;
  return operations;
}

template <void (&kOperation)(Table&)>
void read_and_run(Arguments& arguments, TVMFFIAny& /*result*/) {
  Table table(arguments);
  kOperation(table);
}

template <void (&kOperation)(Table&)>
const Operation& add_operation(std::string_view name) {
  Operation& operation = all_operations()[name] = {read_and_run<kOperation>, {}};
  Table table(operation.fields);
  kOperation(table);
  return operation;
}

}  // namespace foveal::binding

#define FOVEAL_FIELDS(...) table.fields(#__VA_ARGS__, __VA_ARGS__)
#define FOVEAL_OPERATION(name)                                            \
  static void name##_table(Table& table);                                 \
  const Operation& name##_operation = add_operation<name##_table>(#name); \
  FOVEAL_EXPORT_AS(name, *name##_operation.function)                      \
  static void name##_table(Table& table)

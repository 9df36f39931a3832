#include "client/python/binding/messages.h"

#include <fmt/format.h>
#include <nanobind/stl/string.h>

#include "base/fail.h"
#include "engine/losses/options.h"

namespace lossd::python {
namespace {

namespace nb = nanobind;
using google::protobuf::EnumValueDescriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

[[noreturn]] void Mismatch(const FieldDescriptor& field, nb::handle value,
                           const std::string& want) {
  Refuse("{}: got {}, want {}", field.name(), nb::repr(value).c_str(), want);
}

template <class T>
T As(const FieldDescriptor& field, nb::handle value, const char* want) {
  T result{};
  if (nb::isinstance<nb::str>(value) || !nb::try_cast(value, result)) Mismatch(field, value, want);
  return result;
}

const EnumValueDescriptor* Choice(const FieldDescriptor& field, nb::handle value) {
  std::string given;
  nb::try_cast(value, given);
  std::vector<std::string> choices;
  for (int i = 0; i < field.enum_type()->value_count(); ++i) {
    choices.push_back(Spelling(field.enum_type()->value(i)->name()));
    if (choices.back() == given) return field.enum_type()->value(i);
  }
  Mismatch(field, value, fmt::format("one of '{}'", fmt::join(choices, "', '")));
}

void Set(Message& message, const FieldDescriptor& field, nb::handle value) {
  const auto& reflection = *message.GetReflection();
  if (field.is_map()) {
    for (const auto [key, item] : nb::cast<nb::dict>(value)) {
      Message& entry = *reflection.AddMessage(&message, &field);
      Set(entry, *field.message_type()->map_key(), key);
      Set(entry, *field.message_type()->map_value(), item);
    }
    return;
  }
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_STRING: {
      std::string text;
      if (!nb::try_cast(value, text)) Mismatch(field, value, "text");
      return reflection.SetString(&message, &field, std::move(text));
    }
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return reflection.SetDouble(&message, &field, As<double>(field, value, "a number"));
    case FieldDescriptor::CPPTYPE_INT64:
      if (!field.is_repeated()) {
        return reflection.SetInt64(&message, &field, As<int64_t>(field, value, "an integer"));
      }
      for (const nb::handle item : value) {
        reflection.AddInt64(&message, &field, As<int64_t>(field, item, "an integer"));
      }
      return;
    case FieldDescriptor::CPPTYPE_UINT64:
      return reflection.SetUInt64(&message, &field, As<uint64_t>(field, value, "a count"));
    case FieldDescriptor::CPPTYPE_BOOL:
      return reflection.SetBool(&message, &field, As<double>(field, value, "True or False") != 0);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return Fill(*reflection.MutableMessage(&message, &field), nb::cast<nb::dict>(value));
    case FieldDescriptor::CPPTYPE_ENUM:
      if (!field.is_repeated()) return reflection.SetEnum(&message, &field, Choice(field, value));
      for (const nb::handle item : value) reflection.AddEnum(&message, &field, Choice(field, item));
      return;
    default:
      Fail(Code::kInternal, "{}: has a type that the binding cannot set", field.name());
  }
}

nb::object Get(const Message& message, const FieldDescriptor& field) {
  const auto& reflection = *message.GetReflection();
  if (field.is_repeated()) {
    nb::list items;
    for (int i = 0; i < reflection.FieldSize(message, &field); ++i) {
      if (field.cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
        items.append(ToDict(reflection.GetRepeatedMessage(message, &field, i)));
      } else if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
        items.append(reflection.GetRepeatedString(message, &field, i));
      } else {
        items.append(reflection.GetRepeatedInt64(message, &field, i));
      }
    }
    return std::move(items);
  }
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return reflection.HasField(message, &field) || field.has_default_value()
                 ? nb::cast(reflection.GetDouble(message, &field))
                 : nb::object(nb::none());
    case FieldDescriptor::CPPTYPE_INT64:
      return nb::cast(reflection.GetInt64(message, &field));
    case FieldDescriptor::CPPTYPE_UINT64:
      return nb::cast(reflection.GetUInt64(message, &field));
    case FieldDescriptor::CPPTYPE_STRING:
      return nb::cast(reflection.GetString(message, &field));
    case FieldDescriptor::CPPTYPE_ENUM:
      return reflection.HasField(message, &field) || field.default_value_enum()->number() == 0
                 ? nb::cast(Spelling(reflection.GetEnum(message, &field)->name()))
                 : nb::object(nb::none());
    case FieldDescriptor::CPPTYPE_BOOL:
      return nb::cast(reflection.GetBool(message, &field));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return reflection.HasField(message, &field) ? ToDict(reflection.GetMessage(message, &field))
                                                  : nb::object(nb::none());
    default:
      Fail(Code::kInternal, "{}: has a type that the binding cannot read", field.name());
  }
}

}  // namespace

void Fill(Message& message, const nb::dict& values) {
  for (const auto [key, value] : values) {
    const auto name = nb::cast<std::string>(key);
    const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
    if (field == nullptr) Refuse("{}: got an option that does not exist", name);
    if (!value.is_none()) Set(message, *field, value);
  }
}

nb::dict ToDict(const Message& message) {
  nb::dict values;
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *message.GetDescriptor()->field(i);
    values[field.name().c_str()] = Get(message, field);
  }
  return values;
}

}  // namespace lossd::python

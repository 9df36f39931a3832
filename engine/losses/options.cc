#include "engine/losses/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/fail.h"

namespace lossd {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

void RefuseMalformed(const Message& message, bool allow_nan) {
  const auto* reflection = message.GetReflection();
  if (const auto& unknown = reflection->GetUnknownFields(message); !unknown.empty()) {
    Refuse("{}: got a field or enum value unknown to lossd " LOSSD_VERSION " (field number {})",
           message.GetDescriptor()->name(), unknown.field(0).number());
  }
  std::vector<const FieldDescriptor*> fields;
  reflection->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->type() == FieldDescriptor::TYPE_DOUBLE && !field->is_repeated()) {
      if (!allow_nan && std::isnan(reflection->GetDouble(message, field))) {
        Refuse("{}: got nan, want a number", field->name());
      }
    } else if (field->type() == FieldDescriptor::TYPE_MESSAGE && !field->is_repeated()) {
      RefuseMalformed(reflection->GetMessage(message, field), allow_nan);
    } else if (field->type() == FieldDescriptor::TYPE_MESSAGE) {
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        RefuseMalformed(reflection->GetRepeatedMessage(message, field, i), allow_nan);
      }
    }
  }
}

std::string Spelling(std::string name) {
  std::transform(name.begin(), name.end(), name.begin(), [](char c) { return std::tolower(c); });
  return name;
}

void RequirePositive(const char* name, double value) {
  if (!(value > 0)) Refuse("{}: got {}, want a number above 0", name, value);
}

void RequireFraction(const char* name, double value) {
  if (!(value >= 0 && value <= 1)) Refuse("{}: got {}, want a number in [0, 1]", name, value);
}

void WarnUnread(const Message& options, const std::vector<std::string>& fields,
                const std::string& reason, Warnings& warnings) {
  const auto* reflection = options.GetReflection();
  std::vector<std::string> set;
  for (const std::string& name : fields) {
    const FieldDescriptor* field = options.GetDescriptor()->FindFieldByName(name);
    const auto at_default = [&] {
      switch (field->cpp_type()) {
        case FieldDescriptor::CPPTYPE_DOUBLE:
          return reflection->GetDouble(options, field) == field->default_value_double();
        case FieldDescriptor::CPPTYPE_INT64:
          return reflection->GetInt64(options, field) == field->default_value_int64();
        case FieldDescriptor::CPPTYPE_BOOL:
          return reflection->GetBool(options, field) == field->default_value_bool();
        default:
          return false;
      }
    };
    if (reflection->HasField(options, field) && !at_default()) set.push_back(name);
  }
  if (!set.empty()) {
    warnings.push_back(fmt::format("{}: unread, because {}", fmt::join(set, ", "), reason));
  }
}

Transform TransformOf(const Message& options, const std::string& temperature_option,
                      const ModelRoles& model, const NamedHead& head) {
  const auto read = [&](const std::string& name, double absent, bool positive) {
    if (name.empty()) return absent;
    const FieldDescriptor* field = options.GetDescriptor()->FindFieldByName(name);
    if (!options.GetReflection()->HasField(options, field)) return absent;
    const double value = options.GetReflection()->GetDouble(options, field);
    if (positive) RequirePositive(name.c_str(), value);
    if (!std::isfinite(value)) Refuse("{}: got {}, want a finite number", name, value);
    return value;
  };
  const auto merged = [&](const std::string& name, double absent, bool positive, double own) {
    const double given = read(name, absent, positive);
    if (own == absent) return given;
    if (given != absent && static_cast<float>(given) != static_cast<float>(own)) {
      Refuse("{}: got {}, want none or the {} of head '{}'", name, given, own, head.name);
    }
    return own;
  };
  return Transform::Of(read(temperature_option, 1, true),
                       merged(model.scale_option, 1, false, head.logit_scale),
                       merged(model.softcap_option, 0, true, head.softcap));
}

}  // namespace lossd

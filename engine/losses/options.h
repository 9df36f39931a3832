// Checks on a loss's options.
#pragma once

#include <google/protobuf/message.h>

#include <optional>

#include "engine/losses/inputs.h"

namespace lossd {

// Refuses, at any depth, unknown fields or enum values and numbers that are NaN.
void RefuseMalformed(const google::protobuf::Message& message, bool allow_nan = false);

// An enum value as Python spells it: in lower case.
std::string Spelling(std::string name);

void RequirePositive(const char* name, double value);
void RequireFraction(const char* name, double value);  // in [0, 1]

// Warns of those `fields` that are set to something other than their default.
void WarnUnread(const google::protobuf::Message& options, const std::vector<std::string>& fields,
                const std::string& reason, Warnings& warnings);

// A model's transform, from the options that have these roles. A named head brings its own scale
// and softcap, which the options may repeat but not contradict. Refuses values out of range.
Transform TransformOf(const google::protobuf::Message& options,
                      const std::string& temperature_option, const ModelRoles& model,
                      const NamedHead& head = {});

}  // namespace lossd

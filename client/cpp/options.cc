#include "lossd/options.h"

#include <array>

#include "base/fail.h"

namespace lossd {
namespace {

constexpr std::array kNames = {"auto", "cuda_ipc", "shm", "grpc"};

}  // namespace

const char* NameOf(Transport transport) { return kNames.at(static_cast<size_t>(transport)); }

Transport ParseTransport(const std::string& field, const std::string& text) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (text == kNames[i]) return static_cast<Transport>(i);
  }
  Refuse("{}: got '{}', want auto, grpc, shm or cuda_ipc", field, text);
}

}  // namespace lossd

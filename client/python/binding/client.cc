// The part of lossd._core that talks to a server.

#include "lossd/client.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/python/binding/calls.h"
#include "lossd/gradient_sum.h"

namespace lossd::python {
namespace {

using Mode = Interrupts::Mode;
using Tls = std::tuple<std::string, std::string, std::string>;

template <class Function>
auto OnHost(Mode mode, Function function) {
  return Unlocked({-1, 0, nb::none()}, mode, function);
}

std::shared_ptr<Client> Connect(const std::string& address, double timeout,
                                const std::string& transport, int connections,
                                const std::string& token, const std::string& run, const Tls& tls,
                                std::optional<int> rank, const Where& where, Mode mode) {
  const ClientOptions options{.call_seconds = timeout,
                              .transport = ParseTransport("transport", transport),
                              .connections = connections,
                              .token = token,
                              .run = run,
                              .tls = std::make_from_tuple<TlsFiles>(tls),
                              .rank = rank};
  return Unlocked(where, mode, [&](const Context& context) {
    return std::make_shared<Client>(address, options, context);
  });
}

RemoteHead PutHead(Client& client, const std::string& name, const nb::dict& tensors,
                   double logit_scale, std::optional<double> softcap, const Where& where,
                   Mode mode) {
  const TensorMap given = Borrow(tensors);
  HeadParts parts{given.at("weight"), std::nullopt, logit_scale, softcap};
  if (given.contains("bias")) parts.bias = given.at("bias");
  return Unlocked(where, mode,
                  [&](const Context& context) { return client.PutHead(name, parts, context); });
}

bool Holds(const RemoteHead& head, const nb::dict& tensors, const Where& where, Mode mode) {
  const TensorMap given = Borrow(tensors);
  const auto bias = given.contains("bias") ? std::optional(given.at("bias")) : std::nullopt;
  return Unlocked(where, mode, [&](const Context& context) {
    return head.Holds(given.at("weight"), bias, context);
  });
}

RemoteHead FindHead(Client& client, const std::string& name, Mode mode) {
  return OnHost(mode, [&](const Context& context) { return client.FindHead(name, context); });
}

std::vector<RemoteHead> ListHeads(Client& client, Mode mode) {
  return OnHost(mode, [&](const Context& context) { return client.ListHeads(context); });
}

void DropHead(Client& client, const std::string& name, Mode mode) {
  OnHost(mode, [&](const Context& context) { client.DropHead(name, context); });
}

void Report(Client& client, const nb::dict& values, Mode mode) {
  v1::Training training;
  Fill(training, values);
  OnHost(mode, [&](const Context& context) { client.Report(training, context); });
}

nb::dict Status(Client& client, Mode mode) {
  return ToDict(OnHost(mode, [&](const Context& context) { return client.Status(context); }));
}

const char* TransportOf(Client& client, const Where& where, Mode mode) {
  return NameOf(
      Unlocked(where, mode, [&](const Context& context) { return client.transport(context); }));
}

nb::tuple Backward(GradientSum& sum, Step& step, const std::string& input,
                   std::optional<int> collect, const nb::dict& inputs, const nb::dict& upstream,
                   const Where& where, Mode mode) {
  return RunBackward(inputs, upstream, where, mode, [&](const auto&... arguments) {
    return collect ? sum.Collect(step, input, static_cast<DType>(*collect), arguments...)
                   : sum.Add(step, input, arguments...);
  });
}

}  // namespace

void BindClient(nb::module_& module) {
  nb::class_<RemoteHead>(module, "Head")
      .def("info", [](const RemoteHead& head) { return ToDict(head.info); })
      .def("pinned", &RemoteHead::Pinned)
      .def("holds", Holds)
      .def_ro("missed", &RemoteHead::missed);
  nb::class_<Client, Executor>(module, "Client")
      .def("put_head", PutHead, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg())
      .def("find_head", FindHead)
      .def("list_heads", ListHeads)
      .def("last_seen_id", &Client::LastSeenId)
      .def("drop_head", DropHead)
      .def("report", Report)
      .def("status", Status)
      .def("replica", &Client::replica)
      .def("transport", TransportOf)
      .def("traffic", [](const Client& client) {
        return std::pair(client.traffic().sent, client.traffic().received);
      });
  nb::class_<GradientSum>(module, "GradientSum")
      .def(nb::init<>())
      .def("backward", Backward, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg())
      .def("terms", &GradientSum::terms)
      .def("lost", &GradientSum::lost)
      .def("discard", &GradientSum::Discard);
  module.def("end_other_threads_calls", Interrupts::EndOtherThreadsCalls);
  module.def("connect", Connect, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace lossd::python

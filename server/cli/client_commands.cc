// `lossd status` and `lossd heads`.

#include <fmt/format.h>

#include "base/fail.h"
#include "base/size.h"
#include "client/cpp/replicas.h"
#include "lossd/client.h"
#include "server/cli/commands.h"
#include "server/cli/status.h"
#include "server/rpc/options.h"
#include "server/store/checkpoint/load.h"
#include "server/store/checkpoint/spec.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

struct Target {
  std::string address = kDefaultAddress;
  ClientOptions options;
};

// The token has no flag, as other users can read a command line.
std::shared_ptr<Target> AddTarget(CLI::App& command, const char* address_name) {
  auto target = std::make_shared<Target>();
  if (const char* token = std::getenv("LOSSD_TOKEN"))
    target->options.token = CLI::detail::trim_copy(token);
  command
      .add_option(address_name, target->address,
                  "The server, or a list of replicas; LOSSD_TOKEN gives the token")
      ->envname("LOSSD_ADDRESS")
      ->capture_default_str();
  TlsFiles& tls = target->options.tls;
  command.add_option("--tls-ca", tls.ca, "Signed the server's certificate")
      ->envname("LOSSD_TLS_CA");
  command.add_option("--tls-cert", tls.cert, "The client's certificate")->envname("LOSSD_TLS_CERT");
  command.add_option("--tls-key", tls.key, "Its key")->envname("LOSSD_TLS_KEY");
  return target;
}

void Print(const RemoteHead& head) {
  const v1::Head& info = head.info;
  std::string more;
  if (info.has_bias()) more += "  bias";
  if (info.logit_scale() != 1) more += fmt::format("  logit scale {}", info.logit_scale());
  if (info.has_softcap()) more += fmt::format("  softcap {}", info.softcap());
  if (info.has_source()) more += fmt::format("  read-only, from {}", Printable(info.source()));
  fmt::print("{}  version {}  {} {}  {}{}\n", Printable(info.name()), info.version(),
             NameOf(head.dtype), Describe(head.shape), FormatSize(head.bytes()), more);
}

void Put(const Target& target, const std::string& spec) {
  Client client(target.address, target.options);
  const checkpoint::Loaded loaded = checkpoint::Load(
      spec, *OpenBackend({}), [](const std::string& tensor, int64_t done, int64_t bytes) {
        if (isatty(STDERR_FILENO) == 0 && done < bytes) return;
        fmt::print(stderr, "read {}% of {}{}", 100 * done / bytes, Printable(tensor),
                   done < bytes ? "\r" : "\n");
      });
  const NamedHead& head = loaded.head;
  for (const std::string& warning : loaded.warnings) {
    fmt::print(stderr, "lossd: warning: {}\n", Printable(warning));
  }
  const RemoteHead put =
      client.PutHead(head.name, {loaded.weight, head.bias, head.logit_scale,
                                 head.softcap == 0 ? std::nullopt : std::optional(head.softcap)});
  Print(put);
  if (put.missed.empty()) return;
  Fail(Code::kUnavailable, "the head did not reach {}", fmt::join(put.missed, ", "));
}

void List(const Target& target) {
  const std::vector<std::string> addresses = SplitAddresses(target.address);
  for (const std::string& address : addresses) {
    if (addresses.size() > 1) fmt::print("{}:\n", address);
    for (const RemoteHead& head : Client(address, target.options).ListHeads()) Print(head);
  }
}

void AddHeads(CLI::App& app) {
  CLI::App* heads = app.add_subcommand("heads", "List, put or drop a server's named heads");
  heads->require_subcommand(1);
  CLI::App* list = heads->add_subcommand("list", "One line for each");
  list->final_callback([target = AddTarget(*list, "--address")] { List(*target); });
  const auto argument = std::make_shared<std::string>();
  CLI::App* put = heads->add_subcommand("put", "Read a head from a checkpoint here, and send it");
  put->add_option("head", *argument, checkpoint::kHeadSpecSyntax)->required();
  put->final_callback(
      [argument, target = AddTarget(*put, "--address")] { Put(*target, *argument); });
  CLI::App* drop = heads->add_subcommand("drop", "Steps that have begun keep it");
  drop->add_option("name", *argument)->required();
  drop->final_callback([argument, target = AddTarget(*drop, "--address")] {
    Client(target->address, target->options).DropHead(*argument);
  });
}

}  // namespace

void AddClientCommands(CLI::App& app, int& status) {
  CLI::App* show = app.add_subcommand("status", "Show what a server runs on and holds");
  const auto target = AddTarget(*show, "address,--address");
  // A flag, so that it never takes the address for its value. Text, as a flag's number is whole.
  const auto seconds = std::make_shared<std::string>();
  const CLI::Option* watch =
      show->add_flag("--watch{1}", *seconds, "Redraw every second, or --watch=SECONDS")
          ->check(CLI::PositiveNumber);
  show->final_callback([=, &status] {
    status = ShowStatus(
        SplitAddresses(target->address),
        [&](const std::string& address) { return Client::StatusOf(address, target->options); },
        watch->count() > 0 ? std::optional(std::stod(*seconds)) : std::nullopt);
  });
  AddHeads(app);
}

}  // namespace lossd

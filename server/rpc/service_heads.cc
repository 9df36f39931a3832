// Storing, loading, listing and dropping heads.

#include <spdlog/spdlog.h>

#include "base/size.h"
#include "server/rpc/service.h"
#include "server/store/checkpoint/load.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

using HeadStream = ServerStream<v1::PutHeadResponse, v1::PutHeadRequest>;
using Begin = v1::PutHeadRequest::Begin;
using Clock = std::chrono::steady_clock;

// A rank stops waiting for another's upload of the same weight once that has stood still this long.
constexpr auto kStalled = std::chrono::seconds(5);

// Asks for the chunks, and returns the tensors once they are whole.
TensorMap Receive(ServerCall& call, HeadStream& stream, Lease& lease, const Begin& begin,
                  const wire::Announced& announced, wire::Incoming::Counter landed = nullptr) {
  Reception reception(call, lease, announced, begin.route(), {"weight"}, std::move(landed));
  v1::PutHeadResponse ask;
  if (reception.transfer() != 0) ask.set_transfer(reception.transfer());
  ServerCall::Write(stream, ask);
  reception.Finish(stream, /*to_the_end=*/false);
  call.EndStage(&CallRecord::receive_seconds);
  return reception.incoming().tensors();
}

std::string CheckedId(ServerCall& call, const Begin& begin, const Tensor& weight) {
  std::string id = ContentId(call.backend(), weight);
  if (begin.has_id() && begin.id() != id) {
    Refuse("weight: got bytes with id {}, want {}; did it change while it was being sent?", id,
           begin.id());
  }
  return id;
}

}  // namespace

void Fill(const Head& head, v1::Head& message) {
  message.set_id(head.id);
  message.set_version(head.version);
  message.set_dtype(static_cast<v1::DType>(head.weight.dtype));
  message.mutable_shape()->Assign(head.weight.shape.begin(), head.weight.shape.end());
  const NamedHead* named = head.weight.head.get();
  if (named == nullptr) return;
  message.set_name(named->name);
  message.set_has_bias(named->bias.has_value());
  message.set_logit_scale(named->logit_scale);
  if (named->softcap != 0) message.set_softcap(named->softcap);
  if (!head.source.empty()) message.set_source(head.source);
}

void Service::LoadHeads(const std::vector<std::string>& specs) {
  const wire::Mover mover(device_);
  std::set<std::string> names;
  for (const std::string& spec : specs) {
    const std::string name = spec.substr(0, spec.find('='));
    if (!names.insert(name).second) Refuse("--head: got the name '{}' twice, want it once", name);
    auto shown = Clock::time_point();
    const auto progress = [&](const std::string& tensor, int64_t done, int64_t bytes) {
      if (done == bytes || Clock::now() - shown < std::chrono::seconds(1)) return;
      shown = Clock::now();
      spdlog::info("head {}: reading {}, {}% of {}", name, Printable(tensor), 100 * done / bytes,
                   FormatSize(bytes));
    };
    checkpoint::Loaded loaded = checkpoint::Load(spec, mover.backend(), progress, PlaceIn(group_));
    for (const std::string& warning : loaded.warnings) {
      spdlog::warn("head {}: {}", name, Printable(warning));
    }
    admission_.CheckHead(name, loaded.weight);
    Head head = MakeNamedHead(loaded.weight, loaded.head, mover.backend());
    head.source = Printable(loaded.source);
    spdlog::info("head {}: loaded {}, {} {}, {} bias, logit scale {}, softcap {}", name,
                 head.source, NameOf(head.weight.dtype), lossd::Describe(head.weight.shape),
                 loaded.head.bias ? "with" : "no", loaded.head.logit_scale,
                 loaded.head.softcap == 0 ? "none" : fmt::to_string(loaded.head.softcap));
    named_.Put(kEveryone, std::move(head));
  }
}

HeadPtr Service::PutCached(ServerCall& call, HeadStream& stream, const Begin& begin,
                           lossd::Lease& lease) {
  if (begin.has_bias() || begin.has_logit_scale() || begin.has_softcap()) {
    Refuse("name: got none, want one for a head with a bias, logit scale or softcap");
  }
  HeadPtr head = cache_.Find(call.tenant, begin.id(), &lease);
  // First, so that the new version can have the old one's memory.
  if (begin.replaces() != begin.id()) cache_.LetGo(call.tenant, begin.replaces(), &lease);
  if (head) return head;

  const wire::Announced announced = {{"weight", &begin.weight()}};
  const Tensor layout = wire::LayoutOf("weight", begin.weight());
  CheckWeight(layout);
  const int64_t bytes = wire::DeclaredBytes(announced);
  admission_.CheckHead("weight", layout);

  // Data-parallel ranks bring the same weight at the same moment.
  const auto own = std::make_shared<std::atomic<int64_t>>();
  int64_t seen = 0;
  for (auto moved = Clock::now(); begin.has_id() && Clock::now() - moved < kStalled;) {
    const int64_t landed = cache_.Claim(call.tenant, begin.id(), own).value_or(-1);
    if (HeadPtr theirs = cache_.Find(call.tenant, begin.id(), &lease)) return theirs;
    if (landed < 0) break;
    if (std::exchange(seen, landed) != landed) moved = Clock::now();
    call.CheckCancelled();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  const Charge charge = admission_.Bytes(call.tenant, bytes);
  cache_.MakeRoom(bytes);
  Tensor weight = Receive(call, stream, lease, begin, announced, own).at("weight");
  const std::string id = CheckedId(call, begin, weight);
  return cache_.Add(call.tenant, id, std::move(weight), &lease);
}

HeadPtr Service::PutNamed(ServerCall& call, HeadStream& stream, const Begin& begin,
                          lossd::Lease& lease) {
  wire::Announced announced = {{"weight", &begin.weight()}};
  NamedHead named{begin.name(), "", std::nullopt, begin.logit_scale(), begin.softcap()};
  if (begin.has_softcap()) RequirePositive("softcap", begin.softcap());
  if (begin.has_bias()) {
    announced["bias"] = &begin.bias();
    named.bias = wire::LayoutOf("bias", begin.bias());
  }
  const Tensor layout = wire::LayoutOf("weight", begin.weight());
  CheckNamedHead(layout, named);
  admission_.CheckHead("weight", layout);
  named_.CheckRoom(call.tenant, begin.name());
  Charge charge = admission_.LastingBytes(call.tenant, wire::DeclaredBytes(announced));

  const TensorMap tensors = Receive(call, stream, lease, begin, announced);
  if (begin.has_id()) CheckedId(call, begin, tensors.at("weight"));
  if (begin.has_bias()) named.bias = tensors.at("bias");
  Head head = MakeNamedHead(tensors.at("weight"), std::move(named), call.backend());
  head.charge = std::move(charge);
  call.CheckCancelled();  // A client that gave up may have put a later version since.
  return named_.Put(call.tenant, std::move(head));
}

grpc::Status Service::PutHead(Rpc* rpc, HeadStream* stream) {
  return Handle("PutHead", *rpc, [&](ServerCall& call) {
    const Begin begin = call.ReadBegin(*stream);
    const auto lease = leases_.Find(call.tenant, begin.lease());
    Charge slot = admission_.Call(call.tenant);
    const HeadPtr head = begin.has_name() ? PutNamed(call, *stream, begin, *lease)
                                          : PutCached(call, *stream, begin, *lease);
    slot = nullptr;
    const Charge pin = begin.has_name() ? nullptr : admission_.Pinned(call.tenant, *head);
    call.Linger();
    v1::PutHeadResponse response;
    Fill(*head, *response.mutable_head());
    ServerCall::Write(*stream, response);
    // Pins the head until the client ends the stream.
    if (v1::PutHeadRequest extra; stream->Read(&extra)) {
      Refuse("part: got a message after the weight was complete, want none");
    }
  });
}

grpc::Status Service::ListHeads(Rpc* rpc, const v1::ListHeadsRequest* request,
                                v1::ListHeadsResponse* response) {
  return Handle("ListHeads", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request);
    for (const HeadPtr& head : named_.List(call.tenant)) Fill(*head, *response->add_heads());
  });
}

grpc::Status Service::DropHead(Rpc* rpc, const v1::DropHeadRequest* request,
                               v1::DropHeadResponse* /*response*/) {
  return Handle("DropHead", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request);
    named_.Drop(call.tenant, request->name());
  });
}

}  // namespace lossd

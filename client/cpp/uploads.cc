#include "client/cpp/uploads.h"

#include "client/cpp/courier.h"
#include "server/engine/heads.h"

namespace lossd {
namespace {

v1::Head Put(Pin& stream, Courier& courier, const Connection& connection, const Tensor& weight,
             v1::PutHeadRequest& first) {
  v1::PutHeadRequest::Begin& begin = *first.mutable_begin();
  begin.set_lease(connection.lease());
  courier.Add("weight", weight, *begin.mutable_weight(), /*stream=*/true);
  *begin.mutable_route() = courier.Route();
  v1::PutHeadResponse response;
  if (!stream.Write(first)) stream.Broken();
  // The server rarely has a trained weight's next version, so it is copied while the server
  // answers.
  if (!begin.replaces().empty()) courier.Stage();
  if (!stream.Read(response)) stream.Broken();
  if (!response.has_head() &&
      !(courier.Send(stream, response.transfer()) && stream.Read(response))) {
    stream.Broken();
  }
  return response.head();
}

}  // namespace

std::unique_ptr<Pin> CacheWeight(Session& session, Connection& connection, const Tensor& weight,
                                 const std::string& id, const std::string& replaces,
                                 Backend& backend, const Patience& patience) {
  Courier courier(session, connection, backend, patience);
  auto pin = std::make_unique<Pin>(connection.channel(), &Stub::PrepareAsyncPutHead, patience);
  v1::PutHeadRequest first;
  first.mutable_begin()->set_id(id);
  first.mutable_begin()->set_replaces(replaces);
  Put(*pin, courier, connection, weight, first);
  courier.Done();
  connection.NoteCached(id, replaces);
  return pin;
}

v1::Head PutNamedHead(Session& session, Connection& connection, const std::string& name,
                      const HeadParts& parts, Backend& backend, const Patience& patience) {
  // It is not told that it is done, so that a region the size of a head is not kept for one upload.
  Courier courier(session, connection, backend, patience);
  Pin stream(connection.channel(), &Stub::PrepareAsyncPutHead, patience);
  v1::PutHeadRequest first;
  v1::PutHeadRequest::Begin& begin = *first.mutable_begin();
  begin.set_name(name);
  begin.set_id(ContentId(backend, parts.weight));
  begin.set_logit_scale(parts.logit_scale);
  if (parts.softcap) begin.set_softcap(*parts.softcap);
  if (parts.bias) courier.Add("bias", *parts.bias, *begin.mutable_bias());
  v1::Head head = Put(stream, courier, connection, parts.weight, first);
  stream.Close();
  stream.Finish();
  return head;
}

}  // namespace lossd

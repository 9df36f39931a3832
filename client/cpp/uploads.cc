#include "client/cpp/uploads.h"

#include "wire/heads.h"

namespace lossd {
namespace {

using HeadStream = Stream<v1::PutHeadRequest, v1::PutHeadResponse>;

void Announce(const Tensor& weight, TensorTransport& transport, Connection& connection,
              v1::PutHeadRequest::Begin& begin) {
  begin.set_lease(connection.lease().id());
  transport.Add("weight", weight, *begin.mutable_weight(), /*stream=*/true);
  *begin.mutable_route() = transport.Route();
}

v1::Head Put(HeadStream& stream, TensorTransport& transport, const v1::PutHeadRequest& first) {
  v1::PutHeadResponse response;
  if (!stream.Write(first)) stream.FailIncomplete();
  if (!stream.Read(response)) stream.FailIncomplete();
  if (!response.has_head() &&
      !(transport.Send(stream, response.transfer()) && stream.Read(response))) {
    stream.FailIncomplete();
  }
  return response.head();
}

}  // namespace

CacheUpload::CacheUpload(Session& session, Connection& connection, const Tensor& weight,
                         const std::string& id, const std::string& replaces, Backend& backend,
                         const Deadline& deadline)
    : connection_(connection),
      transport_(session, connection, backend, deadline),
      stream_(connection.channel(), &Stub::PrepareAsyncPutHead, deadline) {
  first_.mutable_begin()->set_id(id);
  first_.mutable_begin()->set_replaces(replaces);
  Announce(weight, transport_, connection, *first_.mutable_begin());
  // The server rarely has a trained weight's next version, so the copy can start before it answers.
  if (!replaces.empty() && replaces != id) transport_.Stage();
}

void CacheUpload::Finish() {
  Put(stream_, transport_, first_);
  transport_.Done();
  connection_.NoteCached(first_.begin().id(), first_.begin().replaces());
}

v1::Head PutNamedHead(Session& session, Connection& connection, const std::string& name,
                      const HeadParts& parts, Backend& backend, const Deadline& deadline) {
  // Done is never called, so that a region the size of a head is not kept after one upload.
  TensorTransport transport(session, connection, backend, deadline);
  HeadStream stream(connection.channel(), &Stub::PrepareAsyncPutHead, deadline);
  v1::PutHeadRequest first;
  v1::PutHeadRequest::Begin& begin = *first.mutable_begin();
  begin.set_name(name);
  begin.set_id(ContentId(backend, parts.weight));
  begin.set_logit_scale(parts.logit_scale);
  if (parts.softcap) begin.set_softcap(*parts.softcap);
  if (parts.bias) transport.Add("bias", *parts.bias, *begin.mutable_bias());
  Announce(parts.weight, transport, connection, begin);
  v1::Head head = Put(stream, transport, first);
  stream.Close();
  stream.Finish();
  return head;
}

}  // namespace lossd

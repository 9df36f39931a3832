#include "client/cpp/uploads.h"

#include "wire/heads.h"

namespace lossd {
namespace {

using HeadStream = Stream<v1::PutHeadRequest, v1::PutHeadResponse>;

void Announce(const Tensor& weight, Courier& courier, const Connection& connection,
              v1::PutHeadRequest::Begin& begin) {
  begin.set_lease(connection.lease());
  courier.Add("weight", weight, *begin.mutable_weight(), /*stream=*/true);
  *begin.mutable_route() = courier.Route();
}

v1::Head Put(HeadStream& stream, Courier& courier, const v1::PutHeadRequest& first) {
  v1::PutHeadResponse response;
  if (!stream.Write(first)) stream.Broken();
  if (!stream.Read(response)) stream.Broken();
  if (!response.has_head() &&
      !(courier.Send(stream, response.transfer()) && stream.Read(response))) {
    stream.Broken();
  }
  return response.head();
}

}  // namespace

CacheUpload::CacheUpload(Session& session, Connection& connection, const Tensor& weight,
                         const std::string& id, const std::string& replaces, Backend& backend,
                         const Patience& patience)
    : connection_(connection),
      courier_(session, connection, backend, patience),
      stream_(connection.channel(), &Stub::PrepareAsyncPutHead, patience) {
  first_.mutable_begin()->set_id(id);
  first_.mutable_begin()->set_replaces(replaces);
  Announce(weight, courier_, connection, *first_.mutable_begin());
  // The server rarely has a trained weight's next version.
  if (!replaces.empty() && replaces != id) courier_.Stage();
}

void CacheUpload::Finish() {
  Put(stream_, courier_, first_);
  courier_.Done();
  connection_.NoteCached(first_.begin().id(), first_.begin().replaces());
}

v1::Head PutNamedHead(Session& session, Connection& connection, const std::string& name,
                      const HeadParts& parts, Backend& backend, const Patience& patience) {
  // It is not told that it is done, so that a region the size of a head is not kept for one upload.
  Courier courier(session, connection, backend, patience);
  HeadStream stream(connection.channel(), &Stub::PrepareAsyncPutHead, patience);
  v1::PutHeadRequest first;
  v1::PutHeadRequest::Begin& begin = *first.mutable_begin();
  begin.set_name(name);
  begin.set_id(ContentId(backend, parts.weight));
  begin.set_logit_scale(parts.logit_scale);
  if (parts.softcap) begin.set_softcap(*parts.softcap);
  if (parts.bias) courier.Add("bias", *parts.bias, *begin.mutable_bias());
  Announce(parts.weight, courier, connection, begin);
  v1::Head head = Put(stream, courier, first);
  stream.Close();
  stream.Finish();
  return head;
}

}  // namespace lossd

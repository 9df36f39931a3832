#include "server/shard/rendezvous.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <spdlog/spdlog.h>

#include <thread>

#include "base/fail.h"
#include "kernels/backend.h"
#include "kernels/fused.h"
#include "ranks.pb.h"

namespace lossd::shard {
namespace {

constexpr double kPollSeconds = 0.1;
// The time and memory that a caller can cost the leader before it has authenticated.
constexpr double kHandshakeSeconds = 5;
constexpr uint32_t kHandshakeBytes = 4096;

// The secret itself never crosses the link. The role keeps one side's proof from serving the other.
std::string Proof(const Options& options, const std::string& role, const std::string& nonce,
                  const std::string& hello) {
  const std::string text = fmt::format("{} {} ", role, nonce.size()) + nonce + hello;
  std::string proof(32, '\0');
  if (HMAC(EVP_sha256(), options.secret.data(), options.secret.size(),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(proof.data()), nullptr) == nullptr) {
    Fail(Code::kInternal, "OpenSSL cannot compute HMAC-SHA256");
  }
  return proof;
}

bool Same(const std::string& a, const std::string& b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

// Ranks with other kernels would make other collectives.
std::string BuildOf(Device device) {
  const std::unique_ptr<Backend> backend = OpenBackend({device});
  return fmt::format("lossd {} with {} kernels", LOSSD_VERSION,
                     backend->fused() != nullptr ? backend->fused()->name() : backend->name());
}

Link& SlotOf(Peer& peer, bool heartbeat) { return heartbeat ? peer.heartbeat : peer.control; }

// A rank sends nothing until the group is complete, so a readable link is one that it has closed.
bool Present(const Link& link) { return link && !link.Ready(Clock::now()); }

std::string RefusalFor(const control::Hello& hello, const Options& options,
                       std::vector<Peer>& peers) {
  if (const std::string build = BuildOf(options.device); hello.build() != build) {
    return fmt::format("got {}, want {} as on rank 0", hello.build(), build);
  }
  if (hello.size() != options.size || hello.rank() < 1 || hello.rank() >= options.size) {
    return fmt::format("--world-size: got {}, want {} as on rank 0", hello.size(), options.size);
  }
  if (Present(SlotOf(peers[hello.rank() - 1], hello.heartbeat()))) {
    return fmt::format("--rank: got {}, which has joined already", hello.rank());
  }
  return "";
}

void Authenticate(Link link, const Options& options, std::vector<Peer>& peers) {
  control::Challenge challenge;
  challenge.set_nonce(RandomBytes());
  link.Send(challenge);
  control::Claim claim;
  link.Receive(claim, SecondsFromNow(kHandshakeSeconds), kHandshakeBytes);
  control::Hello hello;
  control::Answer answer;
  if (Same(claim.proof(), Proof(options, "rank", challenge.nonce(), claim.hello())) &&
      hello.ParseFromString(claim.hello())) {
    answer.set_proof(Proof(options, "leader", hello.nonce(), claim.hello()));
    answer.set_refusal(RefusalFor(hello, options, peers));
  } else {
    answer.set_refusal("its secret differs");
  }
  link.Send(answer);
  if (!answer.refusal().empty()) throw Error(Code::kUnauthenticated, answer.refusal());
  Peer& peer = peers[hello.rank() - 1];
  peer.device = hello.device();
  SlotOf(peer, hello.heartbeat()) = std::move(link);
  if (hello.heartbeat()) spdlog::info("rank {} has joined", peer.rank);
}

// Throws kUnavailable if it is worth another try.
Link Dial(const Options& options, const std::string& build, bool heartbeat) {
  Link link = Link::Connect(options.rendezvous, SecondsFromNow(kHandshakeSeconds));
  const auto deadline = SecondsFromNow(6 * kHandshakeSeconds);
  control::Challenge challenge;
  link.Receive(challenge, deadline, kHandshakeBytes);
  control::Hello hello;
  hello.set_rank(options.rank);
  hello.set_size(options.size);
  hello.set_heartbeat(heartbeat);
  hello.set_device(options.device.name());
  hello.set_build(build);
  hello.set_nonce(RandomBytes());
  control::Claim claim;
  claim.set_hello(hello.SerializeAsString());
  claim.set_proof(Proof(options, "rank", challenge.nonce(), claim.hello()));
  link.Send(claim);
  control::Answer answer;
  link.Receive(answer, deadline, kHandshakeBytes);
  if (!Same(answer.proof(), Proof(options, "leader", hello.nonce(), claim.hello()))) {
    Fail(Code::kUnauthenticated, "--group-secret-file: rank 0 at {} has another secret",
         options.rendezvous);
  }
  if (!answer.refusal().empty()) throw Error(Code::kFailedPrecondition, answer.refusal());
  return link;
}

}  // namespace

std::string RandomBytes() {
  std::string bytes(32, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()) != 1) {
    Fail(Code::kInternal, "OpenSSL has no random numbers");
  }
  return bytes;
}

std::vector<Peer> Admit(const Link& listener, const Options& options) {
  std::vector<Peer> peers(options.size - 1);
  for (int rank = 1; rank < options.size; ++rank) peers[rank - 1].rank = rank;
  for (const auto deadline = SecondsFromNow(options.join_seconds);;) {
    std::vector<int> missing;
    for (const Peer& peer : peers) {
      if (!Present(peer.control) || !Present(peer.heartbeat)) missing.push_back(peer.rank);
    }
    if (missing.empty()) break;
    if (Clock::now() > deadline) {
      Fail(Code::kDeadlineExceeded, "--join-seconds: after {} s, rank {} has not joined",
           options.join_seconds, fmt::join(missing, ", "));
    }
    options.while_joining();
    Link link = listener.Ready(SecondsFromNow(kPollSeconds)) ? listener.Accept() : Link();
    try {
      if (link) Authenticate(std::move(link), options, peers);
    } catch (const Error& error) {
      spdlog::warn("turned a caller away from the rendezvous: {}", error.what());
    }
  }
  // An empty command tells the ranks that the group is complete.
  for (const Peer& peer : peers) peer.control.Send(control::Command());
  return peers;
}

std::vector<Peer> Join(const Options& options) {
  const std::string build = BuildOf(options.device);
  std::vector<Peer> leader(1);
  for (const auto deadline = SecondsFromNow(options.join_seconds);;) {
    try {
      leader[0] = {0, "", Dial(options, build, false), Dial(options, build, true)};
      while (!leader[0].control.Ready(SecondsFromNow(kPollSeconds)) && Clock::now() < deadline) {
        options.while_joining();
      }
      control::Command start;
      leader[0].control.Receive(start, deadline);
      return leader;
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable) throw;
      if (Clock::now() > deadline) {
        Fail(Code::kDeadlineExceeded, "--join-seconds: after {} s, no group has formed at {}: {}",
             options.join_seconds, options.rendezvous, error.what());
      }
    }
    leader[0] = {};
    options.while_joining();
    std::this_thread::sleep_until(SecondsFromNow(kPollSeconds));
  }
}

}  // namespace lossd::shard

#include "wire/region.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <random>

#include "base/fail.h"

namespace lossd::wire {
namespace {

constexpr auto kHandoverTime = std::chrono::seconds(5);

int Checked(int result, const char* what) {
  if (result >= 0) return result;
  // Each side gives up on the other if that stalls.
  if (errno == EPIPE || errno == ECONNRESET || errno == EAGAIN) {
    Fail(Code::kUnavailable, "passing shared memory was broken off: {}", std::strerror(errno));
  }
  const bool shortage = errno == ENOMEM || errno == ENOSPC || errno == EMFILE;
  Fail(shortage ? Code::kResourceExhausted : Code::kFailedPrecondition, "{} failed: {}", what,
       std::strerror(errno));
}

class MappedBlock : public Block {
 public:
  MappedBlock(const Descriptor& file, int64_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(),
                   0)) {
    Checked(data_ == MAP_FAILED ? -1 : 0, "mapping shared memory");
    madvise(data_, bytes, MADV_DONTFORK);  // Forked data loaders would keep it alive.
  }
  ~MappedBlock() override {
    pin_.reset();
    munmap(data_, bytes_);
  }
  void* data() const override { return data_; }
  void Pin(Backend& backend) { pin_ = backend.Pin(data_, bytes_); }

 private:
  int64_t bytes_;
  void* data_;
  std::shared_ptr<void> pin_;
};

Descriptor NewSocket() { return {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"}; }

void SetTimeouts(const Descriptor& socket, std::chrono::seconds time) {
  const timeval limit{time.count(), 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

// `call` is bind or connect.
int WithAddress(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
                const std::string& address) {
  sockaddr_un where{.sun_family = AF_UNIX, .sun_path = {}};
  if (address.size() >= sizeof where.sun_path) {
    errno = ENAMETOOLONG;
    return -1;
  }
  address.copy(where.sun_path, address.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&where),
              offsetof(sockaddr_un, sun_path) + address.size());
}

// The SCM_RIGHTS message: one byte of data, and one descriptor.
struct Envelope {
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{nullptr, 0, &part, 1, control, sizeof control, 0};
};

}  // namespace

Descriptor::Descriptor(int number, const char* what) : number_(Checked(number, what)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

char* Region::At(const v1::Chunk::Shared& reference) const {
  const auto size = static_cast<uint64_t>(bytes);
  if (reference.offset() > size || reference.bytes() > size - reference.offset()) {
    Refuse("chunk.shared: got {} bytes at offset {}, want them within the region's {}",
           reference.bytes(), reference.offset(), size);
  }
  return data() + reference.offset();
}

Descriptor NewSharedFile(int64_t bytes) {
  // To pass this limit would not fail the call, but kill the process with SIGXFSZ.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(bytes, limit.rlim_cur)) {
    Fail(Code::kResourceExhausted,
         "shared memory: got {} bytes, want at most the {} of `ulimit -f`", bytes, limit.rlim_cur);
  }
  Descriptor file(memfd_create("lossd", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  // Not ftruncate, so that a shortage is an error now and no fault later.
  Checked(fallocate(file.get(), 0, 0, bytes), "allocating shared memory");
  Checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "sealing");
  return file;
}

Buffer MapSharedFile(const Descriptor& file, int64_t bytes, Backend& backend) {
  struct stat status {};
  Checked(fstat(file.get(), &status), "fstat");
  if (status.st_size < bytes) {
    Fail(Code::kFailedPrecondition, "the shared file has {} bytes, not {}", status.st_size, bytes);
  }
  auto block = std::make_shared<MappedBlock>(file, bytes);
  block->Pin(backend);
  return block;
}

Handover::Handover(const std::string& folder) : socket_(NewSocket()) {
  const std::string name = "lossd-" + RandomText(16);
  address_ = folder + "/." + name;
  if (folder.empty() || WithAddress(bind, socket_, address_) != 0) {
    address_ = '\0' + name;
    Checked(WithAddress(bind, socket_, address_), "bind");
  }
  Checked(listen(socket_.get(), 4), "listen");
}

Handover::~Handover() {
  if (address_[0] != '\0') unlink(address_.c_str());
}

void Handover::Give(const Descriptor& file, const std::string& proof,
                    const std::function<bool()>& cancelled) const {
  const auto deadline = std::chrono::steady_clock::now() + kHandoverTime;
  while (std::chrono::steady_clock::now() < deadline && !cancelled()) {
    pollfd listening{socket_.get(), POLLIN, 0};
    if (poll(&listening, 1, 20) <= 0) continue;
    const Descriptor peer(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept");
    SetTimeouts(peer, std::chrono::seconds(1));
    std::string shown(proof.size(), '\0');
    recv(peer.get(), shown.data(), shown.size(), MSG_WAITALL);
    if (shown != proof) continue;
    Envelope envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    const int number = file.get();
    std::memcpy(CMSG_DATA(header), &number, sizeof number);
    Checked(sendmsg(peer.get(), &envelope.message, MSG_NOSIGNAL), "passing shared memory");
    return;
  }
  Fail(Code::kCancelled, "the client did not fetch its shared memory");
}

Descriptor Handover::Take(const std::string& address, const std::string& proof) {
  const Descriptor socket = NewSocket();
  SetTimeouts(socket, kHandoverTime);
  Checked(TEMP_FAILURE_RETRY(WithAddress(connect, socket, address)),
          "reaching the server's Unix socket, which takes the same host and network namespace,");
  Checked(TEMP_FAILURE_RETRY(send(socket.get(), proof.data(), proof.size(), MSG_NOSIGNAL)), "send");
  Envelope envelope;
  Checked(TEMP_FAILURE_RETRY(recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC)),
          "receiving shared memory");
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    Fail(Code::kUnavailable, "the server passed no shared memory");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(header), sizeof number);
  return {number, "receiving shared memory"};
}

std::string RandomText(int digits) {
  std::random_device random;
  std::string text;
  while (std::ssize(text) < digits) text += fmt::format("{:08x}", random());
  return text.substr(0, digits);
}

}  // namespace lossd::wire

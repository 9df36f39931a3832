// What a server checks before it serves.

#include <dlfcn.h>
#include <spdlog/sinks/ringbuffer_sink.h>
#include <spdlog/spdlog.h>

#include <fstream>
#include <thread>

#include "server/rpc/self_test.h"
#include "server/shard/nccl_library.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

class SelfTestOn : public DeviceTest {};
LOSSD_ON_EACH_DEVICE(SelfTestOn);

TEST_P(SelfTestOn, AWorkingDevicePasses) { EXPECT_NO_THROW(SelfTest(GetParam())); }

// Memory that loses a value: each allocation changes the first number of the first block.
class ForgetfulAllocator : public Allocator {
 public:
  Buffer Allocate(int64_t bytes) override {
    if (!first_) return first_ = AllocateOnHost(bytes);
    *static_cast<float*>(first_->data()) = 3;
    return AllocateOnHost(bytes);
  }

 private:
  Buffer first_;
};

TEST(SelfTestOfFaults, AWrongResultIsRefused) {
  ForgetfulAllocator allocator;
  EXPECT_THAT([&] { SelfTest({}, &allocator); },
              FailsWith(Code::kFailedPrecondition, "a test step on cpu failed: the result for"));
}

std::filesystem::path FakeNccl(const std::string& version) {
  return std::filesystem::read_symlink("/proc/self/exe")
      .replace_filename("libfake_nccl_" + version + ".so");
}

TEST(NcclLibraryTest, AnOldOneIsPassedOverForALaterOne) {
  void* library = shard::LoadNccl({"/no/such/libnccl.so.2", FakeNccl("22602"), FakeNccl("22700")});
  int version = 0;
  reinterpret_cast<int (*)(int*)>(dlsym(library, "ncclGetVersion"))(&version);
  EXPECT_EQ(version, 22700);
  EXPECT_THAT([] { shard::LoadNccl({FakeNccl("22602")}); },
              FailsWith(Code::kFailedPrecondition, "22602.so is 2.26.2, which is too old"));
}

TEST(NcclLibraryTest, ItsNetworkAndItsWarningsReachTheLog) {
  const auto sink = std::make_shared<spdlog::sinks::ringbuffer_sink_mt>(8);
  sink->set_pattern("%l %v");
  const auto before = spdlog::default_logger();
  const auto logger = std::make_shared<spdlog::logger>("nccl", sink);
  spdlog::set_default_logger(logger);
  unsetenv("NCCL_DEBUG_FILE");
  setenv("NCCL_DEBUG", "WARN", 1);
  shard::CaptureNcclLog(3);
  EXPECT_STREQ(std::getenv("NCCL_DEBUG"), "INFO");
  std::ofstream(std::getenv("NCCL_DEBUG_FILE"))
      << "box:7:7 [0] NCCL INFO Bootstrap: Using eth0\nbox:7:7 [0] NCCL INFO Using network IB\n"
      << "\nbox:7:9 [0] init.cc:1 NCCL WARN no luck\n";
  for (int tries = 0; tries < 3000 && sink->last_raw().size() < 2; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_THAT(sink->last_formatted(),
              testing::ElementsAre("info rank 3: between hosts, NCCL uses the network IB\n",
                                   "warning rank 3: box:7:9 [0] init.cc:1 NCCL WARN no luck\n"));
  spdlog::set_default_logger(before);
  for (const char* name : {"NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"}) unsetenv(name);
}

}  // namespace
}  // namespace lossd

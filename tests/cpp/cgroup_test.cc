// Cgroup trees as systemd, Docker and Kubernetes lay them out, in a temporary folder.

#include "server/rpc/cgroup.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <thread>

#include "kernels/cpu/backend.h"

namespace lossd {
namespace {

CgroupLimits LimitsInTree(const std::string& own, const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "cgroups" + std::to_string(getpid());
  const auto put = [](const std::filesystem::path& path, const std::string& text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << "\n";
  };
  put(root / "proc/self/cgroup", own);
  for (const auto& [name, text] : files) put(root / "sys/fs/cgroup" / name, text);
  const CgroupLimits limits = ReadCgroupLimits(root);
  std::filesystem::remove_all(root);
  return limits;
}

TEST(CgroupTest, TheTightestAncestorCounts) {
  const CgroupLimits limits =
      LimitsInTree("0::/pods/pod:1/box", {{"pods/memory.max", "9000"},
                                          {"pods/cpu.max", "250000 100000"},
                                          {"pods/pod:1/memory.high", "4000"},
                                          {"pods/pod:1/pids.max", "512"},
                                          {"pods/pod:1/box/memory.max", "max"},
                                          {"pods/pod:1/box/cpu.max", "max 100000"},
                                          {"pods/other/memory.max", "1"}});
  EXPECT_EQ(limits.memory_bytes, 4000);
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.tasks, 512);
}

TEST(CgroupTest, AContainerOfV1HasItsGroupAtTheTop) {
  const CgroupLimits limits =
      LimitsInTree("5:memory:/docker/f00\n3:cpu,cpuacct:/docker/f00\n1:name=systemd:/\n0::/",
                   {{"memory/memory.limit_in_bytes", "8589934592"},
                    {"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                    {"cpu,cpuacct/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(limits.memory_bytes, int64_t{8} << 30);
  EXPECT_EQ(limits.cores, 1);
  EXPECT_EQ(limits.tasks, std::nullopt);
}

TEST(CgroupTest, NoLimitIsNoLimit) {
  const CgroupLimits limits = LimitsInTree("2:cpu:/\n0::/", {{"cpu/cpu.cfs_quota_us", "-1"},
                                                             {"cpu/cpu.cfs_period_us", "100000"},
                                                             {"memory.max", "max"},
                                                             {"pids.max", "max"}});
  EXPECT_FALSE(limits.memory_bytes || limits.cores || limits.tasks);
}

TEST(CgroupTest, TheCapOnThreadsHoldsOnEveryThread) {
  cpu::LimitThreads(1);
  std::thread([] { EXPECT_EQ(OpenBackend({})->info().model, "1 threads"); }).join();
  cpu::LimitThreads(INT64_MAX);
}

}  // namespace
}  // namespace lossd

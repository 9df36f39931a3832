#include "server/shard/processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "base/fail.h"

namespace lossd::shard {

void Processes::Start(const std::vector<std::string>& arguments,
                      const std::vector<std::pair<std::string, std::string>>& environment) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<char*> argv = {const_cast<char*>(program.c_str())};
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) Fail(Code::kResourceExhausted, "cannot start a rank: {}", std::strerror(errno));
  if (child > 0) return children_.push_back(child);

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  if (getppid() == parent) execv(program.c_str(), argv.data());
  _exit(1);
}

void Processes::Check() const {
  for (const pid_t child : children_) {
    siginfo_t ended{};
    if (waitid(P_PID, child, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid != 0) {
      Fail(Code::kFailedPrecondition, "a rank ended before the group had formed");
    }
  }
}

void Processes::End(Clock::time_point deadline) {
  const auto reap = [this](Clock::time_point until) {
    for (;; std::this_thread::sleep_until(SecondsFromNow(0.005))) {
      std::erase_if(children_, [](pid_t child) { return waitpid(child, nullptr, WNOHANG) != 0; });
      if (children_.empty() || Clock::now() > until) return;
    }
  };
  reap(deadline);
  for (const pid_t child : children_) kill(child, SIGKILL);
  reap(SecondsFromNow(5));  // One that is stuck in the driver must not keep this process too.
}

}  // namespace lossd::shard

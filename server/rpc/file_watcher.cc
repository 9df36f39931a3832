#include "server/rpc/file_watcher.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <optional>
#include <utility>

#include "base/files.h"
#include "base/mutex.h"

namespace lossd {
namespace {

constexpr auto kBetweenReadings = std::chrono::milliseconds(500);

// False if a stop is requested meanwhile.
bool SleepUntilNextReading(const std::stop_token& stop) {
  Mutex mutex;
  const MutexLock lock(mutex);
  std::condition_variable_any().wait_for(mutex, stop, kBetweenReadings, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

FileWatcher::FileWatcher(std::string what, std::vector<File> files, Callbacks callbacks)
    : what_(std::move(what)), files_(std::move(files)), callbacks_(std::move(callbacks)) {
  const auto is_pipe = [](const File& file) {
    std::error_code absent;
    return std::filesystem::is_other(file.path, absent);
  };
  if (std::ranges::any_of(files_, is_pipe)) return;
  thread_ = std::jthread(std::bind_front(&FileWatcher::Loop, this));
}

FileWatcher::Texts FileWatcher::Read(const std::vector<File>& files) {
  Texts texts;
  for (const auto& [flag, path] : files) texts.push_back(path.empty() ? "" : ReadFile(flag, path));
  return texts;
}

void FileWatcher::Loop(const std::stop_token& stop) const {
  std::optional<Texts> previous;  // unset if they could not be read
  std::optional<Texts> in_force;
  std::string logged;  // why the files are rejected
  while (SleepUntilNextReading(stop)) {
    std::optional<Texts> texts;
    std::string problem;
    try {
      texts = Read(files_);
      if (texts == previous && texts != in_force) {
        if (callbacks_.apply(*texts)) spdlog::info("now using the new {}", what_);
        in_force = texts;
      }
    } catch (const std::exception& error) {
      problem = error.what();
    }
    if (std::exchange(previous, texts) != texts) {
      logged.clear();
      continue;
    }
    callbacks_.report(!problem.empty());
    if (!problem.empty() && problem != logged) {
      spdlog::error("keeping the old {}: {}", what_, problem);
    }
    logged = problem;
  }
}

}  // namespace lossd

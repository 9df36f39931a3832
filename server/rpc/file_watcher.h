// Notices when files that a running server uses have changed.
#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace lossd {

// Reads some files twice a second, on its own thread. It compares their contents, as Kubernetes and
// others replace a file by way of links. A change counts once two readings agree, so that neither a
// file that is being written nor half of a pair is taken. Owned by the Server.
class FileWatcher {
 public:
  struct File {
    std::string flag;
    std::string path;  // empty for a flag that was not given
  };
  using Texts = std::vector<std::string>;  // one for each file

  struct Callbacks {
    // Puts the texts in force, and returns whether they differ from those that were. If it throws,
    // it must have changed nothing, and it is called again at each reading.
    std::function<bool(const Texts&)> apply;
    std::function<void(bool rejected)> report;  // after each reading that counts
  };

  // `what` names the files in the log. Does nothing if one is a pipe, which cannot be read again.
  FileWatcher(std::string what, std::vector<File> files, Callbacks callbacks);

  // Refuses a file that cannot be read.
  static Texts Read(const std::vector<File>& files);

 private:
  void Loop(const std::stop_token& stop) const;

  const std::string what_;
  const std::vector<File> files_;
  const Callbacks callbacks_;
  std::jthread thread_;
};

}  // namespace lossd

// What a fork does to a process that has used gRPC, which cannot work in the child.
#pragma once

#include <list>
#include <string>

namespace lossd {

// Call it before gRPC is used. From then on, this process's children count as forked.
void WatchForks();
bool Forked();
void RefuseIfForked();

// While this lives, a forked child closes its copies of the sockets that lead to a server. They
// would keep the connections open after this process is killed, and the server would hold its steps
// and shared memory for as long as the child lives. gRPC does not say which sockets are its own, so
// they are found by the address of their other end.
class CloseOnFork {
 public:
  // `peer` is as grpc::ClientContext gives it.
  explicit CloseOnFork(const std::string& peer);
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;
  ~CloseOnFork();

 private:
  std::list<std::string>::iterator entry_;
};

}  // namespace lossd

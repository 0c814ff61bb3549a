#include <dlfcn.h>

#include <thread>
#include <utility>

#include "core/check.hpp"
#include "core/cuda.hpp"
#include "moesaic/transport.hpp"

namespace moesaic {
namespace {

/// The part of NCCL 2's C interface that we call. Each function returns an ncclResult_t.
class Nccl {
  void* library_ = dlopen("libnccl.so.2", RTLD_LAZY);

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = library_ != nullptr ? dlsym(library_, name) : nullptr;
    require<Error>(symbol != nullptr, "could not load {} from libnccl.so.2", name);
    return reinterpret_cast<Function*>(symbol);
  }

  using Query = int(void* communicator, int* answer);
  using Transfer = int(void* data, std::size_t count, int dtype, int rank, void* communicator, Stream stream);

 public:
  static constexpr int kSuccess = 0;
  static constexpr int kInProgress = 7;
  static constexpr int kUint8 = 1;

  Query* count = find<Query>("ncclCommCount");
  Query* rank = find<Query>("ncclCommUserRank");
  Query* state = find<Query>("ncclCommGetAsyncError");
  Transfer* send = find<Transfer>("ncclSend");
  Transfer* receive = find<Transfer>("ncclRecv");
  int (*start_group)() = find<int()>("ncclGroupStart");
  int (*end_group)() = find<int()>("ncclGroupEnd");
  int (*abort)(void*) = find<int(void*)>("ncclCommAbort");
  const char* (*text)(int) = find<const char*(int)>("ncclGetErrorString");
};

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(void* communicator) : communicator_(communicator) {
    check(nccl_.rank(communicator_, &rank_));
    check(nccl_.count(communicator_, &ranks_));
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return ranks_; }

  void run(const Round& round) override {
    require<Error>(communicator_ != nullptr, "the NCCL communicator was aborted when a rank did not answer");
    for (const auto& messages : {round.sends, round.receives}) {
      for (const Message& message : messages) {
        require(message.bytes.device.is_cuda(), "NCCL needs a GPU, but the block is on {}", message.bytes.device);
      }
    }
    check(nccl_.start_group());
    // A group that was started must be ended, and its end reports what failed within.
    for (const auto& [rank, bytes] : round.sends) {
      nccl_.send(bytes.data, bytes.bytes(), Nccl::kUint8, rank, communicator_, round.stream);
    }
    for (const auto& [rank, bytes] : round.receives) {
      nccl_.receive(bytes.data, bytes.bytes(), Nccl::kUint8, rank, communicator_, round.stream);
    }
    const int result = nccl_.end_group();
    check(result);
    if (round.blocks || result == Nccl::kInProgress) wait(round);
  }

 private:
  void check(int result) const {
    if (result != Nccl::kSuccess && result != Nccl::kInProgress) fail<Error>("NCCL failed: {}", nccl_.text(result));
  }

  /// Until a communicator that does not block has queued the round, or until the round is over if it `blocks`.
  void wait(const Round& round) {
    const auto deadline = std::chrono::steady_clock::now() + round.timeout;
    for (;; std::this_thread::yield()) {
      int state = Nccl::kSuccess;
      check(nccl_.state(communicator_, &state));
      if (state == Nccl::kSuccess && (!round.blocks || is_idle(round.stream))) return;
      const bool failed = state != Nccl::kSuccess && state != Nccl::kInProgress;
      if (!failed && std::chrono::steady_clock::now() < deadline) continue;
      nccl_.abort(std::exchange(communicator_, nullptr));  // or its kernel would hold the stream for ever
      check(state);
      fail<Error>("rank {} got no answer from the other ranks within {} s", rank_, round.timeout.count());
    }
  }

  Nccl nccl_;
  void* communicator_;
  int rank_ = 0;
  int ranks_ = 0;
};

}  // namespace

std::shared_ptr<Transport> nccl_transport(void* communicator) {
  require(communicator != nullptr, "the NCCL communicator is null");
  return std::make_shared<NcclTransport>(communicator);
}

}  // namespace moesaic

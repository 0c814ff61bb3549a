#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "moesaic/tensor.hpp"

namespace moesaic {

/// Bytes for another rank, or room for bytes from it.
struct Message {
  int rank = 0;
  Tensor bytes;  ///< uint8, contiguous and not empty
};

/// Messages that travel together. Between two ranks, sends and receives match in order and in size.
struct Round {
  std::span<const Message> sends;
  std::span<const Message> receives;
  Stream stream = nullptr;
  std::chrono::duration<double> timeout{};
  /// The host needs the result. A round in host memory always does.
  bool blocks = false;
};

/// How ranks reach each other.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;
  /// Queues the round on its stream. If it `blocks`, also waits for it, and throws Error once the timeout has passed.
  virtual void run(const Round& round) = 0;
};

/// Over the caller's ncclComm_t, which must outlive it. NCCL is loaded at run time. A timeout aborts the communicator,
/// after which the caller must neither use nor destroy it.
std::shared_ptr<Transport> nccl_transport(void* communicator);

}  // namespace moesaic

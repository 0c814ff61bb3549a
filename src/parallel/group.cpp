#include "parallel/group.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <tuple>

#include "base/check.hpp"
#include "base/jobs.hpp"
#include "base/portable.hpp"
#include "moesaic/limits.hpp"
#include "peer/link.hpp"

namespace moesaic::parallel {
namespace {

const Transport& checked(const std::shared_ptr<Transport>& transport) {
  require(transport != nullptr, "the transport is null");
  return *transport;
}

}  // namespace

Group::Group(std::shared_ptr<Transport> transport, ParallelOptions options)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      rank_(checked(transport_).rank()),
      ranks_(transport_->ranks()) {
  constexpr double kLongestTimeout = 1e6;
  const double timeout = options_.timeout.count();
  require(ranks_ >= 1 && ranks_ <= limits::kMaxRanks, "the group has {} ranks, but must have from 1 to {}", ranks_,
          limits::kMaxRanks);
  require(rank_ >= 0 && rank_ < ranks_, "rank is {}, but must be from 0 to {}", rank_, ranks_ - 1);
  require(options_.tp >= 1 && ranks_ % options_.tp == 0, "tp is {}, but must divide the {} ranks", options_.tp, ranks_);
  require(options_.max_tokens >= 1 && options_.max_tokens <= limits::kMaxExchangedTokens,
          "max_tokens is {}, but must be from 1 to {}", options_.max_tokens, limits::kMaxExchangedTokens);
  require(timeout > 0 && timeout <= kLongestTimeout, "timeout is {} s, but must be above 0 and at most {}", timeout,
          kLongestTimeout);
  require(!options_.same_tokens || options_.exchange == Exchange::automatic,
          "exchange is {}, but with same_tokens no token travels", options_.exchange);
}

int Group::slots_in_run(int experts) const {
  return ceil_div(options_.placement.empty() ? experts : static_cast<int>(options_.placement.size()), runs());
}

void Group::reserve(Device device, std::size_t bytes, Stream stream) {
  if (memories_.empty()) {
    traded_ = Buffer::allocate(DType::i64, device, {2, ranks_, limits::kMaxExperts});
    if (device.is_cuda()) {
      fault_ = std::static_pointer_cast<std::uint32_t>(allocate_status_word(device).owner);
      if (ranks_ > 1) watchdog_.emplace(*transport_, options_.timeout, device, *fault_, stream);
    }
  }
  expect_device("this Parallel's first block", traded_, device);
  if (!memories_.empty() && memories_.back().bytes() >= bytes) return;
  const Buffer memory = Buffer::allocate(DType::u8, device, {static_cast<std::int64_t>(bytes)});
  std::ignore = Workspace(memory, stream);
  memories_.push_back(memory);
}

Tensor Group::memory(Device device, std::size_t bytes) const {
  require(!memories_.empty() && memories_.back().bytes() >= bytes, "this Parallel has not adopted the block");
  expect_device("this Parallel's buffers", memories_.back(), device);
  return memories_.back();
}

void Group::exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream, bool blocks) {
  std::array<std::vector<Message>, 2> own;
  std::array<std::vector<Message>, 2> remote;
  for (const int side : {0, 1}) {
    for (const Message& message : side == 0 ? sends : receives) {
      if (message.bytes.count() > 0) (message.rank == rank_ ? own : remote)[side].push_back(message);
    }
  }
  for (std::size_t i = 0; i < own[0].size(); ++i) {
    if (own[0][i].bytes.data != own[1].at(i).bytes.data) copy(own[0][i].bytes, own[1][i].bytes, stream);
  }
  if (remote[0].empty() && remote[1].empty()) return;
  const Round round{remote[0], remote[1], stream, options_.timeout};
  if (!watchdog_) return transport_->run(round);
  if (blocks) throw_if_failed();
  try {
    watchdog_->run(round, blocks ? 0 : signature_);
  } catch (const Error&) {
    throw_if_failed();  // which knows the rank
    throw;
  }
  if (!blocks) return;
  synchronize(traded_.device, stream);
  throw_if_failed();
}

std::optional<Failure> Group::failure() const {
  const std::uint32_t word = fault_ ? std::atomic_ref(*fault_).load() : 0;
  if (word == 0) return std::nullopt;
  const int rank = peer::Fault::rank(word);
  const double seconds = options_.timeout.count();
  if (peer::Fault::kind(word) == peer::Fault::Kind::disagrees) {
    return Failure{rank, fmt::format("rank {} is out of step: its call, its types or its token count are not what "
                                     "another rank expected",
                                     rank)};
  }
  if (rank == peer::Fault::kUnknownRank) {
    return Failure{std::nullopt, fmt::format("a rank began to send, but did not finish within {} s", seconds)};
  }
  return Failure{rank, fmt::format("rank {} is gone, or did not answer within {} s", rank, seconds)};
}

void Group::throw_if_failed() const {
  if (const std::optional<Failure> found = failure()) throw Error(found->message);
}

void Group::spoil_if_failed(const Tensor& out, Stream stream) const {
  constexpr std::int64_t kThreads = 256;
  if (!watchdog_ || out.count() == 0) return;
  run_job(SpoilIfFailed{kThreads, fault_.get(), static_cast<std::byte*>(out.data), 2 * out.strides[0], out.shape[0],
                        2 * out.shape[1]},
          out.device, stream);
}

std::vector<std::int64_t> Group::trade(std::span<const std::int64_t> values, Stream stream) {
  const std::int64_t each = std::ssize(values) / ranks_;
  const auto side = [&](int index) {
    return Tensor::of(traded_.select(0, index).data, DType::i64, traded_.device, {ranks_, each});
  };
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int other = 0; other < ranks_; ++other) {
    sends.push_back({other, bytes_of(side(0).select(0, other))});
    receives.push_back({other, bytes_of(side(1).select(0, other))});
  }
  std::vector<std::int64_t> received(values.size());
  copy(Tensor::of(values.data(), DType::i64, Device::cpu(), {ranks_, each}), side(0), stream);
  exchange(sends, receives, stream, true);
  copy(side(1), Tensor::of(received.data(), DType::i64, Device::cpu(), {ranks_, each}), stream);
  return received;
}

std::vector<std::int64_t> Group::gather(std::span<const std::int64_t> values, Stream stream) {
  std::vector<std::int64_t> repeated;
  for (int other = 0; other < ranks_; ++other) repeated.insert(repeated.end(), values.begin(), values.end());
  return trade(repeated, stream);
}

Tensor bytes_of(const Tensor& tensor) {
  return Tensor::of(tensor.data, DType::u8, tensor.device, {static_cast<std::int64_t>(tensor.bytes())});
}

}  // namespace moesaic::parallel

#include "parallel/threads.hpp"

#include <gtest/gtest.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/check.hpp"

namespace moesaic::test {
namespace {

struct Mailboxes {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<Buffer>> by_sender_and_receiver;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Mailboxes& mail, int rank, int ranks) : mail_(mail), rank_(rank), ranks_(ranks) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return ranks_; }

  void run(const Round& round) override {
    for (const Message& message : round.sends) {
      EXPECT_TRUE(message.rank != rank_ && message.bytes.count() > 0);
      const Buffer bytes = Buffer::copy_of(message.bytes, Device::cpu(), round.stream);
      const std::scoped_lock lock(mail_.mutex);
      mail_.by_sender_and_receiver[{rank_, message.rank}].push_back(bytes);
      mail_.changed.notify_all();
    }
    for (const Message& message : round.receives) copy(take(message.rank, round), message.bytes, round.stream);
  }

 private:
  Buffer take(int sender, const Round& round) {
    std::unique_lock lock(mail_.mutex);
    std::deque<Buffer>& box = mail_.by_sender_and_receiver[{sender, rank_}];
    require<Error>(mail_.changed.wait_for(lock, round.timeout, [&] { return !box.empty(); }), "rank {} is silent",
                   sender);
    Buffer bytes = box.front();
    box.pop_front();
    return bytes;
  }

  Mailboxes& mail_;
  int rank_;
  int ranks_;
};

}  // namespace

void run_ranks(int ranks, const std::function<void(const std::shared_ptr<Transport>&)>& body) {
  Mailboxes mail;
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body(std::make_shared<ThreadTransport>(mail, rank, ranks));
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
  threads.clear();
  for (const auto& [pair, box] : mail.by_sender_and_receiver) EXPECT_TRUE(box.empty()) << "a message was not received";
}

}  // namespace moesaic::test

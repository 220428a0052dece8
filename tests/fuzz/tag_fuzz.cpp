// Feeds a channel arbitrary tags, mixed with its own messages, credits and completions in any order.
#include "input.hpp"
#include "net/proxy/channel.hpp"

namespace ferry::fuzz {
namespace {

constexpr NetBufferLayout kLayout{1 << 20};

/// Does what the warps and the rails may, and nothing else.
class Driver {
 public:
  explicit Driver(int paths) : channel_(0, {1, 0, std::vector<Path>(paths)}, kLayout) {}

  /// Returns false once the channel has refused a tag, which ends an exchange.
  bool step(Input& input) {
    const uint64_t arrived = channel_.arrived();
    const uint64_t delivered = channel_.delivered();
    const auto action = input.take<std::uint8_t>();
    const int amount = action / 8;
    bool accepted = true;
    switch (action % 8) {
      case 0: accepted = channel_.on_arrival(Tag::from(input.take<std::uint32_t>())); break;
      case 1:
        accepted = channel_.on_arrival({Tag::kPart, 0, Tag::wrap(arrived + amount / 2), 1U + amount % 2});
        break;
      case 2: accepted = channel_.on_arrival({Tag::kCredit, 0, Tag::wrap(delivered + amount - 16)}); break;
      case 3: put(kLayout.message_bytes >> amount / 2); break;
      case 4: free_inbox(); break;
      default: complete(amount, action % 8 == 5);
    }
    post();
    require(channel_.arrived() >= arrived && channel_.delivered() >= delivered, "counts never fall");
    require(channel_.arrived() <= freed_ + kInboxes, "a message arrives only in a free inbox");
    require(channel_.delivered() <= put_, "only a message that was put is delivered");
    return accepted;
  }

 private:
  void put(int64_t bytes) {
    if (put_ == channel_.delivered() + kOutboxes) return;
    ++put_;
    channel_.put(bytes);
  }

  void free_inbox() {
    if (freed_ == channel_.arrived()) return;
    ++freed_;
    channel_.free_inbox();
  }

  void post() {
    for (const Channel::Queued& queued : std::exchange(channel_.queue(), {})) {
      const Write& write = in_flight_.emplace_back(queued.write);
      if (Tag::from(write.tag).kind != Tag::kPart) continue;
      require(write.bytes >= 16 && write.from >= kLayout.outbox(0, 0) &&
                  write.from + write.bytes <= kLayout.inbox(0, 0) && write.to >= kLayout.inbox(0, 0) &&
                  write.to + write.bytes <= kLayout.start_of(1),
              "a part goes from an outbox to an inbox");
    }
  }

  void complete(std::size_t which, bool loses_credit) {
    if (in_flight_.empty()) return;
    std::swap(in_flight_[which % in_flight_.size()], in_flight_.back());
    const Tag cookie = Tag::from(in_flight_.back().cookie);
    in_flight_.pop_back();
    loses_credit&& cookie.kind == Tag::kCredit ? channel_.on_lost_credit() : channel_.on_delivery(cookie);
  }

  Channel channel_;
  std::vector<Write> in_flight_;
  uint64_t put_ = 0;
  uint64_t freed_ = 0;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Input input(data, size);
  Driver driver(1 + input.take<std::uint8_t>() % 4);
  while (!input.empty() && driver.step(input)) {
  }
  return 0;
}

}  // namespace ferry::fuzz

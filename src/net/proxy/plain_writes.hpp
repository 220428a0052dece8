// Times bare writes, with no packing, credits or kernels. `ferry bench` compares a call with this baseline.
#pragma once

#include <array>
#include <chrono>
#include <thread>

#include "common/text.hpp"
#include "net/proxy/links.hpp"

namespace ferry {

class PlainWriter {
 public:
  using Seconds = std::chrono::duration<double>;
  using Clock = std::chrono::steady_clock;

  PlainWriter(Links& links, const NetBufferLayout& layout, double timeout_seconds)
      : links_(links),
        layout_(layout),
        timeout_(timeout_seconds),
        in_flight_(links.rails.size()),
        posted_(links.by_channel.size()),
        delivered_(links.by_channel.size()) {}

  /// Runs until a total of `messages` have gone each way on every channel.
  void run_to(int messages) {
    const auto total = static_cast<int64_t>(messages * posted_.size());
    for (Clock::time_point busy = Clock::now(); deliveries_ < total || arrivals_ < total;) {
      for (size_t channel = 0; channel < posted_.size(); ++channel) post(channel, messages);
      if (poll()) {
        busy = Clock::now();
      } else if (Clock::now() - busy > timeout_) {
        throw Error("plain writes made no progress within the timeout");
      } else {
        std::this_thread::yield();
      }
    }
  }

  bool poll() {
    bool any = false;
    for (size_t rail = 0; rail < links_.rails.size(); ++rail) {
      std::array<Event, 64> events;
      for (const Event& event : std::span(events.data(), links_.rails[rail]->poll(events))) {
        any = true;
        if (event.kind == Event::Kind::kFailed) {
          throw Error(concat("a plain write failed: ", links_.rails[rail]->last_failure()));
        }
        if (event.kind == Event::Kind::kArrived) {
          ++arrivals_;
          continue;
        }
        --in_flight_[rail];
        ++delivered_[event.value];
        ++deliveries_;
      }
    }
    return any;
  }

 private:
  void post(size_t channel, int messages) {
    const Link& link = links_.by_channel[channel];
    int& message = posted_[channel];
    for (; message < messages && message - delivered_[channel] < kOutboxes * std::ssize(link.paths);
         ++message) {
      const Path& path = link.paths[message % link.paths.size()];
      Rail& rail = *links_.rails[path.rail];
      const Write write{path.peer,
                        layout_.outbox(static_cast<int32_t>(channel), message),
                        layout_.inbox(link.channel_there, message),
                        layout_.message_bytes,
                        0,
                        static_cast<uint32_t>(channel)};
      if (in_flight_[path.rail] >= rail.max_in_flight() || !rail.write(write)) return;
      ++in_flight_[path.rail];
    }
  }

  Links& links_;
  const NetBufferLayout& layout_;
  const Seconds timeout_;
  std::vector<int> in_flight_;  ///< Indexed by rail.
  std::vector<int> posted_;     ///< Indexed by channel, like `delivered_`.
  std::vector<int> delivered_;
  int64_t deliveries_ = 0;
  int64_t arrivals_ = 0;
};

/// Every rank writes `messages` whole messages to each of its peers, all at once. Returns the seconds that
/// this rank took.
inline double time_plain_writes(Links& links, const NetBufferLayout& layout, int messages,
                                double timeout_seconds) {
  using Clock = PlainWriter::Clock;
  // The first writes connect, and touch every page.
  constexpr int kWarmUp = 2 * kInboxes;
  for (const auto& rail : links.rails) rail->use_plain_writes();
  PlainWriter writer(links, layout, timeout_seconds);
  writer.run_to(kWarmUp);
  const Clock::time_point start = Clock::now();
  writer.run_to(kWarmUp + messages);
  const Clock::time_point end = Clock::now();
  // A provider may still owe the peers their last acknowledgements.
  while (Clock::now() - end < std::chrono::milliseconds(50)) {
    writer.poll();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return PlainWriter::Seconds(end - start).count();
}

}  // namespace ferry

// Prints how many commands a second a proxy takes, over a transport that does nothing.
#include <algorithm>
#include <cstdio>

#include "backend/cpu/host_memory.hpp"
#include "net/proxy/proxy.hpp"

namespace ferry {
namespace {

/// Every write is delivered at once, and arrives back here.
class NullRail final : public Rail {
 public:
  std::string address() const override { return ""; }
  int connect(const std::string& /*address*/) override { return 0; }
  int64_t max_write_bytes() const override { return INT64_MAX; }
  int max_in_flight() const override { return 128; }
  std::string last_failure() const override { return ""; }

  bool write(const Write& write) override {
    events_.push_back({Event::Kind::kArrived, write.tag});
    events_.push_back({Event::Kind::kDelivered, write.cookie});
    return true;
  }
  size_t poll(std::span<Event> events) override {
    const size_t count = std::min(events.size(), events_.size());
    std::copy_n(events_.begin(), count, events.begin());
    events_.erase(events_.begin(), events_.begin() + static_cast<std::ptrdiff_t>(count));
    return count;
  }

 private:
  std::deque<Event> events_;
};

/// Plays the warps: puts whenever an outbox is free, and credits whatever arrives.
double commands_a_second(int channels) {
  constexpr uint64_t kCommands = 10'000'000;
  Links links;
  links.rails.push_back(std::make_unique<NullRail>());
  for (int channel = 0; channel < channels; ++channel) links.by_channel.push_back({0, channel, {Path{}}});
  const auto fifo = std::make_unique<ProxyFifo>();
  Report report{};
  const Proxy proxy(0, 1, std::move(links), {1 << 20}, *fifo, report,
                    {std::chrono::seconds(1), std::chrono::microseconds(50)});
  proxy.await_handshakes(10);

  uint64_t commands = 0;
  std::vector<uint64_t> sent(channels);
  std::vector<uint64_t> freed(channels);
  const auto post = [&](Command::Kind kind, int channel) {
    const Command command{1 << 20, static_cast<uint16_t>(channel), kind, ProxyFifo::phase_of(commands)};
    HostMemory::signal(fifo->commands + commands++ % ProxyFifo::kCommands, command.word());
  };
  const int64_t start = HostMemory::now_ns();
  while (commands < kCommands && HostMemory::load_flag(&report.abort_word) == 0) {
    for (int channel = 0; channel < channels; ++channel) {
      const uint64_t delivered = HostMemory::load_flag(fifo->delivered + channel);
      const uint64_t arrived = HostMemory::load_flag(fifo->arrived + channel);
      for (; sent[channel] < delivered + kOutboxes; ++sent[channel]) post(Command::kPut, channel);
      for (; freed[channel] < arrived; ++freed[channel]) post(Command::kCredit, channel);
    }
  }
  return commands < kCommands
             ? 0
             : static_cast<double>(commands) * 1e9 / static_cast<double>(HostMemory::now_ns() - start);
}

}  // namespace
}  // namespace ferry

int main() {
  for (const int channels : {1, 7, 63}) {
    std::printf("%2d channels: %.1f million commands a second\n", channels,
                ferry::commands_a_second(channels) / 1e6);
  }
}

#include "net/transport_trial.hpp"

#include <array>
#include <future>
#include <thread>

#include "bootstrap/agree.hpp"
#include "bootstrap/running_clock.hpp"
#include "common/window_layout.hpp"
#include "net/proxy/links.hpp"

namespace ferry {
namespace {

/// It is more than any NIC takes inline or in one packet, so the bytes travel as a message's would.
constexpr int64_t kTrialBytes = 16 << 10;

/// TCP repeats a lost request to connect after 1 s and 3 s. RDMA also has to resolve a route.
constexpr double kSocketsPatienceSeconds = 4;
constexpr double kRdmaPatienceSeconds = 15;

/// The region is | what this rank sends | room for each path of each channel |.
int64_t trial_inbox(int channel, size_t path) {
  return (1 + int64_t{channel} * kMaxRails + static_cast<int64_t>(path)) * kTrialBytes;
}

std::vector<uint64_t> trial_pattern(int rank) {
  std::vector<uint64_t> words(kTrialBytes / sizeof(uint64_t));
  for (size_t i = 0; i < words.size(); ++i) words[i] = (i + 1) * 0x9e3779b97f4a7c15 + rank;
  return words;
}

/// The region, in a window or else in host memory.
class TrialMemory {
 public:
  /// Collective.
  TrialMemory(const Group& group, Device& device, bool staged, int64_t bytes, double timeout_seconds)
      : device_(device),
        window_(device.map_windows(group, {group.rank}, bytes, timeout_seconds).mappings[0]) {
    agree(group, [&] {
      const std::vector<uint64_t> pattern = trial_pattern(group.rank);
      if (staged) {
        host_ = device.allocate_host(bytes);
        region_ = {static_cast<std::byte*>(std::memcpy(host_.get(), pattern.data(), kTrialBytes)), bytes};
        return;
      }
      device.write(window_.get(), pattern.data(), kTrialBytes);
      dmabuf_ = device.export_to_nics(window_.get(), bytes);
      region_ = {window_.get(), bytes, device.network_traits().cuda_device, dmabuf_.get()};
    });
  }

  const Region& region() const { return region_; }

  bool holds_pattern_of(int rank, int64_t offset) const {
    const std::vector<uint64_t> sent = trial_pattern(rank);
    if (host_) return std::memcmp(region_.base + offset, sent.data(), kTrialBytes) == 0;
    std::vector<uint64_t> found(sent.size());
    device_.flush_arrivals();
    device_.read(found.data(), region_.base + offset, kTrialBytes);
    return found == sent;
  }

 private:
  Device& device_;
  Mapping window_;
  Buffer host_;
  Descriptor dmabuf_;
  Region region_;
};

/// One write on each path. Its tag and its cookie are the channel's number at the end that sees them.
class TrialWrites {
 public:
  explicit TrialWrites(Links& links) : links_(links), in_flight_(links.rails.size()) {
    for (const Link& link : links.by_channel) {
      const auto channel = static_cast<uint32_t>(events_left_.size());
      events_left_.push_back(2 * std::ssize(link.paths));
      for (size_t path = 0; path < link.paths.size(); ++path) {
        const Write write{link.paths[path].peer,
                          0,
                          trial_inbox(link.channel_there, path),
                          kTrialBytes,
                          static_cast<uint32_t>(link.channel_there),
                          channel};
        unposted_.emplace_back(link.paths[path].rail, write);
      }
    }
  }

  /// Returns when each write has been delivered and each peer's has arrived.
  void finish(double patience_seconds) {
    RunningClock::time_point progress = RunningClock::now();
    for (size_t channel = 0; channel < events_left_.size(); ++channel) {
      while (events_left_[channel] > 0) {
        if (step()) {
          progress = RunningClock::now();
        } else if (RunningClock::now() - progress > std::chrono::duration<double>(patience_seconds)) {
          give_up(channel, concat("no answer within ", patience_seconds, " s"));
        }
      }
    }
  }

  /// Returns whether an event came, and pauses if none did.
  bool step() {
    std::erase_if(unposted_, [&](const std::pair<int, Write>& next) {
      Rail& rail = *links_.rails[next.first];
      const bool posted = in_flight_[next.first] < rail.max_in_flight() && rail.write(next.second);
      in_flight_[next.first] += posted ? 1 : 0;
      return posted;
    });
    bool any = false;
    for (size_t rail = 0; rail < links_.rails.size(); ++rail) {
      std::array<Event, 64> events;
      for (const Event& event : std::span(events.data(), links_.rails[rail]->poll(events))) {
        if (event.value >= events_left_.size()) throw Error("a write arrived with a wrong tag");
        if (event.kind == Event::Kind::kFailed) give_up(event.value, links_.rails[rail]->last_failure());
        if (event.kind == Event::Kind::kDelivered) --in_flight_[rail];
        --events_left_[event.value];
        any = true;
      }
    }
    if (!any) std::this_thread::sleep_for(std::chrono::microseconds(200));
    return any;
  }

 private:
  [[noreturn]] void give_up(size_t channel, const std::string& cause) const {
    throw Error(concat("it cannot reach rank ", links_.by_channel[channel].rank, " (", cause, ")"));
  }

  Links& links_;
  std::vector<std::pair<int, Write>> unposted_;  ///< Each with its rail.
  std::vector<int> in_flight_;                   ///< Indexed by rail.
  std::vector<int64_t> events_left_;             ///< Indexed by channel.
};

void check_trial_bytes(const Links& links, const TrialMemory& memory) {
  for (int channel = 0; channel < std::ssize(links.by_channel); ++channel) {
    const Link& link = links.by_channel[channel];
    for (size_t path = 0; path < link.paths.size(); ++path) {
      if (memory.holds_pattern_of(link.rank, trial_inbox(channel, path))) continue;
      throw Error(concat("wrong bytes arrived from rank ", link.rank));
    }
  }
}

}  // namespace

void try_transport(const Group& group, const Nodes& nodes, Device& device, const SelectedTransport& transport,
                   double timeout_seconds) {
  const auto channels = static_cast<int>(nodes.peers(group.rank).size());
  const TrialMemory memory(group, device, !transport.why_staged.empty(),
                           round_up(trial_inbox(channels, 0), WindowLayout::kPageBytes), timeout_seconds);
  Rails rails;
  agree(group, [&] {
    const auto scope = device.network_scope();
    rails = open_rails(transport, memory.region(), {kTrialBytes}, channels);
  });
  Links links = connect_rails(group, nodes, std::move(rails));

  // A peer's writes may need this rank to poll, so a thread goes on doing that until all ranks have finished.
  const double patience = transport.nics[0].rdma ? kRdmaPatienceSeconds : kSocketsPatienceSeconds;
  TrialWrites writes(links);
  std::packaged_task<void()> finish([&] { writes.finish(std::min(patience, timeout_seconds)); });
  std::future<void> outcome = finish.get_future();
  const std::jthread poller([&](const std::stop_token& stop) {
    const auto scope = device.network_scope();
    finish();
    try {
      while (!stop.stop_requested()) writes.step();
    } catch (const std::exception&) {
      return;  // This rank's outcome is settled, and a peer that still waits reports its own.
    }
  });
  agree(group, [&] {
    try {
      outcome.get();
      check_trial_bytes(links, memory);
    } catch (const Error& error) {
      throw Error(concat(error.what(), " over ", transport.describe()));
    }
  });
}

}  // namespace ferry

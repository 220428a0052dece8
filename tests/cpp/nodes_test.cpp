// Which ranks form a node, and who relays for whom.
#include "bootstrap/nodes.hpp"

#include "support/harness.hpp"

namespace ferry::test {
namespace {

using testing::ElementsAre;

TEST(Cliques, NeedAccessBothWaysBetweenAllTheirRanks) {
  const auto labels = [](std::vector<std::string> reaches) {
    for (std::string& row : reaches) std::replace(row.begin(), row.end(), '.', '\0');
    return Cliques::of(reaches).labels;
  };
  EXPECT_THAT(labels({"x.x.", ".x.x", "x.x.", ".x.x"}), ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(labels({"xx", ".x"}), ElementsAre(0, 1));
  EXPECT_THAT(labels({"xx.", "xxx", ".xx"}), ElementsAre(0, 0, 2));
}

TEST(Nodes, SplitEachClique) {
  const Nodes nodes({{0, 1, 0, 0, 1, 0, 0}, ""}, 2);
  ASSERT_EQ(nodes.count(), 4);
  EXPECT_THAT(nodes.members(0), ElementsAre(0, 2));
  EXPECT_THAT(nodes.members(1), ElementsAre(1, 4));
  EXPECT_THAT(nodes.members(2), ElementsAre(3, 5));
  EXPECT_THAT(nodes.members(3), ElementsAre(6));
}

TEST(Nodes, OfEqualSizeRelayAlongRails) {
  const Nodes nodes({std::vector<int>(24), ""}, 8);
  EXPECT_THAT(nodes.peers(11), ElementsAre(3, 19));
  EXPECT_THAT(nodes.remote_sources(11), ElementsAre(3, 19));
}

TEST(Nodes, OfUnequalSizeShareTheRemoteSources) {
  const Nodes nodes({{0, 0, 0, 0, 4, 5, 6, 7, 8, 8, 10, 10}, ""}, 8);
  for (const int rank : nodes.members(0)) EXPECT_EQ(nodes.remote_sources(rank).size(), 2);
  for (int rank = 0; rank < nodes.ranks(); ++rank) {
    for (const int peer : nodes.peers(rank)) EXPECT_THAT(nodes.peers(peer), testing::Contains(rank));
  }
}

}  // namespace
}  // namespace ferry::test

"""Which rank holds which expert. `Shape` in src/common/shape.hpp has the same rule for the kernels."""


def experts_per_rank(num_experts: int, ranks: int) -> int:
    """Expert `e` lives on rank `e // experts_per_rank(num_experts, ranks)`."""
    return -(-num_experts // ranks)


def local_experts(num_experts: int, ranks: int, rank: int) -> range:
    """The experts of `rank`. The last ranks hold fewer, or none, if the ranks do not divide the experts."""
    count = experts_per_rank(num_experts, ranks)
    return range(num_experts)[rank * count : (rank + 1) * count]

"""The platform's instances on AWS, cheapest first, and which of them suits a model."""

from dataclasses import dataclass

LARGEST_FOR_A_CPU = 600_000_000  # Parameters. Above this, a CPU takes seconds for a request.
HEADROOM = 1.3  # For activations and the KV cache.
PROCESSES_GB = 2  # The server and the private runtime, before any weights.


@dataclass(frozen=True)
class Instance:
    accelerator: str
    instance_type: str
    instance_size: str
    memory_gb: int


CPUS = [Instance("cpu", "intel-spr", f"x{cores}", 2 * cores) for cores in (2, 4, 8, 16)]
# Not the T4, which lacks the bfloat16 that most language models are trained in.
GPUS = [
    Instance("gpu", "nvidia-l4", "x1", 24),
    Instance("gpu", "nvidia-l40s", "x1", 48),
    *(Instance("gpu", "nvidia-a100", f"x{cards}", 80 * cards) for cards in (1, 2, 4, 8)),
]


def memory_needed(weights: int, *, quantized: bool = False, gpu_bits: float = 16) -> dict[str, float]:
    """The gigabytes that this many weights need, on each accelerator that suits them."""
    needed = {"gpu": weights * gpu_bits / 8e9 * HEADROOM}
    if weights <= LARGEST_FOR_A_CPU and not quantized:
        needed["cpu"] = weights * 4 / 1e9 * HEADROOM + PROCESSES_GB
    return needed


def fitting_instance(weights: int, *, quantized: bool = False, gpu_bits: int = 16) -> Instance:
    """The cheapest for this many weights, or the largest where none holds them. `check` then says so."""
    needed = memory_needed(weights, quantized=quantized, gpu_bits=gpu_bits)
    for instance in (*CPUS, *GPUS):
        if instance.accelerator in needed and instance.memory_gb >= needed[instance.accelerator]:
            return instance
    return GPUS[-1]

"""What callers ask before they choose a back end."""

import torch

__all__ = ["is_sm90a_supported"]


def is_sm90a_supported(device: torch.device) -> bool:
    """Whether the device is a Hopper GPU, under CUDA 12.3 or later."""
    if torch.device(device).type != "cuda" or torch.version.cuda is None:
        return False
    cuda = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return torch.cuda.get_device_capability(device)[0] == 9 and cuda >= (12, 3)

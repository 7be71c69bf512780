"""What the drop-ins do to a tensor before foveal sees it."""

from torch import Tensor


def require_tensor(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    return tensor


def with_contiguous_rows(name: str, tensor: Tensor) -> Tensor:
    require_tensor(name, tensor)
    return tensor.contiguous() if tensor.ndim and tensor.stride(-1) != 1 else tensor

"""The attention of published models, from their configurations, for the sweeps to draw from.

A dense shape's first four numbers are its batch, its usual tokens, its heads and their size.
"""

from foveal.bench import delta_problem, video_problem
from foveal.bench.dense_problem import Shape

DECODERS = {
    "Llama 3 8B": Shape(heads=32, group=4),
    "Llama 3 70B": Shape(heads=64, group=8),
    "Llama 3.2 1B": Shape(heads=32, head_dim=64, group=4),
    "Llama 2 7B": Shape(heads=32),
    "Qwen2.5 7B": Shape(heads=28, group=7),
    "Qwen3 14B": Shape(heads=40, group=5),
    "Qwen3 235B": Shape(heads=64, group=16),
    "Phi-3 mini": Shape(heads=32, head_dim=96),
    "Gemma 3 12B": Shape(heads=16, head_dim=256, group=2),
    "gpt-oss": Shape(heads=64, head_dim=64, group=8),
    "GPT-2": Shape(heads=12, head_dim=64),
}
WINDOWED = {
    "Mistral 7B": Shape(heads=32, group=4, window=4096),
    "Gemma 2 9B": Shape(heads=16, head_dim=256, group=2, window=4096, softcap=50.0),
    "Gemma 3 12B": Shape(heads=16, head_dim=256, group=2, window=1024),
    "Gemma 3 27B": Shape(heads=32, group=2, window=1024),
    "gpt-oss": Shape(heads=64, head_dim=64, group=8, window=128),
}
ALIBI = {
    "BLOOM 1.7B": Shape(heads=16),
    "BLOOM 560M": Shape(heads=16, head_dim=64),
    "MPT 7B": Shape(),
}
TEXT_ENCODERS = {
    "BERT base": Shape(1, 512, 12, 64),
    "BERT large": Shape(1, 512, 16, 64),
    "MiniLM": Shape(1, 256, 12, 32),
}
ENCODERS = {
    "ViT-B/16": Shape(1, 197, 12, 64),
    "CLIP ViT-L/14": Shape(1, 257, 16, 64),
    "DINOv2 L": Shape(1, 1370, 16, 64),
    "Whisper large": Shape(1, 1500, 20, 64),
    "BERT base": Shape(1, 128, 12, 64),
}
ODD_HEADS = {
    "SigLIP so400m": Shape(1, 729, 16, 72),
    "DiT-XL/2": Shape(1, 1024, 16, 72),
    "ViT-H/14": Shape(1, 257, 16, 80),
    "Stable Diffusion 1.5": Shape(1, 4096, 8, 40),
    "Stable Diffusion 1.5, third level": Shape(1, 256, 8, 160),
}
DIFFUSION = {
    "FLUX.1": Shape(1, 4608, 24, 128),
    "Stable Diffusion 3": Shape(1, 4250, 24, 64),
    "Wan 2.1 1.3B": Shape(1, 14040, 12, 128),
    "SDXL": Shape(1, 4096, 10, 64),
}
CROSS = {
    "SDXL": Shape(1, 77, 10, 64, queries=4096),
    "Stable Diffusion 1.5": Shape(1, 77, 8, 40, queries=4096),
    "PixArt-alpha": Shape(1, 120, 16, 72, queries=4096),
    "Wan 2.1 1.3B": Shape(1, 512, 12, 128, queries=14040),
    "Whisper large": Shape(1, 1500, 20, 64, queries=448),
}
BIASED = {
    "Swin-B": Shape(1, 49, 4, 32, bias="learned"),
    "Swin-L at 384": Shape(1, 144, 6, 32, bias="learned"),
    "AlphaFold 2": Shape(1, 384, 4, 32, bias="learned"),
    "T5 v1.1 XL": Shape(1, 512, 32, 64, bias="learned"),
    "BEiT base": Shape(1, 197, 12, 64, bias="learned"),
}
TEMPORAL = {
    "AnimateDiff": Shape(1, 16, 8, 40),
    "Stable Video Diffusion": Shape(1, 25, 5, 64),
    "TimeSformer": Shape(1, 8, 12, 64),
    "Latte": Shape(1, 16, 16, 72),
}
PACKED_ENCODERS = TEXT_ENCODERS | {"Qwen2.5-VL windows": Shape(1, 64, 16, 80)}

KDA = {"Kimi Linear": delta_problem.Shape(heads=32)}
GDN = {
    "Qwen3-Next": delta_problem.Shape(heads=32, group=2, per_channel=False),
    "Qwen3.5 27B": delta_problem.Shape(heads=48, group=3, per_channel=False),
    "Qwen3.5 397B": delta_problem.Shape(heads=64, group=4, per_channel=False),
}

# The grids are those of each model's usual video. The sweep chooses `topk`.
VIDEO = {
    "Wan 2.1 1.3B at 480p": video_problem.Shape((21, 30, 52), 12, 0),
    "Wan 2.1 14B at 720p": video_problem.Shape((21, 45, 80), 40, 0),
    "Wan 2.2 5B at 720p": video_problem.Shape((31, 22, 40), 24, 0),
    "HunyuanVideo at 540p": video_problem.Shape((33, 34, 60), 24, 0),
    "CogVideoX 5B": video_problem.Shape((13, 30, 45), 48, 0, head_dim=64),
}

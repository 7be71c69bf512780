"""What runs in vLLM's process. test_vllm_engine.py starts it, and judges the results."""


def cpu_platform_name():
    return "in_vllm.cpu_platform.Platform"

"""What runs in SGLang's processes. test_sglang_engine.py starts it, and judges the results."""


def cpu_platform_name():
    return "in_sglang.cpu_platform.Platform"

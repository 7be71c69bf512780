"""vLLM's back end FOVEAL. The engine loads it through `foveal_plugins.vllm`."""

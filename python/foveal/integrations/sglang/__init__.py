"""SGLang's `--attention-backend foveal`. Its entry point, `foveal_plugins.sglang`, loads these."""

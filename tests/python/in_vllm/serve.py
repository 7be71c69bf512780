"""Starts one engine after another, and reports what each generated, beside transformers in fp32.

The arguments are the path of the report, and a JSON object with the options of each `serve`.
An entry without options runs the benchmark.
"""

import collections
import contextlib
import gc
import io
import json
import os
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import transformers
import vllm
from vllm.model_executor.models import registry

from in_vllm import minimax_ops, models

ON_GPU = torch.cuda.is_available()
SMALL_ENGINE = {
    "attention_backend": "FOVEAL",
    "dtype": "bfloat16" if ON_GPU else "float32",
    "enforce_eager": not ON_GPU,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.05,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "block_size": 16,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
    "kernel_config": {"enable_jit_warmup": False},
}
OPERATIONS = ("attention", "paged_attention", "select_blocks", "short_conv", "delta_rule")


@contextlib.contextmanager
def recording_calls():
    """Gives each function of foveal's that runs, with each keyword that was ever true."""
    calls = collections.defaultdict(set)

    def recorded(name, function):
        def call(*arguments, **options):
            calls[name] |= {key for key, value in options.items() if value is True}
            return function(*arguments, **options)

        return mock.patch.object(foveal, name, call)

    with contextlib.ExitStack() as stack:
        if foveal := sys.modules.get("foveal"):
            for name in OPERATIONS:
                stack.enter_context(recorded(name, getattr(foveal, name)))
        yield calls


def random_prompts(lengths, vocabulary):
    """They all begin alike. Their last five tokens depend on their length."""

    def draw(seed, count):
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(1, vocabulary, (count,), generator=generator).tolist()

    return [[*draw(0, 512)[: max(length - 5, 0)], *draw(length, 5)][:length] for length in lengths]


def greedy(count):
    return vllm.SamplingParams(
        temperature=0, max_tokens=count, logprobs=0, ignore_eos=True, detokenize=False
    )


def chosen_in(result):
    output = result.outputs[0]
    pairs = zip(output.logprobs, output.token_ids, strict=True)
    return list(output.token_ids), [step[token].logprob for step, token in pairs]


def errors_of(logprobs, tokens, expected_logits):
    expected = expected_logits.log_softmax(-1)[range(len(tokens)), tokens]
    return (expected - torch.tensor(logprobs)).abs().tolist()


def generate(engine, reference, prompts, new_tokens):
    """The last prompt comes later, so that it can find its prefix in the cache."""
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = [
        result
        for batch in (requests[:-1], requests[-1:])
        for result in engine.generate(batch, greedy(new_tokens), use_tqdm=False)
    ]
    report = collections.defaultdict(list)
    for prompt, result in zip(prompts, results, strict=True):
        tokens, logprobs = chosen_in(result)
        logits = reference(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        expected = logits[0, -new_tokens:]
        report["tokens"].append(tokens)
        report["logprobs"].append(logprobs)
        report["expected_tokens"].append(expected.argmax(-1).tolist())
        report["errors"] += errors_of(logprobs, tokens, expected)
        report["cached_tokens"].append(result.num_cached_tokens)
    counters = {each.name: each.value for each in engine.get_metrics() if hasattr(each, "value")}
    report["drafts"] = counters.get("vllm:spec_decode_num_draft_tokens", 0)
    report["accepted"] = counters.get("vllm:spec_decode_num_accepted_tokens", 0)
    return report


def encode(engine, reference, prompts):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    errors = []
    for prompt, result in zip(prompts, engine.embed(requests, use_tqdm=False), strict=True):
        expected = reference(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        errors.append(
            float(torch.dist(torch.tensor(result.outputs.embedding), expected / expected.norm()))
        )
    return {"errors": errors}


def transcribe(engine, reference, seconds, new_tokens):
    """Tones of these lengths."""
    sounds = [torch.arange(0, 1600 * length**2, 0.1 * length).sin().numpy() for length in seconds]
    requests = [
        {"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": (sound, 16000)}}
        for sound in sounds
    ]
    features = transformers.AutoFeatureExtractor.from_pretrained(reference.name_or_path)
    errors = []
    for sound, result in zip(sounds, engine.generate(requests, greedy(new_tokens)), strict=True):
        heard = features(sound, sampling_rate=16000, return_tensors="pt").input_features
        tokens, logprobs = chosen_in(result)
        logits = reference(
            heard, decoder_input_ids=torch.tensor([result.prompt_token_ids + tokens])
        ).logits
        errors += errors_of(logprobs, tokens, logits[0, -1 - new_tokens : -1])
    return {"errors": errors}


def serve(folder, model, prompts=(70, 1, 23, 75), new_tokens=5, environment=(), **options):
    """`model` is a tiny one with prompts of these lengths, or a pretrained one with these texts."""
    if model in models.CONFIGS:
        reference = models.build(model, folder)
        prompts = random_prompts(prompts, reference.config.vocab_size)
        options = {"model": str(folder), "skip_tokenizer_init": True, **options}
    elif "whisper" in model:
        reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model)
        options = {"model": model, **options}
    else:
        auto = transformers.AutoModelForCausalLM if new_tokens else transformers.AutoModel
        reference = auto.from_pretrained(model, dtype=torch.float32)
        prompts = transformers.AutoTokenizer.from_pretrained(model)(prompts)["input_ids"]
        options = {"model": model, **options}
    with mock.patch.dict(os.environ, environment), torch.no_grad():
        vllm.envs.disable_envs_cache()
        engine = vllm.LLM(**SMALL_ENGINE | options)
        try:
            with recording_calls() as calls:
                report = {}
                if "whisper" in model:
                    report = transcribe(engine, reference, prompts, new_tokens)
                elif prompts and new_tokens:
                    report = generate(engine, reference, prompts, new_tokens)
                elif prompts:
                    report = encode(engine, reference, prompts)
            config = engine.llm_engine.vllm_config.compilation_config
            backends = [
                layer.get_attn_backend() for layer in config.static_forward_context.values()
            ]
        finally:
            engine.llm_engine.engine_core.shutdown()
    return report | {
        "calls": {name: sorted(keywords) for name, keywords in calls.items()},
        "backends": sorted({backend.__name__ for backend in backends}),
        "graphs": config.cudagraph_mode.name,
        "imported": "foveal" in sys.modules,
    }


def benchmark():
    from foveal.bench import engine

    loads = {"chat": engine.Load(3, 5, 40, 2), "prefix": engine.Load(2, 4, 4, 1, cached_prefix=32)}
    with (
        mock.patch.multiple(engine, MODEL=models.CONFIGS["Mistral"], LOADS=loads),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        engine.main(["--backend", "FOVEAL", "--rounds", "1", "--engine", json.dumps(SMALL_ENGINE)])
    return {"printed": printed.getvalue()}


def main(path, engines):
    # vLLM would start Python again for each model, only to look at its class.
    registry._run_in_subprocess = lambda function: function()
    minimax_ops.leave_out_cutlass()
    reports = {}
    for name, options in json.loads(engines).items():
        start = time.process_time()
        try:
            reports[name] = serve(Path(path).parent / name, **options) if options else benchmark()
        except Exception as error:
            reports[name] = {"error": repr(error), "traceback": traceback.format_exc()}
        reports[name]["seconds"] = time.process_time() - start
        gc.collect()
    Path(path).write_text(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Starts SGLang's engine once for each job in a JSON file, and writes what each one answered.

Importing SGLang takes far longer than these jobs, so it is done once and every process is forked.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import sglang.srt.function_call.function_call_parser
import sglang.srt.managers.scheduler  # noqa: F401
from sglang.srt import platforms
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import EmbeddingReqInput
from sglang.srt.platforms.interface import PlatformCapabilities
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from in_sglang import graphs, record, without_gpu

DEFAULTS = {
    "attention_backend": "foveal",
    "device": "cpu",
    "dtype": "float32",
    "context_length": 512,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "watchdog_timeout": 1200,
}


def generate(engine, prompts, tokens):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    for reply in engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True):
        facts = reply["meta_info"]
        yield {
            "tokens": reply["output_ids"],
            "logprobs": [entry[0] for entry in facts["output_token_logprobs"]],
            "cached": facts["cached_tokens"],
            "verifications": facts.get("spec_verify_ct"),
        }


def embed(engine, prompts):
    request = EmbeddingReqInput(input_ids=prompts)
    replies = engine.tokenizer_manager.generate_request(request, None)
    return [reply["embedding"] for reply in engine.loop.run_until_complete(anext(replies))]


def answers(job):
    arguments = DEFAULTS | job["arguments"]
    if arguments["attention_backend"] == "foveal":
        record.watch_foveal()
    else:
        record.watch_imports()
    if "cuda_graph_bs_decode" in arguments:
        graphs.enable()
    else:
        arguments["cuda_graph_backend_decode"] = "disabled"
    if not job.get("triton", True):
        type(platforms.current_platform).capabilities = PlatformCapabilities(graph_capture=True)
    if "rounds" not in job:
        return decisions(ServerArgs(**arguments))
    with Engine(**arguments) as engine:
        if arguments.get("is_embedding"):
            return embed(engine, *job["rounds"])
        return [a for prompts in job["rounds"] for a in generate(engine, prompts, job["tokens"])]


def decisions(args):
    """Only the part of a start that settles the arguments."""
    args.resolve_once()
    view = resolving_view(args)
    return [view.attention_backend, view.linear_attn_prefill_backend]


def run(job, folder):
    os.environ["FOVEAL_TEST_NOTES"] = str(folder / "notes")
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "store").as_uri()
    with open(folder / "log", "w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    (folder / "answers").write_text(json.dumps(answers(job)))


def main(output, jobs):
    load_plugins()
    without_gpu.adapt()
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    results = {}
    for name, job in json.loads(jobs.read_text()).items():
        folder = output.parent / name
        folder.mkdir()
        (folder / "notes").touch()
        process = multiprocessing.Process(target=run, args=(job, folder))
        process.start()
        process.join()
        results[name] = result = {"log": (folder / "log").read_text()[-10_000:]}
        result["notes"] = (folder / "notes").read_text().splitlines()
        if (folder / "answers").exists():
            result["answers"] = json.loads((folder / "answers").read_text())
    output.write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

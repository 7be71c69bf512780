"""Lets a model that has chosen foveal keep it in transformers' continuous batching.

transformers has no hook for that, so these wrap its classes. They leave other models alone.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import continuous_batching

import foveal
from foveal.integrations._transformers_pages import STEP, STORED_LAYER, Pages, Step, packed

_SETTINGS = "foveal_settings"  # on a manager's resolved config: the rest of `Pages`' arguments
_PAGES = "foveal_pages"  # on its cache
_PAGED_HEAD_MULTIPLE = 16
_missing: list[str] = []  # what we would wrap, but this transformers lacks
_signature = functools.cache(inspect.signature)


class Trial:
    """Stands in for a `Step` in one short pass at start-up.

    transformers only logs the errors of its warm-up and of its generating thread.
    """

    def __init__(self, config: Any, page_size: int) -> None:
        self.config, self.page_size = config, page_size
        self.reached: set[int] = set()
        self.gathered: set[int] = set()
        self._stored: dict[int, tuple[Tensor, Tensor]] = {}

    def update(
        self, key: Tensor, value: Tensor, layer: int, kwargs: dict[str, Any] | None = None
    ) -> tuple[Tensor, Tensor]:
        if kwargs is None:
            raise refusal(f"layer {layer} does not pass its keywords to the cache")
        kwargs[STORED_LAYER] = layer
        self._stored[layer] = key, value
        return key, value

    def attend(
        self, layer: int, states: tuple[Tensor, ...], kwargs: dict[str, Any], **options: Any
    ) -> Tensor:
        if layer not in self._stored:
            self._require_plain(layer, *states[1:])
        self.reached.add(layer)
        q, k, v = (packed(each, states[2].dtype) for each in states)
        key, value = self._stored.get(layer, states[1:])
        # Some layers compute their keys from what is cached, as MLA's do.
        if key is not states[1] or value is not states[2] or q.shape[-1] % _PAGED_HEAD_MULTIPLE:
            self.gathered.add(layer)
        elif len(self.reached) == 1:
            self._require_page_size(q)
        return foveal.attention(q[None], k[None], v[None], causal=True, **options)[0]  # type: ignore[no-any-return]

    def _require_plain(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Before 5.25 the cache takes what attention is given, and has the config's sizes."""
        if layer in self.reached:
            raise refusal(f"layer {layer} attends more than once")
        heads = self.config.num_attention_heads
        size = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        most = getattr(self.config, "num_key_value_heads", None) or heads
        if key.shape != value.shape or key.shape[-1] != size or key.shape[1] > most:
            raise refusal(f"the keys and values of layer {layer} do not fit transformers' cache")

    def _require_page_size(self, q: Tensor) -> None:
        page = q.new_zeros((1, self.page_size, 1, _PAGED_HEAD_MULTIPLE), device="cpu")
        table = torch.zeros((1, 1), dtype=torch.int32, device="cpu")
        try:
            foveal.paged_attention(page[0, :1], page, page, table, table[0])
        except (ValueError, NotImplementedError) as error:
            raise refusal(f"page_size is {self.page_size} ({error})") from None


def refusal(reason: str) -> NotImplementedError:
    return NotImplementedError(f"{reason}, so foveal cannot serve this model's continuous batching")


def step_arguments(step: Step | Trial, tokens: Tensor) -> dict[str, Any]:
    """Given a mask of four axes, a model builds none, and foveal's layers never read this one."""
    return {STEP: step, "cache": step, "attention_mask": tokens.new_empty((1, 1, 0, 0))}


def gathered_layers(model: Any, page_size: int) -> frozenset[int]:
    """The layers whose pages cannot be read in place. Raises what any step would."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise refusal(f"transformers has no paged cache for layers of {', '.join(sorted(others))}")
    tokens, trial = torch.arange(2, device=model.device)[None], Trial(config, page_size)
    given = {"input_ids": tokens, "position_ids": tokens, **step_arguments(trial, tokens)}
    try:
        with torch.no_grad():
            model(**given, use_cache=False)
    except AttributeError as error:
        if error.obj is not trial:
            raise
        raise refusal(f"{type(model).__name__} asks a paged cache for {error.name}") from None
    if missed := set(range(config.num_hidden_layers)) - trial.reached:
        raise refusal(f"layer {min(missed)} of {type(model).__name__} passes on no paged cache")
    return frozenset(trial.gathered)


def wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function, which the new one gets as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        if (stock := getattr(owner, name, None)) is None:
            _missing.append(f"{getattr(owner, '__name__', 'a module')}.{name}")
            return

        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        setattr(owner, name, call)

    return install


def register(name: str) -> None:
    def is_ours(config: Any) -> bool:
        return config is not None and config.get_text_config()._attn_implementation == name

    _wrap_start(is_ours)
    _wrap_steps()


def _wrap_start(is_ours: Callable[[Any], bool]) -> None:
    manager_class = continuous_batching.ContinuousBatchingManager
    initialization = getattr(continuous_batching, "initialization", None)

    @wraps(manager_class, "__init__")
    def start(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        model = kwargs["model"] if "model" in kwargs else args[0]
        if not is_ours(model.config):
            stock(manager, *args, **kwargs)
            return
        if _missing:
            raise refusal(f"transformers {transformers.__version__} has no {_missing[0]}")
        stock(manager, *args, **kwargs)
        config = manager.continuous_batching_config
        page_size = getattr(config, "page_size", None) or config.block_size
        getattr(config, _SETTINGS)["gathered_layers"] = gathered_layers(model, page_size)

    @wraps(manager_class, "switch_to_cb_friendly_attn")
    def keep(stock: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        config = getattr(manager, "continuous_batching_config", None)
        if config is not None and hasattr(config, _SETTINGS) != is_ours(model.config):
            raise ValueError(
                "the model has switched to or from foveal since its persistent manager was made;"
                " call destroy_cached_continuous_batching_manager() first"
            )
        if not is_ours(model.config):
            stock(manager, model, *args, **kwargs)

    is_new = hasattr(initialization, "ensure_block_table_is_available")

    @wraps(initialization, f"ensure_{'block_table' if is_new else 'decode_fast_path'}_is_available")
    def take_table(stock: Any, config: Any, batching: Any, *args: Any, **kwargs: Any) -> None:
        """transformers' own table is only for decode, and for no model with a window."""
        if not is_ours(config):
            stock(config, batching, *args, **kwargs)
            return
        setattr(batching, _SETTINGS, {"least_columns": max(batching.max_blocks_per_request, 1)})
        batching.max_blocks_per_request = 0

    # These ask whether masks are needed. Without them, graphs and overlapped steps are the default.
    for module in (initialization, continuous_batching.cache):
        if hasattr(module, "is_flash_attention_requested"):

            @wraps(module, "is_flash_attention_requested")
            def needs_no_mask(stock: Any, config: Any = None, *args: Any, **kwargs: Any) -> Any:
                return is_ours(config) or stock(config, *args, **kwargs)


def _wrap_steps() -> None:
    inputs = getattr(continuous_batching, "input_outputs", None)
    inputs_class = getattr(inputs, "ContinuousBatchingIOs", None)

    @wraps(inputs_class, "__init__")
    def attach(stock: Any, io: Any, *args: Any, **kwargs: Any) -> None:
        stock(io, *args, **kwargs)
        given = _signature(stock).bind(io, *args, **kwargs).arguments
        if (settings := getattr(given.get("continuous_batching_config"), _SETTINGS, None)) is None:
            return
        setattr(io.cache, _PAGES, pages := Pages(io.cache, **settings))
        if pages.never_gathers:  # each step copies the whole list to the GPU
            most = io.read_index_storage.shape[1] // pages.page_size + io.max_requests_per_batch + 1
            io.read_index_storage = io.read_index_storage[:, :most]

    @wraps(inputs_class, "reset")
    def finish_reset(stock: Any, io: Any) -> None:
        """transformers 5.17 clears the inputs on a stream that the next batch ignores."""
        stock(io)
        if hasattr(io.cache, _PAGES) and io.input_ids.is_cuda:
            torch.cuda.current_stream(io.input_ids.device).synchronize()

    @wraps(inputs_class, "prepare_batch_tensors")
    def prepare(stock: Any, io: Any, *args: Any, **kwargs: Any) -> Any:
        if (pages := getattr(io.cache, _PAGES, None)) is None:
            return stock(io, *args, **kwargs)
        given = _signature(stock).bind(io, *args, **kwargs).arguments
        pages.plan(given["requests_in_batch"])
        # With 0, transformers would list nothing.
        given["max_kv_read"] = 1 if all(pages.columns) else max(given["max_kv_read"], 1)
        return stock(**given)

    @wraps(continuous_batching.PagedAttentionCache, "extend_read_and_write_indices")
    def list_pages(stock: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        pages = getattr(cache, _PAGES, None)
        return stock(cache, *args, **kwargs) if pages is None else pages.extend_indices(*args)

    @wraps(inputs_class, "get_model_kwargs")
    def add_step(stock: Any, io: Any, *args: Any, **kwargs: Any) -> Any:
        given = stock(io, *args, **kwargs)
        if (pages := getattr(io.cache, _PAGES, None)) is None:
            return given
        offsets = given["cu_seq_lens_q"]
        of_keys = {kind: each[: len(offsets)] for kind, each in io.cumulative_seqlens_k.items()}
        step = Step(io.cache, pages, offsets, of_keys, io.read_index_storage, given["write_index"])
        return given | step_arguments(step, given["input_ids"])

    @wraps(inputs_class, "_get_graph_key")
    def graph_key(stock: Any, io: Any) -> Any:
        if (pages := getattr(io.cache, _PAGES, None)) is None:
            return stock(io)
        key = (io.num_q_tokens, pages.is_decode, *pages.columns)
        return key if all(pages.columns) else (*key, io.max_kv_read)

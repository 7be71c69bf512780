"""Calls of `append_latent`, described by data. The cache must be exact afterwards."""

import itertools
import zlib
from dataclasses import dataclass, field, replace

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES
from foveal.check.case import SHORT_NAMES, UNALIGNED, BackEnd, Case, Options, gaussian, read_results
from foveal.check.compare import Mismatch, require_equal
from foveal.check.latent.caches import FORMATS, Format, PlacedCache
from foveal.check.memory import ROW_MAJOR, Device, HostArray, Layout, Placed
from foveal.reference.latent import PACKINGS, latent_values, packed_latents

_ROPE_CHANNELS = 64


@dataclass(frozen=True, kw_only=True)
class AppendLatentCase(Case):
    dtype: str = "bfloat16"
    form: Format = field(default_factory=Format)
    tokens: int = 21
    page_size: int = 4
    page_padding: int = 0
    skipped: float = 0.1  # the share of tokens whose slot is negative
    special: bool = False
    pair: bool = False  # x comes in two parts
    head_axis: bool = False
    index_dtype: str = "int64"
    layout: Layout = ROW_MAJOR

    def suits(self, back_end: BackEnd) -> bool:
        return back_end == "cpu" or self.dtype != "float32"

    def run(self, device: Device) -> float:
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        shape = (2 + 2 * self.tokens // self.page_size, self.page_size, self.form.channels)
        old = self.form.store(gaussian(rng, shape, "float32"), self.dtype, rng)
        slots = rng.permutation(shape[0] * shape[1])[: self.tokens].astype(self.index_dtype)
        slots[rng.random(self.tokens) < self.skipped] = -1
        x = self._rows(rng)

        rows = x[:, None] if self.head_axis else x
        parts = np.split(rows, [-_ROPE_CHANNELS], -1) if self.pair else [rows]
        inputs = {f"x[{i}]": Placed(device, part, self.layout) for i, part in enumerate(parts)}
        new = tuple(each.array for each in inputs.values())
        inputs["slots"] = Placed(device, slots, ROW_MAJOR)
        cache = PlacedCache(device, old, self.page_padding)
        arguments = (new if self.pair else new[0], cache.array, inputs["slots"].array)
        self.repeat(lambda: foveal.append_latent(*arguments), device, {"cache": cache.placed})
        read_results(inputs, {})

        stored, kept_padding = cache.read()
        if not kept_padding:
            raise Mismatch("the padding between the cache's pages was written")
        wanted = latent_values(old.data if self.form.e4m3 else old).reshape(-1, shape[-1])
        if self.tokens:
            wanted[slots[slots >= 0]] = self._rounded(x, old)[slots >= 0]
        require_equal("cache", latent_values(stored), wanted.reshape(shape))
        return 0.0

    def _rows(self, rng: np.random.Generator) -> HostArray:
        x = gaussian(rng, (self.tokens, self.form.channels), "float32")
        x *= 300 ** rng.uniform(-1.5, 1, (self.tokens, self.form.channels // 64)).repeat(64, -1)
        x[::3, 127] = -448  # a maximum in a group's last place, whose scale is exact
        if self.special:
            x[::2] = 0
            x[1::4, :4] = np.nan, np.inf, -np.inf, -0.0
        return x.astype(FLOAT_TYPES[self.dtype])

    def _rounded(self, x: HostArray, cache: foveal.Quantized) -> HostArray:
        if self.form.last in PACKINGS:
            return latent_values(packed_latents(x[None], self.form.last)).squeeze(0)
        if self.form.e4m3:
            codes: HostArray = reference.quantize(x, scale=cache.scale)[0]
            return codes
        return x


def all_cases() -> list[AppendLatentCase]:
    cases = [
        AppendLatentCase(f"{form}", form=form, dtype=dtype)
        for form, dtype in itertools.product(FORMATS, SHORT_NAMES)
    ]
    options: dict[str, Options] = {
        "special": {"special": True},
        "pair": {"pair": True},
        "pair-unaligned": {"pair": True, "head_axis": True, "layout": UNALIGNED},
        "page-1": {"page_size": 1, "page_padding": 30, "index_dtype": "int32"},
        "page-48": {"page_size": 48, "head_axis": True},
        "no-tokens": {"tokens": 0},
    }
    for (name, option), last in itertools.product(options.items(), (576, 656, 584, 132)):
        cases.append(AppendLatentCase(f"{name}-{last}", form=Format(last), **option))
    return [
        replace(case, name=f"latent-append-{case.name}/{SHORT_NAMES[case.dtype]}") for case in cases
    ]

#include "foveal/select_tokens.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/latent_inputs.h"
#include "api/outputs.h"
#include "api/paged_indices.h"
#include "api/paged_inputs.h"
#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/latent_keys.h"
#include "core/token_problem.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr std::array kInt32Only{DType::int32};
constexpr std::array kIndexerTypes{DType::float32, DType::float16, DType::bfloat16,
                                   DType::float8_e4m3};

Argument queries_of(const Tensor& index_q) {
  const Argument q({"index_q"}, index_q, kIndexerTypes);
  q.require_rank(3, "[T, H, 128]");
  const std::int64_t heads = index_q.shape[1];
  if (heads < 1 || heads > kMostIndexHeads || index_q.shape[2] != kIndexChannels) {
    fail(ErrorKind::value, "index_q has shape ", q.shape(), ", but must have 1 to ",
         kMostIndexHeads, " heads of ", kIndexChannels, " channels");
  }
  if (backend_for(q) == Backend::gpu) require_half_precision_on_gpu(q);
  return q;
}

TokenProblem problem_of(const Argument& q, const Tensor& weights, const Outputs& outputs) {
  outputs.check_input(q);
  const int heads = q.count(1, "heads");
  const Argument factors = outputs.input({"weights"}, weights, kFloat32Only);
  factors.require_shape({q.count(0, "tokens"), heads}, "a weight for each token and head");
  return {.device = q.tensor().device,
          .heads = heads,
          .q = q.rows(false),
          .weights = factors.row_scalars(false)};
}

void require_keys_for(const Argument& q, const Argument& cache, int channels) {
  if (channels != kIndexChannels) {
    fail(ErrorKind::value, cache.name(), " has shape ", cache.shape(),
         ", but the indexer's last axis must be 128 channels, or 132 bytes");
  }
  if (backend_for(q) == Backend::gpu) require_half_precision_on_gpu(cache);
  if (!is_float8(q.tensor().dtype) && !is_float8(cache.tensor().dtype)) cache.require_dtype_of(q);
}

Cache paged_cache(const Argument& q, const Argument& cache, const LatentCache& stored) {
  require_keys_for(q, cache, stored.channels);
  const int bytes = size_of(stored.dtype);
  const Rows rows{
      stored.data, stored.dtype, {stored.page_stride / bytes, stored.row_stride / bytes}};
  if (!is_packed(stored.format)) return {rows, {stored.scale}};
  constexpr int kScaleBytes = sizeof(float);
  if (reinterpret_cast<std::uintptr_t>(stored.data) % kScaleBytes != 0 ||
      stored.page_stride % kScaleBytes != 0) {
    fail(ErrorKind::value, cache.name(), " has strides ", cache.strides(),
         " and starts at address ", cache.tensor().data, ", but each page must be aligned to ",
         kScaleBytes, " bytes");
  }
  return {rows,
          {reinterpret_cast<const float*>(stored.scales(0, 0)),
           {.batch = stored.page_stride / kScaleBytes, .token = 1}}};
}

void dispatch(const TokenProblem& problem, Backend backend, const Context& context) {
  if (backend == Backend::gpu) {
    gpu::select_tokens(problem, context);
  } else {
    cpu::select_tokens(problem);
  }
}

void require_whole_requests(const Latents& keys) {
  if (keys.tokens || keys.counts || keys.window.left != -1 || keys.window.right != -1) {
    const char* const lists = keys.tokens ? kKeysNames.tokens : kKeysNames.counts;
    fail(ErrorKind::not_implemented, keys.tokens || keys.counts ? lists : kKeysNames.window,
         " is given, but select_tokens searches all the rows that a token sees");
  }
  if (!keys.block_table) {
    fail(ErrorKind::value, kKeysNames.block_table, " is absent, but select_tokens needs it");
  }
}

void run(const SelectTokensArgs& args, const Context& context) {
  const Argument q = queries_of(args.index_q);
  const Backend backend = backend_for(q);
  if (args.topk < 1 || args.topk >= kMaxTokens) {
    fail(ErrorKind::value, "topk is ", args.topk, ", but must be from 1 to ", kMaxTokens - 1);
  }
  Outputs outputs(q);
  outputs.add({{"out"}, args.out, kInt32Only})
      .require_shape({q.count(0, "tokens"), args.topk}, "topk entries for each token");
  TokenProblem problem = problem_of(q, args.weights, outputs);
  problem.lists = static_cast<std::int32_t*>(args.out.data);
  problem.list_stride = args.out.strides[0];
  problem.entry_stride = args.out.strides[1];
  problem.topk = static_cast<int>(args.topk);

  require_whole_requests(args.keys);
  problem.keys = latent_keys(args.keys, kKeysNames, args.rows, q, backend, outputs);
  problem.cache =
      paged_cache(q, {{kKeysNames.cache}, args.keys.cache, kIndexerTypes}, problem.keys.cache);
  if (q.empty()) return;
  if (checks_index_values(backend)) {
    check_index_values(problem.keys, args.keys, kKeysNames, {backend, problem.device, context});
  }
  dispatch(problem, backend, context);
}

void set_paged_keys(TokenProblem& problem, const ScoreTokensArgs& args, const Argument& q,
                    const Argument& cache, const Argument& table, const Outputs& outputs) {
  const LatentCache stored =
      latent_cache(cache, "scale", pointer_to(args.scale), backend_for(q), outputs);
  problem.cache = paged_cache(q, cache, stored);
  table.require_rank(2, "[B, columns]");
  PagedBatch& batch = problem.keys.batch;
  batch.requests = table.count(0, "requests");
  batch.request_tokens = batch.tokens / std::max(batch.requests, 1);
  if (batch.requests * batch.request_tokens != batch.tokens) {
    fail(ErrorKind::value, "index_q has ", batch.tokens, " tokens, but must have equally many for",
         " each of block_table's ", batch.requests, " rows");
  }
  batch.pages = stored.pages;
  batch.page_slots = stored.page_slots;
  batch.table_columns = table_columns(table, batch.requests, batch.page_size());
  batch.table = table.index_vector();
  batch.table.stride = table.tensor().strides[1];
  batch.table_stride = table.tensor().strides[0];
  problem.spans.keys = batch.most_keys();
}

void set_flat_keys(TokenProblem& problem, const ScoreTokensArgs& args, const Argument& q,
                   const Argument& cache, const Outputs& outputs) {
  cache.require_rank(2, "[N, 128], as block_table is absent");
  require_keys_for(q, cache, cache.count(1, "channels"));
  const int keys = problem.spans.keys = cache.count(0, "keys");
  const Tensor& tensor = cache.tensor();
  const Tensor page{.data = tensor.data,
                    .dtype = tensor.dtype,
                    .device = tensor.device,
                    .rank = 3,
                    .shape = {1, keys, kIndexChannels},
                    .strides = {0, tensor.strides[0], tensor.strides[1]}};
  problem.cache.rows = cache_rows({cache.name(), page, kIndexerTypes}, backend_for(q));
  if (args.scale) {
    cache.require_scalable();
    const Argument scale = outputs.input({"scale"}, *args.scale, kFloat32Only);
    scale.require_shape({keys}, "one scale for each key");
    problem.cache.scale = {static_cast<const float*>(args.scale->data), {.token = scale.stride(0)}};
  }
  PagedBatch& batch = problem.keys.batch;
  batch.requests = batch.pages = batch.table_columns = 1;
  batch.request_tokens = batch.tokens;
  batch.page_slots = Divisor(std::max(keys, 1));
}

void check_spans(TokenProblem problem, const ScoreTokensArgs& args, const IndexReader& reader) {
  PagedBatch& batch = problem.keys.batch;
  KeySpans& spans = problem.spans;
  const HostIndices starts = reader.vector("starts", spans.starts, batch.tokens);
  const HostIndices ends = reader.vector("ends", spans.ends, batch.tokens);
  spans.starts = starts.view();
  spans.ends = ends.view();
  std::optional<HostTable> table;
  if (args.block_table) {
    batch.table =
        table.emplace(reader.table("block_table", *args.block_table)).view(batch.table.stride);
  }
  for (int token = 0; token < batch.tokens; ++token) {
    if (args.starts) starts.require_within(token, spans.keys, "the number of keys");
    const Span keys = spans.of(token);
    ends.require_within(token, std::max(spans.most_end(keys.begin), keys.begin),
                        "as there are no more keys, or no more columns in scores");
    if (table) require_pages(problem.keys.batch, "block_table", token / batch.request_tokens, keys);
  }
}

void run(const ScoreTokensArgs& args, const Context& context) {
  const Argument q = queries_of(args.index_q);
  const Backend backend = backend_for(q);
  const int tokens = q.count(0, "tokens");
  Outputs outputs(q);
  const Argument& scores = outputs.add({{"scores"}, args.scores, kFloat32Only});
  scores.require_rank(2, "[T, columns]");
  scores.require_shape({tokens, args.scores.shape[1]}, "a row for each token");
  scores.require_adjacent_channels();
  TokenProblem problem = problem_of(q, args.weights, outputs);
  problem.scores = static_cast<float*>(args.scores.data);
  problem.scores_stride = args.scores.strides[0];

  const auto bounds = [&](const char* name, const Tensor& tensor) {
    const Argument vector = outputs.input({name}, tensor, kIndexTypes);
    vector.require_shape({tokens}, "one entry for each token");
    return vector.index_vector();
  };
  problem.spans = {.starts = args.starts ? bounds("starts", *args.starts) : IndexVector{},
                   .ends = bounds("ends", args.ends),
                   .columns = scores.count(1, "columns"),
                   .from_start = args.from_start};
  problem.keys.batch.tokens = tokens;
  const Argument cache = outputs.input({"cache"}, args.cache, kIndexerTypes);
  if (args.block_table) {
    set_paged_keys(problem, args, q, cache,
                   outputs.input({"block_table"}, *args.block_table, kIndexTypes), outputs);
  } else {
    set_flat_keys(problem, args, q, cache, outputs);
  }
  if (q.empty()) return;
  if (checks_index_values(backend)) check_spans(problem, args, {backend, problem.device, context});
  dispatch(problem, backend, context);
}

}  // namespace
}  // namespace api

void select_tokens(const SelectTokensArgs& args, const Context& context) {
  api::run(args, context);
}

void score_tokens(const ScoreTokensArgs& args, const Context& context) { api::run(args, context); }

}  // namespace foveal

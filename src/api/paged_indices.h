// Checks of the index values in calls on a paged cache. Only those that a call reads must make
// sense: servers leave anything in the rest.
#pragma once

#include "api/index_values.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "foveal/paged.h"

namespace foveal::api {

// The table, which is on the host, must name a page for each of these keys of a request.
void require_pages(const PagedBatch& batch, const char* table_name, int request_idx, Span keys);

void check_index_values(const PagedProblem& problem, const PagedAttentionArgs& args,
                        const IndexReader& reader);

// `block_table` is null if the scores are the input.
void check_index_values(const SelectProblem& problem, const Tensor* block_table,
                        const IndexReader& reader);

void check_index_values(const AppendProblem& problem, const IndexReader& reader);

}  // namespace foveal::api

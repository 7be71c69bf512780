// A route is one way to run an operation: a few kernels, and the options that they know. An
// operation takes the first of its routes that covers the call's options and fits its sizes.
#pragma once

#include <algorithm>
#include <span>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/fail.h"
#include "core/fine_stage.h"
#include "core/paged_problem.h"
#include "core/trace.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/needs.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/target.h"

namespace foveal::gpu {

struct Routes;

// What a route gets besides its problem.
struct Call {
  Target target;
  const Routes& routes;    // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  const Context& context;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  audit::Log log{};        // if it is present, the route must audit the problem's indices

  // For a problem whose indices are ours, or that another kernel audits.
  [[nodiscard]] Call unaudited() const { return {target, routes, context}; }
};

template <class Problem>
struct Route {
  const char* name;
  Needs covers;
  // Whether it takes these sizes, and should beat the later routes. Null if it takes any.
  bool (*fits)(const Problem&, const Target&);
  void (*launch)(const Problem&, const Call&);

  [[nodiscard]] Route with(decltype(fits) other_fits) const noexcept {
    return {name, covers, other_fits, launch};
  }

  [[nodiscard]] Needs lacks(Needs needs) const { return without(needs, covers); }

  void require_options(const Problem& problem) const {
    const Needs unknown = lacks(needs_of(problem));
    if (unknown == Needs::none) return;
    fail(ErrorKind::not_implemented, "no GPU kernel supports the option '", name_of(unknown),
         "' with this call's other arguments; the last one tried was ", name);
  }

  // Queues the kernels on the current device.
  void run(const Problem& problem, const Call& call) const {
    require_options(problem);
    const trace::RouteScope scope(name);
    launch(problem, call);
  }
};

// No route comes after the last, so its `fits` is not asked.
template <class Problem>
using Table = std::span<const Route<Problem>* const>;

// If none serves, the last, whose `run` then says why.
template <class Problem>
const Route<Problem>& choose(Table<Problem> table, const Problem& problem, const Target& target) {
  const Needs needs = needs_of(problem);
  return **std::find_if(table.begin(), table.end() - 1, [&](const Route<Problem>* route) {
    return route->lacks(needs) == Needs::none && (!route->fits || route->fits(problem, target));
  });
}

template <class Problem>
void run(Table<Problem> table, const Problem& problem, const Call& call) {
  choose(table, problem, call.target).run(problem, call);
}

// What is left of a backward pass after its pre-pass: d_q of the live queries, and d_k and d_v of
// the sequences' keys. There are queries and keys, a tensor map can describe all rows, and d_out
// has the inputs' type. `terms` stands in for out and the LSE, which are not read. A row whose LSE
// is large gets new terms, and a new share of d_sinks; see core/large_lse.h.
struct BackwardPasses : BackwardProblem {
  RowTerms terms;
};

// Those of one set of kernels; see dispatch/routes.h.
struct Routes {
  Table<AttentionProblem> attention;
  Table<FineStage> fine_stage;
  Table<BackwardPasses> backward;
  Table<PagedProblem> paged;
  Table<SelectProblem> indexer;
  Table<DeltaProblem> delta;
  Table<DeltaBackwardProblem> delta_backward;
};

}  // namespace foveal::gpu

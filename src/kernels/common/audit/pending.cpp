#include "kernels/common/audit/pending.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "arch/runtime.h"
#include "foveal/pending_errors.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::audit {
namespace {

constexpr std::array kOperationNames{"attention",
                                     "attention_state",
                                     "attention_backward",
                                     "video_sparse_attention",
                                     "video_sparse_attention_backward",
                                     "paged_attention",
                                     "select_blocks",
                                     "rank_blocks",
                                     "select_tokens",
                                     "score_tokens",
                                     "append_kv",
                                     "latent_attention",
                                     "append_latent",
                                     "delta_rule_backward",
                                     "short_conv",
                                     "short_conv_backward",
                                     "delta_rule"};
static_assert(kOperationNames.size() == static_cast<int>(Operation::delta_rule) + 1);

constexpr std::array kFaultTexts{
    "cu_seqlens_q had an offset that fell, or lay outside the packed tokens",
    "cu_seqlens_k had an offset that fell, or lay outside the packed tokens",
    "cu_seqlens had an offset that fell, or lay outside the packed tokens",
    "q_lens had a length below 0, or above its sequence's tokens",
    "kv_lens had a length below 0, or above its sequence's tokens",
    "seq_lens had a length below 0, or beyond the columns of the table or the scores",
    "prefix_lens had a length below 0, or beyond the columns of the table or the scores",
    "q_block_sizes had a size below 0, or above the tokens in a tile",
    "kv_block_sizes had a size below 0, or above the keys in a block",
    "indptr had an offset that fell, or lay outside indices",
    "counts had a count below 0, or above the length of a row of indices",
    "indices named a column past the last block of keys",
    "inner_indices named a mask past the last in inner",
    "blocks named a tile past the last tile of keys",
    "blocks named a block past the table's last column",
    "block_table named a page that the cache does not have",
    "slots named a slot past the cache's last",
    "slots named a slot twice",
    "accepted_tokens had a count above the number of steps",
    "state_slots named a slot past the pool's last",
    "step_slots named a slot past the pool's last",
    "step_slots had fewer steps than a sequence had tokens",
    "chunk_states had fewer states than the sequences had chunks",
    "state_slots had two sequences write one slot",
    "step_slots had a sequence write a slot that another one used"};
static_assert(kFaultTexts.size() == kFaults);
static_assert(kFaults * sizeof(std::uint32_t) <= arch::kHostPageBytes);

// Lists of tokens have the faults of a block mask's lists, under their own names.
const char* text_of(Operation operation, Fault fault) {
  if (operation == Operation::latent_attention && fault == Fault::counts)
    return "counts had a count below 0, or above the length of a list";
  if (operation == Operation::latent_attention && fault == Fault::indices)
    return "tokens named a row past the table's last column, or past the cache's last slot";
  return kFaultTexts.at(static_cast<std::size_t>(fault));
}

// A stamp is a call's number times this, plus 1 more than its operation. A call in a graph has the
// number 0.
constexpr std::uint32_t kStampsPerCall = 32;
static_assert(kOperationNames.size() < kStampsPerCall);

class DeviceLog {
 public:
  Log open(Operation operation, void* stream) {
    if (const std::uint64_t context = arch::context_id(); context != context_) {
      mapped_ = static_cast<std::uint32_t*>(arch::map_host_page(words_.data()));
      context_ = context;
    }
    const std::uint32_t number = arch::is_capturing(stream) ? 0 : ++calls_;
    return {mapped_, number * kStampsPerCall + static_cast<std::uint32_t>(operation) + 1};
  }

  // The first fault of each call, by stamp.
  std::map<std::uint32_t, int> take() {
    std::map<std::uint32_t, int> faults;
    for (int fault = 0; fault < kFaults; ++fault) {
      const std::atomic_ref word(words_[fault]);
      if (word.load(std::memory_order_relaxed) == 0) continue;
      const std::uint32_t stamp = word.exchange(0, std::memory_order_relaxed);
      if (!raised_.contains(stamp)) faults.try_emplace(stamp, fault);
    }
    for (const auto& [stamp, fault] : faults) remember(stamp);
    return faults;
  }

 private:
  static constexpr std::size_t kMostRemembered = 256;

  // A call may still be running when it is blamed, and go on recording. But each replay of a graph
  // has the same stamps, and must be blamed anew.
  void remember(std::uint32_t stamp) {
    if (stamp < kStampsPerCall) return;
    if (raised_.size() == kMostRemembered) raised_.erase(raised_.begin());
    raised_.insert(stamp);
  }

  std::span<std::uint32_t, kFaults> words_{static_cast<std::uint32_t*>(arch::allocate_host_page()),
                                           kFaults};
  std::uint64_t context_ = 0;  // for which `mapped_` holds
  std::uint32_t* mapped_ = nullptr;
  std::uint32_t calls_ = 0;
  std::set<std::uint32_t> raised_;
};

struct Logs {
  std::mutex mutex;
  std::map<int, DeviceLog> of_device;
};

Logs& logs() {
  static Logs all;
  return all;
}

}  // namespace

Log open_log(int device, Operation operation, void* stream) {
  const std::scoped_lock lock(logs().mutex);
  return logs().of_device[device].open(operation, stream);
}

void raise_recorded(int device) {
  const std::scoped_lock lock(logs().mutex);
  const auto log = logs().of_device.find(device);
  if (log == logs().of_device.end()) return;
  std::string message;
  for (const auto& [stamp, fault] : log->second.take()) {
    const std::uint32_t operation = stamp % kStampsPerCall - 1;
    message += std::string("in an earlier call of ") + kOperationNames.at(operation) +
               " on cuda:" + std::to_string(device) + ", " +
               text_of(static_cast<Operation>(operation), static_cast<Fault>(fault)) + "; ";
  }
  if (message.empty()) return;
  throw PendingError(message +
                     "with FOVEAL_CHECK=1 such a call raises at once, and gives the value");
}

std::vector<int> devices_with_logs() {
  const std::scoped_lock lock(logs().mutex);
  std::vector<int> devices;
  devices.reserve(logs().of_device.size());
  for (const auto& [device, log] : logs().of_device) devices.push_back(device);
  return devices;
}

}  // namespace foveal::gpu::audit

#pragma once

namespace foveal::gpu::dense {

inline constexpr int kWarpgroupRows = 64;

// What changes the inner loop. Everything else is decided at run time.
struct Config {
  int head_dim = 0;  // smaller heads are padded with zeros by TMA
  int value_dim = 0;
  int warpgroups = 0;  // consumers, of 64 rows each
  int tile_keys = 0;
  int slots = 0;            // tiles of K or V in shared memory
  int early_steps = 0;      // of P V, 32 bytes of keys each, that go before the next Q K^T
  int staging_columns = 0;  // of the output in shared memory; 0 stores it from registers
  bool fp8 = false;
  bool q_in_registers = false;
  // It has no code for a softcap or a bias, and is slow on the tiles that a mask cuts. That makes
  // room for Q among the registers.
  bool plain_scores = false;
  bool unions = false;  // it serves only the work of unions.h
  bool alibi = false;   // it serves only calls with ALiBi, and no other does
};

}  // namespace foveal::gpu::dense

// The two blocks of a cluster have each multiplied half of the depth, and both need the whole
// scores. A warp leaves its halves in its own shared memory, and its twin in the other block reads
// them there. Storing them into the other block, by any instruction, halves the speed.
#pragma once

#include "common/hopper.cuh"

// One for each warp. Twins make the same calls in the same order.
template <int kScores>
class ScoreExchange {
 public:
  using Outbox = float4[kScores / 4][32];

  struct Barriers {
    Barrier filled, freed;

    void Init() {
      filled.Init(1);
      freed.Init(1);
    }
  };

  ScoreExchange(Barriers& barriers, void* outbox)
      : barriers_(barriers), outbox_(*static_cast<Outbox*>(outbox)) {}

  // Both twins get the same bits.
  void Sum(f32 (&scores)[kScores]) {
    const int lane = threadIdx.x % 32;
    AwaitFree();
#pragma unroll
    for (int i = 0; i < kScores; i += 4)
      outbox_[i / 4][lane] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    Tell(barriers_.filled);
    barriers_.filled.Wait(count_++);
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    u32 first;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(first)
        : "r"(SharedAddress(outbox_[0] + lane)), "r"(Twin()));
    f32 others[kScores];
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(others[i]), "=f"(others[i + 1]), "=f"(others[i + 2]), "=f"(others[i + 3])
                   : "r"(first + i / 4 * u32{sizeof(outbox_[0])})
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] += others[i];
  }

  // Nothing but the use of what was read keeps this from overtaking the reads. So it comes only
  // after the scores have become weights.
  void FreeTwin() { Tell(barriers_.freed); }
  void AwaitFree() { barriers_.freed.Wait(count_ - 1); }

 private:
  static int Twin() { return blockIdx.x % 2 ^ 1; }
  static void Tell(Barrier& barrier) {
    __syncwarp();
    if (ElectOne()) barrier.ArriveIn(Twin());
  }

  Barriers& barriers_;
  Outbox& outbox_;
  u32 count_ = 0;
};

// Hopper's instructions: mbarriers, TMA and what surrounds a wgmma.
#pragma once

#include "matmul/tiles.cuh"

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// An mbarrier. Its phases are counted from 0.
class Barrier {
 public:
  void Init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  void Arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  void ArriveIn(int block_of_cluster) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(block_of_cluster)
        : "memory");
  }

  void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Stores into the shared memory of a block of the cluster, and counts as 4 bytes there. Unlike a
  // plain store before a cluster's barrier, it needs no fence.
  void SendTo(int block_of_cluster, f32* place, f32 value) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, "
        "%1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [done]; }" ::
            "r"(SharedAddress(place)),
        "r"(address()), "r"(block_of_cluster), "f"(value)
        : "memory");
  }

  void SendTo(int block_of_cluster, float4* place, float4 values) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, "
        "%1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, "
        "%6},"
        "  [done]; }" ::"r"(SharedAddress(place)),
        "r"(address()), "r"(block_of_cluster), "f"(values.x), "f"(values.y), "f"(values.z),
        "f"(values.w)
        : "memory");
  }

  // Only the parity of `phase` counts, and phase -1 is over from the start.
  void Wait(u32 phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  u32 address() const { return SharedAddress(this); }

 private:
  u64 state_;
};

inline void PublishBarriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Stages of shared memory that are filled and read in turn.
template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  void Init(int fillers, int readers) {
    for (Barrier& barrier : full) barrier.Init(fillers);
    for (Barrier& barrier : empty) barrier.Init(readers);
  }
};

// A place in a ring.
template <int kStages>
struct Slot {
  u32 stage, lap;

  explicit Slot(u32 step) : stage(step % kStages), lap(step / kStages) {}
  void operator++() {
    if (++stage < kStages) return;
    stage = 0;
    ++lap;
  }
};

// For L2. What is read only once should not push out what is read again.
inline u64 CachePolicy(bool is_read_once) {
  u64 policy;
  if (is_read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// With `to_both`, the box lands in both blocks of the cluster, and counts on the barrier of each.
inline void LoadBox(const TensorMap& map, int k, int row, int batch, void* to, Barrier& barrier,
                    u64 policy, bool to_both = false) {
  if (to_both) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
            SharedAddress(to)),
        "l"(&map), "r"(k), "r"(row), "r"(batch), "r"(barrier.address()), "h"(u16{3}), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(to)),
        "l"(&map), "r"(k), "r"(row), "r"(batch), "r"(barrier.address()), "l"(policy)
        : "memory");
  }
}

inline void PrefetchBox(const TensorMap& map, int k, int row, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(k),
               "r"(row), "r"(batch));
}

// The first channel and the first pixel of a window, and a tap within it.
struct WindowCorner {
  int channel, w, h, d, image;
  u16 tap_w, tap_h, tap_d;
};

// One tap of the windows from `at` on.
template <bool kHasDepth>
inline void LoadWindows(const TensorMap& map, WindowCorner at, void* to, Barrier& barrier,
                        bool to_both) {
  if constexpr (kHasDepth) {
    asm volatile(
        "{ .reg .pred both; setp.ne.b32 both, %11, 0;"
        "  @both cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10}, %12;"
        "  @!both "
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10}; }" ::"r"(SharedAddress(to)),
        "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.d), "r"(at.image),
        "r"(barrier.address()), "h"(at.tap_w), "h"(at.tap_h), "h"(at.tap_d), "r"(int{to_both}),
        "h"(u16{3})
        : "memory");
  } else if (to_both) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;" ::"r"(
            SharedAddress(to)),
        "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(barrier.address()),
        "h"(at.tap_w), "h"(at.tap_h), "h"(u16{3})
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(SharedAddress(to)),
        "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(barrier.address()),
        "h"(at.tap_w), "h"(at.tap_h)
        : "memory");
  }
}

inline void StoreBox(const TensorMap& map, int column, int row, int batch, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(batch), "r"(SharedAddress(from))
      : "memory");
}

inline void StoreBulk(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(SharedAddress(from)), "r"(bytes)
               : "memory");
}

// The stores since the last one, if any, count as one box.
inline void CommitBulk() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until TMA has read all but the last kPending boxes that this thread has stored.
template <int kPending>
inline void AwaitBoxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Comes between a thread's stores to shared memory and the barrier after which TMA or wgmma reads.
inline void PublishShared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Holds in one thread of the warp. Unlike a test of the lane, it tells the compiler so.
inline bool ElectOne() {
  u32 is_elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.u32 %0, 1, 0, one; }"
               : "=r"(is_elected));
  return is_elected != 0;
}

// The number is the same in all threads of the warp, which the compiler then knows.
inline int Uniform(int number) { return __shfl_sync(~0U, number, 0); }
inline int WarpNumber() { return Uniform(threadIdx.x / 32); }

inline void SyncThreadsOf(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

inline void ArriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

inline void PrefetchMap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// For wgmma: swizzled rows of 128 or 64 bytes, one after another. An operand that is read
// transposed has the next such part of each row `panel_bytes` further on.
template <int kRowBytes = 128>
inline u64 Descriptor(u32 address, u32 panel_bytes = 16) {
  return u64{128 / kRowBytes} << 62 | u64{8 * kRowBytes / 16} << 32 | u64{panel_bytes / 16} << 16 |
         address % (1 << 18) / 16;
}

// Keeps the compiler from moving accesses to the sums across a wgmma's start or its wait.
template <int kCount>
inline void Pin(f32 (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
inline void Pin(i32 (&sums)[kCount]) {
#pragma unroll
  for (i32& sum : sums) asm volatile("" : "+r"(sum)::"memory");
}

inline void FenceWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void CommitWgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
inline void AwaitWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The producer's group leaves most of its registers to two or three groups of consumers.
template <int kConsumers>
inline void YieldRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 40 : 32));
}
template <int kConsumers>
inline void ClaimRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 232 : 160));
}

// Stores the runs of an output that a worker has collected in shared memory.
//
// L2 takes many times as long for a part of a sector as for a whole one. So where a run goes on in
// the worker's next tile, its last part of a sector moves in front of that one, and TMA stores
// whole sectors only. Unlike a thread's stores, those hold nothing up while memory is busy.
#pragma once

#include "conv/patch.cuh"

#ifdef __CUDA_ARCH__
#include "common/hopper.cuh"
#endif

// It lies as far into 16 bytes as in the output, and the sectors at its ends have room around it.
struct CollectedRun {
  i64 first;
  int from, length;
};

// Whether a tile's runs go on from those of the tile before, and into those of the next.
struct Joints {
  bool before, after;
};

// All runs begin and end at multiples of kWord elements. run_at(number) describes one.
template <class T, int kRuns, int kWord, int kThreads>
class Runs {
 public:
  static void Copy(u32 thread, const void* collected, T* out, Joints joints, auto run_at) {
    const T* from = static_cast<const T*>(collected);
    ForEachOwn(thread, [&](u32 number, bool exists) {
      const Sectors run(run_at(number), exists);
      const int begin = run.begin > 0 && !joints.before ? kSector : 0;
      if (begin < run.whole_end())
        StoreBulk(out + run.first + begin, from + run.from + begin,
                  (run.whole_end() - begin) * sizeof(T));
    });
    CommitBulk();
    if (kWord < kSector && !(joints.before && joints.after))
      StoreEnds(thread, from, out, joints, run_at);
  }

  // A barrier follows, and then the next tile's runs may be collected.
  static void MakeRoom(u32 thread, void* collected, bool is_joined, auto stored_at, auto run_at) {
    AwaitBoxes<0>();
    if (kWord == kSector || !is_joined) return;
    ForEachOwn(thread, [&](u32 number, bool exists) {
      const Sectors stored(stored_at(number), exists), next(run_at(number), exists);
      if (next.begin == 0) return;
      const auto* from = reinterpret_cast<const uint4*>(static_cast<T*>(collected) + stored.from +
                                                        stored.whole_end());
      auto* to = reinterpret_cast<uint4*>(static_cast<T*>(collected) + next.from);
      const uint4 low = from[0], high = from[1];
      to[0] = low;
      to[1] = high;
    });
  }

 private:
  static constexpr int kSector = 32 / sizeof(T);

  // A run, counted from the start of its first sector.
  struct Sectors {
    Sectors(CollectedRun run, bool exists)
        : begin(kWord < kSector && exists && run.length > 0 ? u32(run.first) % kSector : 0),
          end(exists ? begin + run.length : 0),
          from(run.from - begin),
          first(run.first - begin) {}

    int whole_end() const { return end & -kSector; }

    int begin, end, from;
    i64 first;
  };

  // A warp starts its copies one after another, so all warps take an equal share.
  static void ForEachOwn(u32 thread, auto body) {
    ForEach<kRuns, kThreads, 1>(thread % 32 * (kThreads / 32) + thread / 32, body);
  }

  // Each part of a sector takes one instruction.
  static void StoreEnds(u32 thread, const T* collected, T* out, Joints joints, auto run_at) {
    using Bits = typename Word<(kWord < kSector ? kWord : 1) * sizeof(T)>::Type;
    constexpr int kLanes = kSector / kWord;
    const int word = thread % kLanes * kWord;
    ForEach<kRuns, kThreads / kLanes, 4>(thread / kLanes, [&](u32 number, bool exists) {
      const Sectors run(run_at(number), exists);
      const int least = joints.before ? 0 : run.begin, last = run.whole_end() + word;
      const bool has_head = least > 0 && word >= least && word < run.end;
      const bool has_tail = !joints.after && (least == 0 || run.whole_end() > 0) && last < run.end;
      const auto head =
          Load<1>(reinterpret_cast<const Bits*>(collected + run.from + word), has_head);
      const auto tail =
          Load<1>(reinterpret_cast<const Bits*>(collected + run.from + last), has_tail);
      if (has_head) Store(reinterpret_cast<Bits*>(out + run.first + word), head[0]);
      if (has_tail) Store(reinterpret_cast<Bits*>(out + run.first + last), tail[0]);
    });
  }
};

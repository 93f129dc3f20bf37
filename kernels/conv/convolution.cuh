// A convolution on tensor cores. A block takes one tile: generated code gathers its patch, the
// weights stream through a ring of stages, and the sums go through shared memory to the generated
// epilogue. The steps of several blocks on one multiprocessor overlap.
#pragma once

#include "conv/patch.cuh"

#ifdef __CUDA_ARCH__

#include "common/ampere.cuh"
#include "common/hopper.cuh"
#include "common/launch.cuh"

// `Weights` is a TensorMap for wgmma, and a Matrix for mma.sync.
template <class Tile, class Weights>
class Convolution {
 public:
  // gather(place, round, call, patch, splitter), stage(staged) and epilogue(place, sums, staged).
  template <class Gather, class StageInputs, class Epilogue>
  static void Run(const Weights& weights, PlainWeights plain, Gather gather,
                  StageInputs stage_inputs, Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 shared[];
    Convolution tile(weights, shared);
    if constexpr (!Tile::kHasWeights) AwaitEarlierKernels();
    tile.Start();
    const f32 input_limit = Tile::kIsSplit ? Tf32Range::At(plain.tf32_range).input_limit : 0;
    if constexpr (Tile::kHasWeights) AwaitEarlierKernels();
    stage_inputs(shared + Tile::kStagedInputs);
    Sums sums[Tile::kPhases] = {};
    Splitter splitter;
    const auto fill = [&](u32 round) {
#pragma unroll 1
      for (u32 call = 0; call < Tile::kGathers; ++call)
        gather(tile.at_, round, call, tile.patch(), splitter);
      if constexpr (kWgmma) PublishShared();
      __syncthreads();
    };
#pragma unroll 1
    for (u32 round = 0; round < Tile::kRounds; ++round) {
      fill(round);
      tile.MultiplyRound(sums);
      if (!Tile::kIsSplit || round + 1 < Tile::kRounds) __syncthreads();
    }
    if constexpr (Tile::kIsSplit) {
      const bool is_plain = __syncthreads_or(splitter.largest >= input_limit);
      ForEachSum([&](int brick, int i) {
#pragma unroll
        for (Sums& of_phase : sums) of_phase[brick][i] *= kTf32SumUnit;
      });
      if (is_plain) {
        const f32 weight_unit = Tf32Range::At(plain.tf32_range).weight_unit;
        splitter.keeps_whole = true;
        ForEachSum([&](int brick, int i) {
#pragma unroll
          for (Sums& of_phase : sums) of_phase[brick][i] = 0;
        });
#pragma unroll 1
        for (u32 round = 0; round < Tile::kRounds; ++round) {
          fill(round);
#pragma unroll
          for (int phase = 0; phase < Tile::kPhases; ++phase)
            tile.MultiplyPlainly(plain.packed, weight_unit, round, phase, sums[phase]);
          __syncthreads();
        }
      }
    }
    tile.Stage(sums);
    AwaitStagedInputs();
    __syncthreads();
    epilogue(tile.at_, reinterpret_cast<f32*>(shared), shared + Tile::kStagedInputs);
  }

 private:
  using Sums = f32[Tile::kBricks][Tile::kColumns / 2];
  static constexpr bool kWgmma = kIsSame<Weights, TensorMap>;
  static constexpr int kThreads = 128 * Tile::kGroups;
  static constexpr int kWeightsBytes = Tile::kColumns * kStepBytes;
  static constexpr int kZeros = Tile::kPartUnits * (Tile::kIsSplit ? 2 : 1);
  static constexpr int kBarrierBytes = Tile::kStages * sizeof(Barrier);
  // Tensor cores truncate as they add, so fp32 sums move to ordinary registers this often.
  static constexpr u32 kStepsPerPromotion = 10;
  static_assert(Tile::kStages * kWeightsBytes + (kZeros + Tile::kZeroUnits) * 16 + kBarrierBytes <=
                Tile::kSharedBytes);

  Convolution(const Weights& weights, u8* shared)
      : weights_(weights),
        shared_(shared),
        at_(Tile::At(blockIdx.x)),
        warp_(__shfl_sync(~0U, threadIdx.x / 32, 0)),
        next_step_(FirstStep(0)) {}

  uint4* patch() const { return reinterpret_cast<uint4*>(shared_ + Tile::kStages * kWeightsBytes); }
  u8* stage(u32 number) const { return shared_ + number * kWeightsBytes; }
  Barrier& full(u32 stage) const {
    return reinterpret_cast<Barrier*>(shared_ + Tile::kSharedBytes - kBarrierBytes)[stage];
  }
  u32 group() const { return Tile::kGroups == 1 ? 0 : warp_ / 4; }
  u32 FirstStep(int phase) const { return Tile::FirstStep(at_.pass * Tile::kPhases + phase); }

  // The weights of the next step that has none yet.
  void LoadInto(u32 number) {
    if (next_round_ < Tile::kRounds && next_step_ < FirstStep(Tile::kPhases)) {
      const AlongK along = Tile::WeightsAt(next_step_);
      const int k = along.first + next_round_ * along.per_round;
      if constexpr (!kWgmma) {
        CopyRows<Tile::kColumns, kThreads>(weights_, at_.group, at_.channel, Tile::kGroupChannels,
                                           k * sizeof(typename Tile::Operand), stage(number));
      } else if (warp_ == 0 && ElectOne()) {
        full(number).ArriveExpecting(kWeightsBytes);
        LoadBox(weights_, k, at_.channel, at_.group, stage(number), full(number),
                CachePolicy(false));
      }
      if (++next_step_ == FirstStep(Tile::kPhases)) {
        next_step_ = FirstStep(0);
        ++next_round_;
      }
    }
    if constexpr (!kWgmma) CommitCopies();
  }

  void Start() {
    if (!kWgmma || warp_ == 0) {
      if constexpr (kWgmma) {
        if (threadIdx.x < Tile::kStages) full(threadIdx.x).Init(1);
        PublishShared();
        __syncwarp();
      }
#pragma unroll 1
      for (u32 number = 0; number < Tile::kStages; ++number) LoadInto(number);
    }
    ForEach<Tile::kZeroUnits, kThreads, 1>(threadIdx.x, [&](u32 unit, bool exists) {
      if (exists) patch()[kZeros + unit] = {};
    });
  }

  template <class Visit>
  static void ForEachSum(Visit visit) {
#pragma unroll
    for (int brick = 0; brick < Tile::kBricks; ++brick) {
#pragma unroll
      for (int i = 0; i < Tile::kColumns / 2; ++i) visit(brick, i);
    }
  }

  // Keeps the compiler from moving accesses to the sums across a wgmma's start or its wait.
  static void Pin(Sums& sums) {
    ForEachSum([&](int brick, int i) { asm volatile("" : "+f"(sums[brick][i])); });
  }

  void MultiplyRound(Sums (&sums)[Tile::kPhases]) {
    constexpr bool kAreInFlight = kWgmma && !Tile::kPromotes;
    const auto pin = [&] {
#pragma unroll
      for (Sums& of_phase : sums) Pin(of_phase);
    };
    if constexpr (kAreInFlight) pin();
#pragma unroll
    for (int phase = 0; phase < Tile::kPhases; ++phase) MultiplyPhase(phase, sums[phase]);
    if constexpr (kAreInFlight) {
      AwaitWgmma<0>();
      pin();
    }
  }

  void MultiplyPhase(int phase, Sums& sums) {
    const u32 end = FirstStep(phase + 1);
    const u32 leftover = Tile::Leftover(at_.pass * Tile::kPhases + phase);
    if constexpr (!Tile::kPromotes) return MultiplySteps(FirstStep(phase), end, leftover, sums);
#pragma unroll 1
    for (u32 first = FirstStep(phase); first < end; first += kStepsPerPromotion) {
      const bool is_last = first + kStepsPerPromotion >= end;
      Sums part = {};
      if constexpr (kWgmma) Pin(part);
      MultiplySteps(first, is_last ? end : first + kStepsPerPromotion, is_last ? leftover : 0,
                    part);
      if constexpr (kWgmma) {
        AwaitWgmma<0>();
        Pin(part);
      }
      ForEachSum([&](int brick, int i) { sums[brick][i] += part[brick][i]; });
    }
  }

  void MultiplySteps(u32 first, u32 end, u32 leftover, Sums& sums) {
#pragma unroll Tile::kUnrolledSteps
    for (u32 number = first; number + (leftover > 0) < end; ++number)
      MultiplyStep<true>(number, Step::kSlices, sums);
    if (leftover > 0) MultiplyStep<false>(end - 1, leftover, sums);
  }

  template <bool kIsWhole>
  void MultiplyStep(u32 number, int slices, Sums& sums) {
    const Step step = Tile::StepAt(number);
    const u32 previous = stage_;
    if (++stage_ == Tile::kStages) {
      stage_ = 0;
      ++lap_;
    }
    // Once all threads are past the step before, its stage takes the next weights.
    const auto refill = [&] {
      __syncthreads();
      if (previous != kNoStage && (!kWgmma || warp_ == 0)) LoadInto(previous);
    };
    if constexpr (kWgmma) {
      full(stage_).Wait(lap_);
    } else {
      AwaitCopies<Tile::kStages - 2>();
      refill();
    }
#pragma unroll
    for (int i = 0; i < Step::kSlices - !kIsWhole; ++i) {
      if (i > 0 && i >= slices) break;
      if constexpr (kWgmma) {
        // No branch may lie between a fence and its commit.
        if (i == 0 || !kIsWhole) FenceWgmma();
        IssueWgmmas(step.slices[i], i, sums);
        if (i == Step::kSlices - 1 || !kIsWhole) CommitWgmma();
      } else {
        MultiplyInWarp(step.slices[i], i, sums);
      }
    }
    if constexpr (kWgmma && Tile::kRefills) {
      AwaitWgmma<1>();
      refill();
    }
  }

  // The patch is not swizzled, so a brick can begin at any place.
  void IssueWgmmas(Slice slice, int in_stage, Sums& sums) const {
    const u32 origin = SharedAddress(patch()) % (1 << 18) / 16;
    const u64 b = Descriptor(0) | u32(Descriptor(SharedAddress(shared_))) +
                                      stage_ * (kWeightsBytes / 16) + in_stage * (kSliceBytes / 16);
    const bool has_zeros = Tile::kZeroUnits > 0 && slice.apart() == 0;
#pragma unroll
    for (int brick = 0; brick < Tile::kBricks; ++brick) {
      const u32 corner = group() * Tile::kGroupUnits + Tile::BrickPlace(brick);
      const u32 to_zeros = has_zeros ? kZeros - corner - slice.place() << 16 : 0;
      Tile::Wgmma(sums[brick],
                  u64{Tile::kBrickPitch} << 32 | origin + corner + slice.place_and_apart + to_zeros,
                  b, true);
    }
  }

  void MultiplyInWarp(Slice slice, int in_stage, Sums& sums) const {
    const u32 lane = threadIdx.x % 32;
    const u32 cell = (warp_ % 4 * 2 + lane / 8 % 2) * Tile::kBrickPitch + lane % 8;
    const bool reads_zeros = Tile::kZeroUnits > 0 && slice.apart() == 0 && lane >= 16;
    const u32 place = group() * Tile::kGroupUnits + slice.place() + lane / 16 * slice.apart();
    u32 cells[Tile::kBricks][4];
#pragma unroll
    for (int brick = 0; brick < Tile::kBricks; ++brick)
      LoadFragment(patch() + cell + (reads_zeros ? kZeros : place + Tile::BrickPlace(brick)),
                   cells[brick]);
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += 16) {
      u32 columns[4];
      LoadFragment(stage(stage_) + Swizzled(column + lane % 16, in_stage * 2 + lane / 16), columns);
#pragma unroll
      for (int brick = 0; brick < Tile::kBricks; ++brick)
        Mma<Tile::kOperands>(cells[brick], columns, sums[brick] + column / 2);
    }
  }

  // One round of a phase without tensor cores, and with the weights from global memory.
  void MultiplyPlainly(const Matrix& packed, f32 weight_unit, u32 round, int phase,
                       Sums& sums) const {
    const u32 lane = threadIdx.x % 32;
    const u32 cell = group() * Tile::kGroupUnits + warp_ % 4 * 2 * Tile::kBrickPitch + lane / 4;
    const u8* weights = packed.data + at_.group * packed.batch_stride;
    ForEachChunk<Tile>(at_.pass * Tile::kPhases + phase, round, [&](u32 place, int k) {
      ForEachSum([&](int brick, int i) {
        const u32 channel =
            min(at_.channel + i / 4 * 8 + lane % 4 * 2 + i % 2, u32{Tile::kGroupChannels - 1});
        const auto* own = reinterpret_cast<const f32*>(weights + channel * packed.pitch) + k;
        sums[brick][i] += PlainDot(
            patch() + cell + place + Tile::BrickPlace(brick) + i / 2 % 2 * Tile::kBrickPitch, own,
            weight_unit);
      });
    });
  }

  void Stage(const Sums (&sums)[Tile::kPhases]) const {
    const u32 lane = threadIdx.x % 32;
    f32* own = reinterpret_cast<f32*>(shared_) + group() * Tile::kStagedGroup +
               warp_ % 4 * 2 * Tile::kStagedRun + lane / 4 * Tile::kStagedCell +
               lane % 4 * 2 * Tile::kStagedChannel;
    ForEachSum([&](int brick, int i) {
#pragma unroll
      for (int phase = 0; phase < Tile::kPhases; ++phase) {
        own[Tile::StagedPlace(brick * Tile::kPhases + phase) + i / 2 % 2 * Tile::kStagedRun +
            (i / 4 * 8 + i % 2) * Tile::kStagedChannel] = sums[phase][brick][i];
      }
    });
  }

  static constexpr u32 kNoStage = ~0U;

  const Weights& weights_;
  u8* const shared_;
  const Place at_;
  const u32 warp_;
  u32 stage_ = kNoStage, lap_ = 0;  // Of the step that is being multiplied.
  u32 next_step_, next_round_ = 0;  // To be loaded.
};

#endif

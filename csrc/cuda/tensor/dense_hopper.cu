// The dense product for Hopper. A cluster of two blocks works through tiles of 256 x 256: each block has 128 rows of
// `a`, and fetches half of `b` for both. One thread drives the copy engine, one warp fetches the columns' scales, and
// two warpgroups multiply.
#include "cuda/tensor/dense.cuh"
#include "cuda/tensor/hopper.cuh"

namespace qc::tensor {
namespace {

constexpr int kTile = 256, kThreads = 3 * kGroupThreads, kStages = 4, kSlabs = 2;

struct Shared {
  uint8_t a[kStages][kBoxBytes], b[kStages][2][kBoxBytes];
  uint8_t slabs[8][kSlabs][16 * kLineBytes];  // each warp's results on their way out, 64 columns at a time
  ColumnTable<kTile> columns;
  Handover stages[kStages], table;
};

struct Maps {
  CUtensorMap a, b, out;
};

struct Tiling {
  int rows, columns, steps;
};

// How results leave. The copy engine stores aligned rows of 16 bits that need no zero points, and the threads all else.
// Each way is a kernel of its own: jumping over the others' code costs 2 µs when the caches are cold.
enum class Exit { BoxedFloat16, BoxedBFloat16, ByThreads };

#ifdef QC_HOPPER

// Calls `f(top, left)` for this block's half of each of its cluster's tiles.
template <class F>
QC_DEVICE void each_tile(const Tiling& tiling, F&& f) {
  for (int tile = blockIdx.x / 2; tile < tiling.rows * tiling.columns; tile += gridDim.x / 2) {
    const Place place = place_of<8>(tile, tiling.rows, tiling.columns);
    f(place.row * kTile + int(blockIdx.x % 2) * 128, place.column * kTile);
  }
}

QC_DEVICE void produce(Shared& shared, const Maps& maps, const Tiling& tiling) {
  const int half = blockIdx.x % 2;
  uint32_t count = 0;
  each_tile(tiling, [&](int top, int left) {
    for (int step = 0; step < tiling.steps; ++step, ++count) {
      const int stage = count % kStages;
      Handover& handover = shared.stages[stage];
      await_empty(handover, count / kStages);
      announce(handover, 3 * kBoxBytes);
      copy_box(shared.a[stage], handover, maps.a, step * kLineBytes, 0, top);
      copy_box_to_pair(shared.b[stage][half], handover, maps.b, step * kLineBytes, left + 128 * half);
    }
  });
}

// One warp fills the table of each tile's columns, as soon as the tile before it has been stored.
QC_DEVICE void tabulate(Shared& shared, const DenseProduct& p, const Tiling& tiling) {
  uint32_t round = 0;
  each_tile(tiling, [&](int, int left) {
    ColumnTerms terms[kTile / 32];
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) terms[i] = {p, left + 32 * i + lane_id()};
    await_empty(shared.table, round++);
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) shared.columns.set(32 * i + lane_id(), terms[i]);
    arrive_full(shared.table);
  });
}

template <class T, int N>
QC_DEVICE void multiply_line(Sum<T> (&sums)[N], Operand a, Operand b, bool keep) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int offset = 0; offset < kLineBytes; offset += 32)
    multiply_group<T>(sums, a + offset, b + offset, keep || offset);
  commit_products();
}

// Half of a warp's 16 x 256 results, rounded to 16 bits, on their way to the copy engine.
struct Outbox {
  uint8_t (&slabs)[kSlabs][16 * kLineBytes];
  const CUtensorMap& map;
  Fragment runs[2 * kSlabs][2];
  int top, left;
  bool full = false;

  // Sends the left half of the results, and keeps the right.
  template <class S>
  QC_DEVICE void fill(DType dtype, const S (&sums)[128], const RowTerms (&rows)[2], const ColumnTable<kTile>& columns) {
    finish(sums, rows, columns, 0, [&](int run, const auto& values) {
      if (run == 2 * kSlabs) send(), left += kTile / 2;
      for (int half = 0; half < 2; ++half) runs[run % (2 * kSlabs)][half] = pack(dtype, values[half]);
      full = true;
    });
  }

  QC_DEVICE void send() {
    if (!full) return;
    full = false;
    if (lane_id() == 0) await_stores();
    __syncwarp();
#pragma unroll
    for (int run = 0; run < 2 * kSlabs; ++run) {
      const uint32_t slab = shared_address(slabs[run / 2]);
      for (int half = 0; half < 2; ++half) {
        store_matrices(chunk_address(slab, 8 * half + lane_id() % 8, run % 2 * 4 + lane_id() / 8), runs[run][half]);
      }
    }
    publish_shared();
    __syncwarp();
    if (lane_id() == 0) {
      for (int i = 0; i < kSlabs; ++i) store_box(map, 2 * left + i * kLineBytes, top, shared_address(slabs[i]));
    }
  }
};

// One warpgroup's way through the stages.
struct Consumer {
  Shared& shared;
  int group;  // 0 or 1
  uint32_t count = 0;

  QC_DEVICE Operand a() const { return Operand(shared.a[count % kStages] + group * 64 * kLineBytes); }
  QC_DEVICE Operand b() const { return Operand(shared.b[count % kStages]); }
  QC_DEVICE void await_stage() { await_full(shared.stages[count % kStages], count / kStages); }
  QC_DEVICE void release_stage(uint32_t which) { release_to_pair(shared.stages[which % kStages]); }

  // What is left of the tile before goes out on the way, when the slabs have long been free. Each warp has its own step
  // for that, since all blocks storing at once fill the way to L2.
  template <class T>
  QC_DEVICE void accumulate(Sum<T> (&sums)[128], int steps, Outbox& outbox) {
    await_stage();
    multiply_line<T>(sums, a(), b(), false);
    ++count;
#pragma unroll 1
    for (int step = 1; step < steps; ++step, ++count) {
      await_stage();
      multiply_line<T>(sums, a(), b(), true);
      await_products<1>();
      release_stage(count - 1);
      if (step == threadIdx.x / 32 * 2) outbox.send();
    }
    outbox.send();
    await_products<0>();
    pin(sums);
    release_stage(count - 1);
  }

  // While one group adds its part into float32, the other has the tensor cores. Block scales cost a twentieth of the
  // time even if they are all 1, so there is a loop without them.
  template <class T, bool Scaled>
  QC_DEVICE void promote(float (&sums)[128], int steps, const DenseProduct& p, int row, int left) {
    const BlockScales sources[4] = {BlockScales::of_a(p, row), BlockScales::of_a(p, row + 8),
                                    BlockScales::of_b(p, left), BlockScales::of_b(p, left + 128)};
    float scales[4] = {1, 1, 1, 1};  // fetched a step ahead
    const auto fetch_scales = [&](int step) {
      if (Scaled && step < steps) {
        for (int i = 0; i < 4; ++i) scales[i] = sources[i].at<T>(step);
      }
    };
    fetch_scales(0);
    for (float& sum : sums) sum = 0;
    Sum<T> part[64];
    await_stage();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_line<T>(part, a(), b() + half * kBoxBytes, false);
        const float factors[2] = {scales[0] * scales[2 + half], scales[1] * scales[2 + half]};
        if (half) {  // all that the next step needs is done while these products run
          ++count;
          fetch_scales(step + 1);
          if (step + 1 < steps) await_stage();
        }
        await_products<0>();
        pin(part);
        if (half) release_stage(count - 1);
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[64 * half + i] += part[i] * factors[i / 2 % 2];
      }
    }
  }
};

template <class T, bool Promoted, Exit Way>
QC_DEVICE void consume(Shared& shared, const CUtensorMap& out, const DenseProduct& p, const Tiling& tiling, int group) {
  const int warp = (threadIdx.x - kGroupThreads) / 32;
  __builtin_assume(tiling.steps > 0);
  Consumer consumer{shared, group};
  Outbox outbox{shared.slabs[warp], out};
  uint32_t round = 0;
  each_tile(tiling, [&](int top, int left) {
    const int row = top + 16 * warp + lane_id() / 4;
    const RowTerms rows[2] = {{p, row}, {p, row + 8}};
    std::conditional_t<Promoted, float, Sum<T>> sums[128];
    if constexpr (Promoted) {
      p.blocks ? consumer.promote<T, true>(sums, tiling.steps, p, row, left)
               : consumer.promote<T, false>(sums, tiling.steps, p, row, left);
    } else {
      consumer.accumulate<T>(sums, tiling.steps, outbox);
    }
    await_full(shared.table, round++);
    if constexpr (Way == Exit::ByThreads) {
      float floats[128];
      as_floats<T>(p, sums, rows, left, floats);
      finish(floats, rows, shared.columns, 0,
             [&](int run, const auto& values) { store_run(p, row, left + 32 * run, values); });
    } else {
      outbox.top = top + 16 * warp, outbox.left = left;
      outbox.fill(Way == Exit::BoxedFloat16 ? DType::F16 : DType::BF16, sums, rows, shared.columns);
      if (Promoted) outbox.send();  // its parts need these registers
    }
    arrive_empty(shared.table);
  });
  outbox.send();
  if (lane_id() == 0) await_stores();
  __syncwarp();
}

#endif  // QC_HOPPER

template <class T, bool Promoted, Exit Way>
__global__ void QC_IN_PAIRS __launch_bounds__(kThreads, 1)
    dense_on_hopper(const __grid_constant__ Maps maps, const __grid_constant__ DenseProduct p, Tiling tiling) {
#ifdef QC_HOPPER
  Shared& shared = shared_as<Shared>();
  if (threadIdx.x < kStages) initialize(shared.stages[threadIdx.x], 16);  // eight warps in each block
  if (threadIdx.x == kStages) initialize(shared.table, 2 * kGroupThreads, 32);
  if (threadIdx.x == 32) prefetch(maps.a), prefetch(maps.b);
  if (threadIdx.x == 64 && Way != Exit::ByThreads) prefetch(maps.out);
  sync_cluster();
  // Each branch ends by waiting for the other block, which writes to this one's barriers until it is done.
  if (const int group = warp_id() / 4; group == 0) {
    give_registers();
    if (threadIdx.x == 0) produce(shared, maps, tiling);
    if (warp_id() == 1) tabulate(shared, p, tiling);
    __syncwarp();
    sync_cluster();
  } else {
    take_registers();
    consume<T, Promoted, Way>(shared, maps.out, p, tiling, group - 1);
    sync_cluster();
  }
#endif
}

}  // namespace

void multiply_on_hopper(const Context& context, const DenseProduct& p) {
  const bool boxed = p.out.dtype != DType::F32 && p.b.count % 8 == 0 && !p.a_zero.data;
  const Rows out{static_cast<const uint8_t*>(p.out.data), p.a.count, 2 * p.b.count, 2 * p.b.count};
  const Maps maps{box_map(p.a), box_map(p.b), boxed ? box_map(out, 1, 16) : CUtensorMap{}};
  const Tiling tiling{int(ceil_div(p.a.count, kTile)), int(ceil_div(p.b.count, kTile)),
                      int(ceil_div(p.a.bytes, kLineBytes))};
  // No more clusters than finish in the least number of rounds: the others would only draw power.
  const int64_t tiles = tiling.rows * tiling.columns;
  const int64_t clusters = ceil_div(tiles, ceil_div(tiles, multiprocessors(context) / 2));
  with_variant(p, [&]<class T, bool Promoted>(T, std::bool_constant<Promoted>) {
    const auto kernel = !boxed                      ? dense_on_hopper<T, Promoted, Exit::ByThreads>
                        : p.out.dtype == DType::F16 ? dense_on_hopper<T, Promoted, Exit::BoxedFloat16>
                                                    : dense_on_hopper<T, Promoted, Exit::BoxedBFloat16>;
    launch(context, kernel, {2 * clusters, kThreads, sizeof(Shared)}, maps, p, tiling);
  });
}

}  // namespace qc::tensor

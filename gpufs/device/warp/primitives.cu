// The primitives that this folder's Python declares and documents. Its constants arrive as macros.
//
// Every access to what can change is volatile assembly with a memory clobber, so the compiler neither hoists a poll out of its loop nor
// moves data across one. None uses ld.global.nc, which may serve bytes from before an acquire.

typedef long long i64;
typedef unsigned long long u64;

#define PRIMITIVE extern "C" __device__ __attribute__((always_inline))

PRIMITIVE i64 gpufs_lane_id() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane & (LANES - 1);
}

PRIMITIVE i64 gpufs_warp_id() {
  u64 block = blockIdx.x + (u64)gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  return block * ((blockDim.x * blockDim.y * blockDim.z + LANES - 1) / LANES) + thread / LANES;
}

PRIMITIVE i64 gpufs_grid_threads() {
  return (u64)gridDim.x * gridDim.y * gridDim.z * (blockDim.x * blockDim.y * blockDim.z);
}

PRIMITIVE i64 gpufs_multiply_high(i64 a, i64 b) { return __umul64hi(a, b); }
PRIMITIVE i64 gpufs_remainder(i64 a, i64 b) { return (unsigned)a % (unsigned)b; }
PRIMITIVE i64 gpufs_count_bits(i64 lanes) { return __popc((unsigned)lanes); }
PRIMITIVE i64 gpufs_first_bit(i64 lanes) { return __ffs((int)lanes) - 1; }

#define LOAD(name, instruction)                                           \
  PRIMITIVE i64 gpufs_##name(i64 word) {                                  \
    i64 value;                                                            \
    asm volatile(instruction " %0, [%1];" : "=l"(value) : "l"(word) : "memory"); \
    return value;                                                         \
  }

#define STORE(name, instruction)                                          \
  PRIMITIVE void gpufs_##name(i64 word, i64 value) {                      \
    asm volatile(instruction " [%0], %1;" ::"l"(word), "l"(value) : "memory"); \
  }

#define ATOMIC(name, instruction)                                         \
  PRIMITIVE i64 gpufs_##name(i64 word, i64 value) {                       \
    i64 old;                                                              \
    asm volatile(instruction " %0, [%1], %2;" : "=l"(old) : "l"(word), "l"(value) : "memory"); \
    return old;                                                           \
  }

LOAD(load, "ld.relaxed.gpu.global.b64")
LOAD(load_acquire, "ld.acquire.gpu.global.b64")
STORE(store, "st.relaxed.gpu.global.b64")
ATOMIC(atomic_add, "atom.relaxed.gpu.global.add.u64")
ATOMIC(atomic_add_acquire, "atom.acquire.gpu.global.add.u64")
ATOMIC(atomic_and, "atom.relaxed.gpu.global.and.b64")
ATOMIC(atomic_or, "atom.relaxed.gpu.global.or.b64")
ATOMIC(atomic_or_acquire, "atom.acquire.gpu.global.or.b64")
ATOMIC(atomic_xor, "atom.relaxed.gpu.global.xor.b64")
ATOMIC(atomic_max, "atom.relaxed.gpu.global.max.s64")

#define SWAP(name, instruction)                                           \
  PRIMITIVE i64 gpufs_##name(i64 word, i64 expected, i64 value) {         \
    i64 old;                                                              \
    asm volatile(instruction " %0, [%1], %2, %3;" : "=l"(old) : "l"(word), "l"(expected), "l"(value) : "memory"); \
    return old;                                                           \
  }

SWAP(atomic_cas, "atom.relaxed.gpu.global.cas.b64")
SWAP(atomic_cas_acquire, "atom.acquire.gpu.global.cas.b64")

PRIMITIVE i64 gpufs_load_pair_acquire(i64 vector) {
  i64 first, second;
  asm volatile("{ .reg .b128 pair;\n ld.acquire.gpu.global.b128 pair, [%2];\n mov.b128 {%0, %1}, pair; }"
               : "=l"(first), "=l"(second) : "l"(vector) : "memory");
  return second << FOLD_BITS | (first & (1 << FOLD_BITS) - 1);
}

PRIMITIVE i64 gpufs_match_pair(i64 vector, i64 value) {
  i64 first, second;
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(vector) : "memory");
  return (first == value) | (second == value) << 1;
}

PRIMITIVE i64 gpufs_load_constant(i64 word) {
  i64 value;
  asm("ld.global.b64 %0, [%1];" : "=l"(value) : "l"(word));
  return value;
}

PRIMITIVE i64 gpufs_load_int32(i64 address) { return *(volatile int *)address; }

PRIMITIVE void gpufs_prefetch(i64 word) { asm volatile("prefetch.global.L2 [%0];" ::"l"(word)); }
PRIMITIVE void gpufs_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

PRIMITIVE void gpufs_fence_host() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

LOAD(load_host, "ld.relaxed.sys.global.b64")
LOAD(load_host_acquire, "ld.acquire.sys.global.b64")
STORE(store_host, "st.relaxed.sys.global.b64")
STORE(store_host_release, "st.release.sys.global.b64")

PRIMITIVE void gpufs_store_host_pair(i64 vector, i64 first, i64 second) {
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(vector), "l"(first), "l"(second) : "memory");
}

// Bytes and vectors use generic addresses: a buffer may be in global, shared or constant memory.

PRIMITIVE i64 gpufs_load_byte(i64 address) {
  unsigned value;
  asm volatile("ld.volatile.u8 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

PRIMITIVE void gpufs_store_byte(i64 address, i64 value) {
  asm volatile("st.u8 [%0], %1;" ::"l"(address), "r"((unsigned)value) : "memory");
}

struct Vector {
  u64 low, high;
};

static __device__ __forceinline__ Vector load_vector(i64 address, bool is_still = false) {
  Vector vector;
  if (is_still) asm volatile("ld.v2.b64 {%0, %1}, [%2];" : "=l"(vector.low), "=l"(vector.high) : "l"(address) : "memory");
  else asm volatile("ld.volatile.v2.b64 {%0, %1}, [%2];" : "=l"(vector.low), "=l"(vector.high) : "l"(address) : "memory");
  return vector;
}

static __device__ __forceinline__ void store_vector(i64 address, Vector vector) {
  asm volatile("st.v2.b64 [%0], {%1, %2};" ::"l"(address), "l"(vector.low), "l"(vector.high) : "memory");
}

template <int COUNT>
static __device__ __forceinline__ void copy_exactly(i64 &target, i64 &twin, i64 &source) {
  Vector vectors[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) vectors[i] = load_vector(source + i * ROW_BYTES);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    store_vector(target + i * ROW_BYTES, vectors[i]);
    if (twin) store_vector(twin + i * ROW_BYTES, vectors[i]);
  }
  target += COUNT * ROW_BYTES, source += COUNT * ROW_BYTES, twin += twin ? COUNT * ROW_BYTES : 0;
}

PRIMITIVE void gpufs_copy_vectors(i64 target, i64 twin, i64 source, i64 count, i64 burst) {
  static_assert(BURST == 8 && SHORT_BURST == 4, "the remainder below has three bits");
  int left = count;
  if (burst == BURST) {
#pragma unroll 1
    for (; left >= BURST; left -= BURST) copy_exactly<BURST>(target, twin, source);
  }
#pragma unroll 1
  for (; left >= SHORT_BURST; left -= SHORT_BURST) copy_exactly<SHORT_BURST>(target, twin, source);
  if (left & 2) copy_exactly<2>(target, twin, source);
  if (left & 1) copy_exactly<1>(target, twin, source);
}

PRIMITIVE void gpufs_copy_shifted_vector(i64 target, i64 source) {
  Vector a = load_vector(source & ~15ll), b = load_vector((source & ~15ll) + 16);
  bool upper = source & 8;
  u64 first = upper ? a.high : a.low, second = upper ? b.low : a.high, third = upper ? b.high : b.low;
  unsigned shift = (source & 7) * 8;  // May be 0, so the left shifts go in two steps: one of 64 is undefined.
  store_vector(target, {first >> shift | second << 1 << (63 - shift), second >> shift | third << 1 << (63 - shift)});
}

// The bytes from `first` to `end` of a vector, whose byte 0 would go to `address`.
static __device__ __forceinline__ void store_part(i64 address, Vector vector, int first, int end) {
  int alignment = (int)address | first | end;
  if (!(alignment & 15)) return store_vector(address, vector);
  if (!(alignment & 3)) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      unsigned part = (i < 8 ? vector.low : vector.high) >> 8 * (i & 7);
      if (first <= i && i < end) asm volatile("st.u32 [%0], %1;" ::"l"(address + i), "r"(part) : "memory");
    }
    return;
  }
#pragma unroll 1
  for (int i = first; i < end; i++) gpufs_store_byte(address + i, (i < 8 ? vector.low : vector.high) >> 8 * (i & 7));
}

PRIMITIVE void gpufs_copy_clipped(i64 target, i64 source, i64 size_bytes, i64 start, i64 stride, i64 is_still) {
  Vector vectors[SHORT_BURST] = {};
  int step = stride, left = min(size_bytes - start, SHORT_BURST * stride), skip = start < 0 ? -start : 0;
#pragma unroll
  for (int i = 0; i < SHORT_BURST; i++)
    if (i * step < left) vectors[i] = load_vector(source + start + i * step, is_still);
#pragma unroll
  for (int i = 0; i < SHORT_BURST; i++)
    if (i * step < left) store_part(target + start + i * step, vectors[i], i ? 0 : skip, min(left - i * step, 16));
}

#define LOAD_BURST(instruction)                   \
  _Pragma("unroll") for (int i = 0; i < BURST; i++) \
      asm volatile(instruction " {%0, %1, %2, %3}, [%4];" \
                   : "=r"(v[i].x), "=r"(v[i].y), "=r"(v[i].z), "=r"(v[i].w) : "l"(sources[i]) : "memory")

static __device__ __forceinline__ void load_burst(uint4 (&v)[BURST], const i64 (&sources)[BURST], bool is_still) {
  if (is_still) { LOAD_BURST("ld.v4.b32"); } else { LOAD_BURST("ld.volatile.v4.b32"); }
}

static __device__ __forceinline__ void store_if(unsigned wanted, i64 address, uint4 v) {
  asm volatile("{ .reg .pred p;\n setp.ne.u32 p, %5, 0;\n @p st.v4.b32 [%4], {%0, %1, %2, %3}; }"
               ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(address), "r"(wanted) : "memory");
}

// The assembler keeps a burst in flight only if its loads stand together and none has a condition. So the addresses come
// first, and a lane that has no vector to move loads one that is at hand.
PRIMITIVE void gpufs_copy_ranges(i64 target, i64 source, i64 size_bytes, i64 is_still) {
  const unsigned all = ~0u, count = size_bytes / 16;
  const i64 at_hand = __shfl_sync(all, target, __ffs(__ballot_sync(all, count)) - 1);
  unsigned pitch = count;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) pitch = max(pitch, __shfl_xor_sync(all, pitch, distance));
  const unsigned inverse = (1 << 20) / pitch + 1;  // Exact for every index below, as the ranges are short.
#pragma unroll 1
  for (unsigned first = 0; first < LANES * pitch; first += BURST * LANES) {
    i64 sources[BURST];
    uint4 v[BURST];
    unsigned own = first + gpufs_lane_id(), held = 0;
#pragma unroll
    for (int i = 0; i < BURST; i++) {
      unsigned lane = (own + i * LANES) * inverse >> 20, place = own + i * LANES - lane * pitch;
      i64 start = __shfl_sync(all, source, lane);
      bool wanted = (place < __shfl_sync(all, count, lane)) & (lane < LANES);
      sources[i] = wanted ? start + place * 16 : at_hand;
      held |= wanted << i;
    }
    load_burst(v, sources, is_still);
    own = __shfl_sync(all, own, gpufs_lane_id());  // Has the places worked out again: no registers can keep them.
#pragma unroll
    for (int i = 0; i < BURST; i++) {
      unsigned lane = (own + i * LANES) * inverse >> 20, place = own + i * LANES - lane * pitch;
      i64 address = __shfl_sync(all, target, lane) + place * 16;
      store_if(held >> i & 1, address, v[i]);
    }
  }
}

// As above, but one division finds each vector's range, and no lane is left idle by the ranges that are missing.
PRIMITIVE void gpufs_copy_alike(i64 target, i64 twin, i64 source, i64 lanes, i64 size_bytes, i64 is_still, i64 at_hand) {
  const unsigned all = ~0u, pitch = size_bytes / 16, total = __popc(lanes) * pitch, inverse = (1u << 31) / pitch + 1;
  if ((unsigned)lanes & (unsigned)lanes + 1) {
    const unsigned giver = __fns(lanes, 0, gpufs_lane_id() + 1);
    target = __shfl_sync(all, target, giver), twin = __shfl_sync(all, twin, giver), source = __shfl_sync(all, source, giver);
  }
  const bool has_twins = __any_sync(all, twin != 0);
#pragma unroll 1
  for (unsigned first = 0; first < total; first += BURST * LANES) {
    i64 sources[BURST];
    uint4 v[BURST];
    unsigned own = first + gpufs_lane_id();
#pragma unroll
    for (int i = 0; i < BURST; i++) {
      const unsigned index = own + i * LANES, range = __umulhi(2 * index, inverse);
      const i64 address = __shfl_sync(all, source, range) + (index - range * pitch) * 16;
      sources[i] = index < total ? address : at_hand;
    }
    load_burst(v, sources, is_still);
#pragma unroll 1
    for (int pass = 0; pass <= has_twins; pass++) {
      own = __shfl_sync(all, own, gpufs_lane_id());
#pragma unroll
      for (int i = 0; i < BURST; i++) {
        const unsigned index = own + i * LANES, range = __umulhi(2 * index, inverse);
        const i64 start = __shfl_sync(all, pass ? twin : target, range);
        store_if(index < total && start, start + (index - range * pitch) * 16, v[i]);
      }
    }
  }
}

#define INLINE static __device__ __forceinline__

struct Half { unsigned short bits; };
struct BrainFloat { unsigned short bits; };

template <typename Number> INLINE Number widened(Number value) { return value; }
template <typename Number> INLINE void assign(Number &target, Number value) { target = value; }

INLINE float widened(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

INLINE void assign(Half &target, float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(target.bits) : "f"(value)); }

INLINE float widened(BrainFloat value) { return __uint_as_float((unsigned)value.bits << 16); }

INLINE void assign(BrainFloat &target, float value) {  // To the nearest, and of two the even one.
  const unsigned bits = __float_as_uint(value);
  target.bits = value != value ? 0x7FC0 : bits + 0x7FFF + (bits >> 16 & 1) >> 16;
}

template <typename Element, typename Sum>
struct Adder {
  INLINE void accumulate(i64 sums, i64 row, i64 row_bytes) {
    for (u64 i = gpufs_lane_id(); i < row_bytes / sizeof(Element); i += LANES)
      atomicAdd((Sum *)sums + i, widened(((Element *)row)[i]));
  }

  INLINE void add_sums(i64 row, i64 sums, i64 row_bytes) {
    for (u64 i = gpufs_lane_id(); i < row_bytes / sizeof(Element); i += LANES)
      assign(((Element *)row)[i], widened(((Element *)row)[i]) + ((Sum *)sums)[i]);
  }
};

#define BY_KIND(kind, call)                         \
  (kind == FLOAT16    ? Adder<Half, float>::call       \
   : kind == BFLOAT16 ? Adder<BrainFloat, float>::call \
   : kind == FLOAT32  ? Adder<float, float>::call      \
   : kind == FLOAT64  ? Adder<double, double>::call    \
   : kind == INT32    ? Adder<unsigned, unsigned>::call \
                      : Adder<u64, u64>::call)

PRIMITIVE void gpufs_accumulate(i64 kind, i64 sums, i64 row, i64 row_bytes) {
  BY_KIND(kind, accumulate(sums, row, row_bytes));
}

PRIMITIVE void gpufs_add_sums(i64 kind, i64 row, i64 sums, i64 row_bytes) { BY_KIND(kind, add_sums(row, sums, row_bytes)); }

// A burst's loads all come before its stores.
template <typename Unit, typename Store>
INLINE void move_units(i64 target, i64 target_step, i64 source, i64 source_step, int count, Store store) {
#pragma unroll 1
  for (; count > 0; count -= SHORT_BURST, target += SHORT_BURST * target_step, source += SHORT_BURST * source_step) {
    Unit units[SHORT_BURST];
#pragma unroll
    for (int i = 0; i < SHORT_BURST; i++) units[i] = *(Unit *)(source + (i < count ? i * source_step : 0));
#pragma unroll
    for (int i = 0; i < SHORT_BURST; i++)
      if (i < count) store(target + i * target_step, units[i]);
  }
}

template <typename Unit> struct Storer { __device__ void operator()(i64 at, Unit unit) const { *(Unit *)at = unit; } };

#define MOVE(Unit, store) move_units<Unit>(target, target_step, source, source_step, count, store)

PRIMITIVE void gpufs_copy_units(i64 target, i64 target_step, i64 source, i64 source_step, i64 count, i64 size) {
  if (size == 16) MOVE(uint4, Storer<uint4>());
  else if (size == 8) MOVE(u64, Storer<u64>());
  else if (size == 4) MOVE(unsigned, Storer<unsigned>());
  else if (size == 2) MOVE(unsigned short, Storer<unsigned short>());
  else MOVE(unsigned char, Storer<unsigned char>());
}

// In software, since only capability 8.9 and later have instructions for FP8, and those saturate.
INLINE float from_float8(unsigned bits, bool is_e5m2) {
  if (is_e5m2) return widened(Half{(unsigned short)(bits << 8)});
  const unsigned magnitude = bits & 0x7F;
  return 256 * widened(Half{(unsigned short)((bits & 0x80) << 8 | (magnitude == 0x7F ? 0x7E00 : magnitude << 7))});
}

INLINE unsigned to_float8(float value, bool is_e5m2) {
  const unsigned fraction_bits = is_e5m2 ? 2 : 3, bias = is_e5m2 ? 15 : 7, dropped = 23 - fraction_bits;
  const unsigned sign = __float_as_uint(value) >> 24 & 0x80, bits = __float_as_uint(value) & 0x7FFFFFFF;
  if (value != value) return sign | (is_e5m2 ? 0x7E : 0x7F);
  if (bits < (128 - bias) << 23) return sign | __float2int_rn(__uint_as_float(bits) * (1 << bias - 1 + fraction_bits));
  const unsigned rounded = bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped;
  return sign | min(rounded - (127 - bias << fraction_bits), is_e5m2 ? 0x7Cu : 0x7Fu);
}

struct Converter {
  int target_kind, source_kind;

  __device__ void operator()(i64 at, float value) const {
    if (target_kind == FLOAT32) *(float *)at = value;
    else if (target_kind == FLOAT16) assign(*(Half *)at, value);
    else if (target_kind == BFLOAT16) assign(*(BrainFloat *)at, value);
    else if (target_kind == FLOAT64) *(double *)at = value;
    else *(unsigned char *)at = to_float8(value, target_kind == FLOAT8_E5M2);
  }

  __device__ void operator()(i64 at, double value) const { (*this)(at, (float)value); }

  __device__ void operator()(i64 at, unsigned short bits) const {
    (*this)(at, source_kind == FLOAT16 ? widened(Half{bits}) : widened(BrainFloat{bits}));
  }

  __device__ void operator()(i64 at, unsigned char bits) const {
    (*this)(at, from_float8(bits, source_kind == FLOAT8_E5M2));
  }
};

PRIMITIVE void gpufs_convert_units(i64 target, i64 target_step, i64 source, i64 source_step, i64 count, i64 target_kind,
                                   i64 source_kind) {
  const Converter converter = {(int)target_kind, (int)source_kind};
  if (source_kind == FLOAT32) MOVE(float, converter);
  else if (source_kind == FLOAT64) MOVE(double, converter);
  else if (source_kind == FLOAT16 || source_kind == BFLOAT16) MOVE(unsigned short, converter);
  else MOVE(unsigned char, converter);
}

// In assembly, since the optimiser would spend three instructions on it. The assembler sets many predicates with one.
INLINE void xor_if(unsigned bit, unsigned &sum, unsigned term) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p xor.b32 %0, %0, %2; }" : "+r"(sum) : "r"(bit), "r"(term));
}

INLINE void xor_if(unsigned bit, u64 &sum, u64 term) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p xor.b64 %0, %0, %2; }" : "+l"(sum) : "r"(bit), "l"(term));
}

// Polynomials modulo a CRC's, reflected: the lowest bit is the highest power.
template <typename Register, int BITS, Register POLYNOMIAL>
struct Crc {
  enum : Register {  // Static constants would be variables in every kernel.
    REFLECTED = BITS != 16,  // The other's bytes and results are mirrored to suit.
    INVERSION = BITS != 16 ? ~(Register)0 : 0,
    ONE = (Register)1 << (BITS - 1),
    X = ONE >> 1,
    INVERSE_OF_X = (POLYNOMIAL ^ ONE) << 1 | 1,
  };

  INLINE constexpr Register times_x(Register value) { return value >> 1 ^ (value & 1 ? POLYNOMIAL : 0); }

  INLINE constexpr Register product(Register a, Register b) {
    Register sum = 0;
#pragma unroll 1
    for (Register bit = ONE; bit; bit >>= 1, b = times_x(b)) sum ^= a & bit ? b : 0;
    return sum;
  }

  // Of COUNT bits. It takes one instruction for each, or two in a CRC64.
  template <int COUNT>
  INLINE Register times_constant(Register bits, Register constant) {
    Register sum = 0;
#pragma unroll
    for (int i = COUNT - 1; i >= 0; i--, constant = times_x(constant))
      xor_if((unsigned)(bits >> (i & 32)) & 1u << (i & 31), sum, constant);
    return sum;
  }

  INLINE constexpr Register power(Register base, u64 exponent, Register result = ONE) {
#pragma unroll 1
    for (; exponent; exponent >>= 1, base = product(base, base))
      if (exponent & 1) result = product(result, base);
    return result;
  }

  INLINE Register mirrored(Register crc) { return REFLECTED ? crc : __brev(crc) >> 16; }

  // Take back `size_bytes` of zeros, fewer than LIMIT.
  template <int LIMIT>
  INLINE Register rewind(Register state, int size_bytes) {
    constexpr Register FACTOR = power(INVERSE_OF_X, 8 * LIMIT / 2);
    if (size_bytes & LIMIT / 2) state = times_constant<BITS>(state, FACTOR);
    if constexpr (LIMIT > 2) state = rewind<LIMIT / 2>(state, size_bytes);
    return state;
  }

  // What the INDEXth four bytes of a row add to the state at the row's end.
  template <int INDEX>
  INLINE Register part(unsigned data, unsigned state) {
    constexpr Register FACTOR = power(X, 8 * ROW_BYTES + BITS - 32 * (INDEX + 1));
    return times_constant<32>((REFLECTED ? data : __byte_perm(__brev(data), 0, 0x0123)) ^ state, FACTOR);
  }

  INLINE u64 share(u64 seed, i64 address, int size_bytes, int place) {
    const int skipped = address & 15;
    const Register inversion = place ? 0 : INVERSION;
    Register state = place ? 0 : mirrored(seed) ^ INVERSION;
    if (skipped && state) state = rewind<16>(state, skipped);
    // The assembler moves a load down to its use, so this is what keeps several rows in flight.
    if (place * 128 < size_bytes) gpufs_prefetch(address + place * 128);
    int offset = place * 16 - skipped;
#pragma unroll 1
    for (; offset < size_bytes; offset += ROW_BYTES) {
      Vector vector = load_vector(address + offset);
      if ((skipped | size_bytes) & 15 && (offset < 0 || offset + 16 > size_bytes))
        vector = {vector.low & bytes_between(-offset, size_bytes - offset),
                  vector.high & bytes_between(-offset - 8, size_bytes - offset - 8)};
      state = part<0>(vector.low, state) ^ part<1>(vector.low >> 32, (u64)state >> 32) ^ part<2>(vector.high, 0) ^
              part<3>(vector.high >> 32, 0);
    }
    return mirrored(rewind<ROW_BYTES>(state, offset - size_bytes) ^ inversion);
  }

  INLINE u64 shift(u64 crc, u64 size_bytes) { return mirrored(power(X, 8 * size_bytes, mirrored(crc))); }

  INLINE u64 bytes_before(int end) { return end <= 0 ? 0 : end >= 8 ? ~0ull : (1ull << 8 * end) - 1; }
  INLINE u64 bytes_between(int first, int end) { return bytes_before(end) & ~bytes_before(first); }
};

#define BY_GUARD(guard, call)                                    \
  (guard == 32   ? Crc<unsigned, 32, CRC32_POLYNOMIAL>::call     \
   : guard == 16 ? Crc<unsigned, 16, CRC16_POLYNOMIAL>::call     \
                 : Crc<u64, 64, CRC64_POLYNOMIAL>::call)

PRIMITIVE i64 gpufs_crc_share(i64 guard, i64 seed, i64 address, i64 size_bytes, i64 place) {
  return BY_GUARD(guard, share(seed, address, size_bytes, place));
}

PRIMITIVE i64 gpufs_crc_shift(i64 guard, i64 crc, i64 size_bytes) { return BY_GUARD(guard, shift(crc, size_bytes)); }

// Each byte times two, in GF(2^8) modulo 0x11D.
INLINE u64 doubled(u64 bytes) { return (bytes & 0x7F7F7F7F7F7F7F7F) << 1 ^ (bytes >> 7 & 0x0101010101010101) * 0x1D; }

PRIMITIVE void gpufs_sum_parities(i64 vector, i64 blocks, i64 block_bytes) {
#pragma unroll 1
  for (i64 first = vector; first < vector + block_bytes; first += ROW_BYTES) {
    Vector p = {}, q = {};
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; block--) {
      const Vector data = load_vector(first + block * block_bytes);
      p = {p.low ^ data.low, p.high ^ data.high};
      q = {doubled(q.low) ^ data.low, doubled(q.high) ^ data.high};
    }
    store_vector(first + blocks * block_bytes, p);
    store_vector(first + (blocks + 1) * block_bytes, q);
  }
}

PRIMITIVE void *gpufs_pointer(i64 address) { return (void *)address; }  // For cuda/arguments.py.

PRIMITIVE i64 gpufs_is_local(i64 address) { return __isLocal((void *)address) != 0; }

PRIMITIVE i64 gpufs_clock_ns() {
  i64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

PRIMITIVE void gpufs_sleep_ns(i64 duration_ns) { __nanosleep((unsigned)duration_ns); }

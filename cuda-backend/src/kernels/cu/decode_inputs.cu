// A warp's activations. It reads them a round ahead, four columns to a lane, and splits them into a
// high and a low bf16 part in shared memory. The two parts of a token are neighbouring columns of an
// mma, so a tile is four tokens, and a lane ends with both sums of one.
//
// With more tokens than that, a round goes in several pieces, so that shared memory holds no more.
// A piece is split in up to four passes, in each of which the warp takes as many tokens as there are pieces.
constexpr unsigned TOKENS = {{ tokens }};
constexpr unsigned PASSES = TOKENS < 4 ? TOKENS : 4, PIECES = TOKENS / PASSES, TOKEN_TILES = PIECES;
constexpr unsigned PIECE = ROUND / PIECES, TOKEN_LANES = WARP / PIECES;
constexpr unsigned PART_BYTES = 2 * UNIT;

// The token that a lane takes in a pass.
__device__ __forceinline__ unsigned token_in(unsigned pass) { return pass * PIECES + threadIdx.x % WARP / TOKEN_LANES; }

// For the norm. However a round is cut, each four of its columns have a sum of their own for each token.
struct Squares {
    float sums[PASSES][PIECES] = {};

    // Of the lane's token in a pass. The whole warp calls this.
    __device__ __forceinline__ float total(unsigned pass) const {
        float pieces[PIECES];
#pragma unroll
        for (unsigned piece = 0; piece < PIECES; piece++) pieces[piece] = sum_lanes<TOKEN_LANES>(sums[pass][piece]);
        // The same tree as that of `sum_lanes` over a whole warp.
#pragma unroll
        for (unsigned distance = 1; distance < PIECES; distance *= 2) {
#pragma unroll
            for (unsigned piece = 0; piece < PIECES; piece += 2 * distance) pieces[piece] += pieces[piece + distance];
        }
        return pieces[0];
    }
};

// Where the warp's tokens come from. A lane that has no token in a pass reads the last one's row.
struct InputRows {
    const float* rows[PASSES];
    unsigned tokens;
};

template <class F> struct Inputs {
    static constexpr unsigned PARTS_BYTES = PIECE * TOKENS * 2 * PART_BYTES;
    static constexpr unsigned BYTES = PARTS_BYTES + (F::MINIMUMS ? F::UNIT_GROUPS * TOKENS * PIECE * 4 : 0);

    InputRows from;
    const float* gains;
    unsigned columns;
    // [unit][token][part], each in the order of the lanes that read it. For formats with minimums,
    // the sums of each group's activations follow, as [group][token][unit].
    unsigned char* parts;
    float x[PIECES][PASSES][4] = {}, own_gains[PIECES][4] = {};

    __device__ __forceinline__ unsigned char* total_at(unsigned group, unsigned token, unsigned unit) const {
        return parts + PARTS_BYTES + ((group * TOKENS + token) * PIECE + unit) * 4;
    }

    __device__ __forceinline__ bool is_used(unsigned pass) const { return pass == 0 || pass * PIECES < from.tokens; }

    // With zeros past the row's end.
    __device__ __forceinline__ void load_four(float (&out)[4], const float* row, unsigned column) const {
        if (!RAGGED || column + 4 <= columns) return load_floats(out, row + column);
#pragma unroll
        for (unsigned i = 0; i < 4; i++) out[i] = column + i < columns ? row[column + i] : 0.0f;
    }

    __device__ __forceinline__ void load(unsigned first_unit, unsigned piece) {
        const unsigned column = (first_unit + piece * PIECE) * UNIT + threadIdx.x % TOKEN_LANES * 4;
        if (NORM) load_four(own_gains[piece], gains, column);
#pragma unroll
        for (unsigned pass = 0; pass < PASSES; pass++) {
            if (is_used(pass)) load_four(x[piece][pass], from.rows[pass], column);
        }
    }

    // The norm's gains go on the input, and its scale on the finished dot product.
    __device__ __forceinline__ void split(unsigned piece, Squares& squares) const {
        constexpr unsigned GROUP_LANES = 8 / F::UNIT_GROUPS;
        const unsigned unit = threadIdx.x % TOKEN_LANES / 8, four = threadIdx.x % 8;
        // As `own_column` deals them.
        const unsigned byte = F::UNIT_GROUPS == 2 ? four % 4 * 16 + four / 4 * 8 : four * 8;
        // A token's two sums are only ever added, so its parts can change places to keep to other banks.
        const unsigned high_at = threadIdx.x / 8 % 2 * PART_BYTES;
#pragma unroll
        for (unsigned pass = 0; pass < PASSES; pass++) {
            if (!is_used(pass)) break;
            float values[4];
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                const float value = x[piece][pass][i];
                if (NORM) squares.sums[pass][piece] = fmaf(value, value, squares.sums[pass][piece]);
                values[i] = NORM ? mul(value, own_gains[piece][i]) : value;
            }
            uint2 high, low;
            split_bf16(values[0], values[1], high.x, low.x);
            split_bf16(values[2], values[3], high.y, low.y);
            unsigned char* const to = parts + (unit * TOKENS + token_in(pass)) * 2 * PART_BYTES + byte;
            store8(to + high_at, high);
            store8(to + (PART_BYTES - high_at), low);
            if constexpr (F::MINIMUMS) {
                const float total = sum_lanes<GROUP_LANES>((values[0] + values[1]) + (values[2] + values[3]));
                if (four % GROUP_LANES == 0) store4(total_at(four / GROUP_LANES, token_in(pass), unit), __float_as_uint(total));
            }
        }
    }

    // The second operands of both mma of the unit `within` a round. Fewer than four tokens are repeated.
    __device__ __forceinline__ uint4 operands(unsigned within, unsigned tile) const {
        return load16(parts + (within % PIECE * TOKENS + 4 * tile) * 2 * PART_BYTES + threadIdx.x % (8 * PASSES) * 16);
    }

    // Of the lane's token, for N units from there.
    template <unsigned N> __device__ __forceinline__ void totals(unsigned (&out)[N], unsigned group, unsigned within, unsigned tile) const {
        load_words(out, total_at(group, 4 * tile + threadIdx.x % PASSES, within % PIECE));
    }
};

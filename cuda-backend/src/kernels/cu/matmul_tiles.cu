// Weights are the 16 rows of an mma and tokens its 8 columns. No column affects another, so a
// token's sums do not depend on which others share its tile.
constexpr unsigned WARPS = {{ warps }};
constexpr bool NORM = {{ "true" if norm else "false" }};

// Some rows of the result, all of one expert. A spare tile has none.
struct Tile {
    unsigned expert, first, count;
    // The list that `first` points into. Without one, the rows are `stride` apart.
    const unsigned* listed;
    unsigned stride = 1;

    __device__ __forceinline__ unsigned row(unsigned token) const { return listed ? listed[first + token] : first + token * stride; }
};

// The weights that a block covers: `rows` rows from `first`, which are the stack's from `first_row`.
struct Part {
    const unsigned char* first;
    unsigned format, first_row, rows;
    RowLayout layout;

    // `row` is the first of a bundle.
    __device__ __forceinline__ WarpRows from(unsigned row, unsigned most = WARP_ROWS) const {
        return {first + min(row, rows - 1) * layout.bytes(), row < rows ? min(rows - row, most) : 0, layout};
    }
};

// A record is what some keys give one query: the weighted values, the largest score, and the sum of
// the weights. Where that sum is 0 the query saw none of the keys, and the values are undefined.
constexpr unsigned LARGEST = HEAD_DIM, TOTAL = HEAD_DIM + 1, RECORD = HEAD_DIM + 4;
constexpr float NO_SCORE = -1e30f;
constexpr float LOG2_E = 1.44269504f;

__device__ __forceinline__ void store_state(float* record, float largest, float total) {
    store16(record + LARGEST, uint4{__float_as_uint(largest), __float_as_uint(total), 0, 0});
}

// What weights are multiplied by when their largest score gives way to another: exactly 1 for the same.
__device__ __forceinline__ float rescaling(float largest, float other) { return power_of_two(mul(largest - other, LOG2_E)); }

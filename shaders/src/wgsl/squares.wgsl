{# The sums of squares of `normed_rows` rows, in an order that nothing else in the kernel affects. #}
const NORM_LANES = {{ norm_lanes }}u;
var<workgroup> squares: array<f32, {{ normed_rows }}u * NORM_LANES>;

// One lane's part of a row's. A barrier must follow.
fn add_up_squares(index: u32, at: u32, lane: u32) {
    var sum = 0.0;
    for (var first = 0u; first < {{ (columns + 31) // 32 * 8 }}u; first += NORM_LANES) {
        if first + lane < {{ (columns + 31) // 32 * 8 }}u {
            sum = add_squares(sum, load_input(at, first + lane));
        }
    }
    squares[index * NORM_LANES + lane] = sum;
}

fn scale_of_squares(index: u32) -> f32 {
    var sums = vec4(0.0);
    for (var lane = 0u; lane < NORM_LANES; lane += 4u) {
        let at = index * NORM_LANES + lane;
        sums += vec4(squares[at], squares[at + 1u], squares[at + 2u], squares[at + 3u]);
    }
    return norm_scale((sums.x + sums.y) + (sums.z + sums.w));
}

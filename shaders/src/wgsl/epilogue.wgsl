{% set exprs = epilogue.expr ~ (combined.expr if combined else "") %}
{% if "sigmoid" in exprs or "silu" in exprs %}
// The clamp keeps exp finite, as WGSL need not have infinities.
fn sigmoid(x: f32) -> f32 { return select(1.0 / (1.0 + exp(-clamp(x, -87.0, 87.0))), 0.0, x < -87.0); }
fn silu(x: f32) -> f32 { return x * sigmoid(x); }
{% endif %}
{% if "softplus" in exprs %}
fn softplus(x: f32) -> f32 {
    let t = exp(-min(abs(x), 80.0));
    // Adding a small t to 1 would round most of it away, so there log(1 + t) is a series.
    return max(x, 0.0) + select(log(1.0 + t), t * (1.0 - t * (0.5 - t * (1.0 / 3.0 - t * 0.25))), t < 0.03125);
}
{% endif %}
{% if "tanh" in exprs %}
// Some drivers give NaN for the tanh of a large number.
fn bounded_tanh(x: f32) -> f32 { return tanh(clamp(x, -10.0, 10.0)); }
{% endif %}
{% for name, stored in [["store", epilogue], ["store_combined", combined]] if stored %}

fn {{ name }}(row: u32, column: u32, r0: f32, r1: f32) {
    {{ stored.out.name }}[row * {{ stored.out.stride }}u + {{ stored.out.offset }}u + column] = {{ stored.expr }};
}
{% endfor %}

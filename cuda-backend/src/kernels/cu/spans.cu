{% include "prelude" %}

{% include "span" %}

constexpr unsigned THREADS = {{ threads }};

// A warp takes a span of one row; the block takes a wide one.
extern "C" __global__ void __launch_bounds__(THREADS) spans({{ parameters }}) {
{{ locals }}
    const unsigned row = blockIdx.y;
    if (row >= active_rows) return;
{% for job in jobs %}
{% set j = "job" ~ loop.index0 %}

    if (blockIdx.x < {{ j }}_end_block) {
        constexpr unsigned LANES = {{ job.lanes }};
        const unsigned index = ((blockIdx.x - {{ "0" if loop.first else "job%d_end_block" | format(loop.index0 - 1) }}) * THREADS + threadIdx.x) / LANES;
        if (index >= {{ j }}_spans) return;
{% if job.caches %}
        {{ j }}_write(row, index);
{% else %}
        auto span = {{ j }}_span(row, index);
        span.find_scale<LANES>();
#pragma unroll 4
        for (unsigned column = threadIdx.x % LANES; column < span.width; column += LANES) {{ j }}_out.row(row)[index * span.width + column] = span.value(column);
{% endif %}
        return;
    }
{% endfor %}
}
